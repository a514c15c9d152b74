//! A query that the driver refuses to send says nothing of the connection or the server.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use ::sea_orm::{ConnectionTrait, DbBackend, Statement};
use diesel::sql_types::Integer;
use diesel_async::{AsyncPgConnection, RunQueryDsl};
use futures_util::future::BoxFuture;
use pgretry::BreakerState;
use pgretry_testkit::{
    DieselBb8, DieselDeadpool, End, Fixture, PAY, Pool, STUCK, SeaOrm, Sqlx, TokioPostgres, Verb,
    on_each_driver, run, transact,
};

/// One more than the protocol can count.
const PARAMETERS: usize = 65_536;
const SQL: &str = "SELECT $1::int";

type Reply<'a, D> = BoxFuture<'a, Result<(), <D as pgretry::Driver>::Error>>;

trait Overloading: Pool {
    fn overload(conn: &mut Self::Connection) -> Reply<'_, Self>;
}

impl Overloading for Sqlx {
    fn overload(conn: &mut Self::Connection) -> Reply<'_, Self> {
        let query = (0..PARAMETERS).fold(::sqlx::query(SQL), |query, _| query.bind(1));
        Box::pin(async move { query.execute(conn).await.map(drop) })
    }
}

impl Overloading for TokioPostgres {
    fn overload(conn: &mut Self::Connection) -> Reply<'_, Self> {
        Box::pin(async move { conn.execute_raw(SQL, vec![1; PARAMETERS]).await.map(drop) })
    }
}

impl Overloading for SeaOrm {
    fn overload(conn: &mut Self::Connection) -> Reply<'_, Self> {
        let values = vec![1.into(); PARAMETERS];
        let statement = Statement::from_sql_and_values(DbBackend::Postgres, SQL, values);
        Box::pin(async move { conn.execute_raw(statement).await.map(drop) })
    }
}

async fn overload_diesel(conn: &mut AsyncPgConnection) -> diesel::QueryResult<()> {
    let query = diesel::sql_query(SQL).into_boxed();
    let query = (0..PARAMETERS).fold(query, |query, _| query.bind::<Integer, _>(1));
    query.execute(conn).await.map(drop)
}

impl Overloading for DieselDeadpool {
    fn overload(conn: &mut Self::Connection) -> Reply<'_, Self> {
        Box::pin(overload_diesel(conn))
    }
}

impl Overloading for DieselBb8 {
    fn overload(conn: &mut Self::Connection) -> Reply<'_, Self> {
        Box::pin(overload_diesel(conn))
    }
}

async fn too_many_parameters_fail_one_call_once<D: Overloading>() {
    let fixture = Fixture::with_passwords().await;
    // With the default policy, whose breaker five good calls and five bad attempts would open.
    let db = fixture.db::<D>().await;
    for _ in 0..5 {
        run(db.with(), Verb::Read, "SELECT 1").await.is(End::Ok, 1);
    }
    let runs = AtomicU32::new(0);
    let overload = async |conn: &mut D::Connection| {
        runs.fetch_add(1, SeqCst);
        D::overload(conn).await
    };

    let read = db.with().deadline(STUCK).read(overload).await;
    assert_eq!((End::of(&read), runs.swap(0, SeqCst)), (End::Own, 1), "{read:?}");
    let written = db.with().idempotent().deadline(STUCK).statement(overload).await;
    assert_eq!((written.is_err(), runs.load(SeqCst)), (true, 1), "{written:?}");

    assert_eq!(db.breaker(), BreakerState::Closed);
    transact(db.with(), PAY).await.is(End::Ok, 1);
}

on_each_driver!(too_many_parameters_fail_one_call_once);
