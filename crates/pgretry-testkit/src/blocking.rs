//! The blocking drivers, under the async `Db` that a blocking one drives. Their work runs on a
//! helper thread here; the library's `drivers::blocking` tests it on the caller's.

use diesel::connection::SimpleConnection;
use diesel::sql_types::BigInt;
use diesel::{PgConnection, RunQueryDsl};
use futures_util::future::BoxFuture;
use pgretry::Tx;
use pgretry::blocking::{Bridge, Manager};

use crate::Pool;

pub type DieselManager = diesel::r2d2::ConnectionManager<PgConnection>;
pub type PostgresManager = r2d2_postgres::PostgresConnectionManager<postgres::NoTls>;
pub type BlockingDiesel = Bridge<DieselManager>;
pub type BlockingPostgres = Bridge<PostgresManager>;

/// As [`Pool`], without async.
pub trait Blocking: Manager + Sized {
    const NAME: &str;

    fn at(url: &str) -> Self;
    fn execute(conn: &mut Self::Connection, sql: &str) -> Result<(), Self::QueryError>;
    fn number(conn: &mut Self::Connection, sql: &str) -> Result<i64, Self::QueryError>;

    fn pool(url: &str, size: u32) -> r2d2::Pool<Self> {
        r2d2::Pool::builder().max_size(size).min_idle(Some(0)).build_unchecked(Self::at(url))
    }
}

impl Blocking for DieselManager {
    const NAME: &str = "diesel-r2d2";

    fn at(url: &str) -> Self {
        Self::new(url)
    }

    fn execute(conn: &mut PgConnection, sql: &str) -> diesel::QueryResult<()> {
        conn.batch_execute(sql)
    }

    fn number(conn: &mut PgConnection, sql: &str) -> diesel::QueryResult<i64> {
        diesel::dsl::sql::<BigInt>(sql).get_result(conn)
    }
}

impl Blocking for PostgresManager {
    const NAME: &str = "postgres";

    fn at(url: &str) -> Self {
        Self::new(url.parse().unwrap(), postgres::NoTls)
    }

    fn execute(conn: &mut postgres::Client, sql: &str) -> Result<(), postgres::Error> {
        conn.batch_execute(sql)
    }

    fn number(conn: &mut postgres::Client, sql: &str) -> Result<i64, postgres::Error> {
        conn.query_one(sql, &[])?.try_get(0)
    }
}

type Reply<'a, T, M> = BoxFuture<'a, Result<T, <M as Manager>::QueryError>>;

impl<M: Blocking> Pool for Bridge<M> {
    const NAME: &str = M::NAME;

    fn open(url: &str, size: u32) -> Self {
        Self::new(M::pool(url, size), M::at(url))
    }

    fn execute<'a>(tx: &'a mut Tx<'_, Self>, sql: &'a str) -> Reply<'a, (), M> {
        Self::execute_on(tx, sql)
    }

    fn number<'a>(tx: &'a mut Tx<'_, Self>, sql: &'a str) -> Reply<'a, i64, M> {
        Self::number_on(tx, sql)
    }

    fn execute_on<'a>(link: &'a mut Self::Connection, sql: &'a str) -> Reply<'a, (), M> {
        let sql = sql.to_owned();
        Box::pin(async move { link.run(move |conn| M::execute(conn, &sql)).await.unwrap() })
    }

    fn number_on<'a>(link: &'a mut Self::Connection, sql: &'a str) -> Reply<'a, i64, M> {
        let sql = sql.to_owned();
        Box::pin(async move { link.run(move |conn| M::number(conn, &sql)).await.unwrap() })
    }
}
