//! A migration changes what a prepared `SELECT *` returns.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use diesel::pg::Pg;
use diesel::query_builder::{AstPass, QueryFragment, QueryId};
use diesel_async::AsyncPgConnection;
use diesel_async::methods::ExecuteDsl;
use futures_util::future::{BoxFuture, join_all};
use pgretry::{FailureKind, Tx};
use pgretry_lab::{Fault, Plan, Point, ServerError};
use pgretry_testkit::{
    BlockingDiesel, DieselBb8, DieselDeadpool, End, Fixture, PAY, Pool, SeaOrm, Sqlx,
    TokioPostgres, VERBS, Verb, for_each_case, on_each_driver, transact, work,
};
use tokio::sync::Barrier;

type Reply<'a, D> = BoxFuture<'a, Result<(), <D as pgretry::Driver>::Error>>;

/// Runs a statement that stays prepared on its connection.
trait Caching: Pool {
    fn cached<'a>(tx: &'a mut Tx<'_, Self>, sql: &'static str) -> Reply<'a, Self> {
        let number = Self::number(tx, sql);
        Box::pin(async move { number.await.map(drop) })
    }

    fn cached_on<'a>(conn: &'a mut Self::Connection, sql: &'static str) -> Reply<'a, Self> {
        let number = Self::number_on(conn, sql);
        Box::pin(async move { number.await.map(drop) })
    }
}

impl Caching for Sqlx {}
impl Caching for TokioPostgres {}
impl Caching for SeaOrm {}

/// Diesel keeps what its query builder makes, and never raw SQL.
struct Built(&'static str);

impl QueryId for Built {
    type QueryId = ();
    const HAS_STATIC_QUERY_ID: bool = false;
}

impl QueryFragment<Pg> for Built {
    fn walk_ast<'b>(&'b self, mut out: AstPass<'_, 'b, Pg>) -> diesel::QueryResult<()> {
        out.push_sql(self.0);
        Ok(())
    }
}

macro_rules! diesel_caches {
    ($pool:ty) => {
        impl Caching for $pool {
            fn cached<'a>(tx: &'a mut Tx<'_, Self>, sql: &'static str) -> Reply<'a, Self> {
                Self::cached_on(tx, sql)
            }

            fn cached_on<'a>(
                conn: &'a mut AsyncPgConnection,
                sql: &'static str,
            ) -> Reply<'a, Self> {
                Box::pin(async move { ExecuteDsl::execute(Built(sql), conn).await.map(drop) })
            }
        }
    };
}

diesel_caches!(DieselDeadpool);
diesel_caches!(DieselBb8);

impl Caching for BlockingDiesel {
    fn cached<'a>(tx: &'a mut Tx<'_, Self>, sql: &'static str) -> Reply<'a, Self> {
        Self::cached_on(tx, sql)
    }

    fn cached_on<'a>(link: &'a mut Self::Connection, sql: &'static str) -> Reply<'a, Self> {
        let ran =
            link.run(move |conn| diesel::Connection::execute_returning_count(conn, &Built(sql)));
        Box::pin(async move { ran.await.unwrap().map(drop) })
    }
}

async fn one_more_run_succeeds_although_every_connection_is_stale<D: Caching>() {
    const POOL: u32 = 3;
    for_each_case(VERBS, async |fixture, verb| {
        fixture.sql(PAY).await;
        let db = Fixture::warm(fixture.on(D::open(&fixture.relay.url(), POOL))).await;
        let sql = match verb {
            Verb::Read => "SELECT * FROM payment LIMIT 1",
            _ => "INSERT INTO payment DEFAULT VALUES RETURNING *",
        };
        let (runs, all_connected) = (AtomicU32::new(0), Barrier::new(POOL as usize));
        let prepare = async |tx: &mut Tx<'_, D>| {
            all_connected.wait().await;
            D::cached(tx, sql).await
        };
        join_all((0..POOL).map(async |_| db.transaction(prepare).await.unwrap())).await;
        fixture.sql("ALTER TABLE payment ADD note text").await;
        let before = fixture.payments().await;

        let enclosed = async |tx: &mut Tx<'_, D>| {
            runs.fetch_add(1, SeqCst);
            D::cached(tx, sql).await
        };
        let autocommit = async |conn: &mut D::Connection| {
            runs.fetch_add(1, SeqCst);
            D::cached_on(conn, sql).await
        };
        let result = match verb {
            Verb::Transaction => db.transaction(enclosed).await,
            Verb::Keyed => db.keyed("order", enclosed).await.map(drop),
            Verb::Statement => db.statement(autocommit).await,
            Verb::Read => db.read(autocommit).await,
        };
        // Outside a transaction, sqlx prepares the statement again by itself.
        let mends_itself = [Sqlx::NAME, SeaOrm::NAME].contains(&D::NAME)
            && matches!(verb, Verb::Statement | Verb::Read);
        let expected = (End::Ok, if mends_itself { 1 } else { 2 });
        assert_eq!((End::of(&result), runs.load(SeqCst)), expected, "{verb:?}: {result:?}");
        assert_eq!(fixture.payments().await - before, work(verb).1);
    })
    .await;
}

async fn a_second_stale_statement_ends_the_call_with_the_remedy<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    let db = fixture.db::<D>().await;
    let stale = ServerError::new("0A000", "cached plan must not change result type");
    let stale = Plan::new(Point::statement(PAY), Fault::Error(stale)).always();
    let stale = fixture.relay.inject_with(stale);

    let ran = transact(db.with(), PAY).await;
    ran.is(End::not_committed(FailureKind::Exhausted), 2);
    assert!(ran.error.contains("SELECT *"), "{}", ran.error);
    assert_eq!((stale.fired(), fixture.payments().await), (2, 0));
}

on_each_driver!(
    one_more_run_succeeds_although_every_connection_is_stale,
    a_second_stale_statement_ends_the_call_with_the_remedy,
);
// `postgres` keeps no statements.
on_each_driver!(@one blocking_diesel BlockingDiesel
    one_more_run_succeeds_although_every_connection_is_stale
    a_second_stale_statement_ends_the_call_with_the_remedy
);
