//! Each driver, used as an application would use it.

use diesel::sql_types::BigInt;
use diesel_async::pooled_connection::{AsyncDieselConnectionManager, bb8, deadpool};
use diesel_async::{AsyncPgConnection, RunQueryDsl, SimpleAsyncConnection};
use futures_util::future::BoxFuture;
use pgretry::{Driver, Tx};
use sea_orm::{ConnectionTrait, DatabaseConnection, DbBackend, DbErr, Statement};
use sqlx::{AssertSqlSafe, Executor, PgConnection};

pub type Sqlx = sqlx::PgPool;
pub type TokioPostgres = deadpool_postgres::Pool;
pub type DieselDeadpool = deadpool::Pool<AsyncPgConnection>;
pub type DieselBb8 = bb8::Pool<AsyncPgConnection>;
pub type SeaOrm = DatabaseConnection;

type Reply<'a, T, D> = BoxFuture<'a, Result<T, <D as Driver>::Error>>;

/// `execute` sends a simple query. `number` prepares one, which must give one `bigint`.
pub trait Pool: Driver {
    const NAME: &str;

    /// A pool that has not connected yet.
    fn open(url: &str, size: u32) -> Self;
    fn execute<'a>(tx: &'a mut Tx<'_, Self>, sql: &'a str) -> Reply<'a, (), Self>;
    fn number<'a>(tx: &'a mut Tx<'_, Self>, sql: &'a str) -> Reply<'a, i64, Self>;
    fn execute_on<'a>(conn: &'a mut Self::Connection, sql: &'a str) -> Reply<'a, (), Self>;
    fn number_on<'a>(conn: &'a mut Self::Connection, sql: &'a str) -> Reply<'a, i64, Self>;
}

impl Pool for Sqlx {
    const NAME: &str = "sqlx";

    fn open(url: &str, size: u32) -> Self {
        sqlx::postgres::PgPoolOptions::new().max_connections(size).connect_lazy(url).unwrap()
    }

    fn execute<'a>(tx: &'a mut Tx<'_, Self>, sql: &'a str) -> Reply<'a, (), Self> {
        Self::execute_on(tx, sql)
    }

    fn number<'a>(tx: &'a mut Tx<'_, Self>, sql: &'a str) -> Reply<'a, i64, Self> {
        Self::number_on(tx, sql)
    }

    fn execute_on<'a>(conn: &'a mut PgConnection, sql: &'a str) -> Reply<'a, (), Self> {
        Box::pin(async move { Executor::execute(conn, AssertSqlSafe(sql)).await.map(drop) })
    }

    fn number_on<'a>(conn: &'a mut PgConnection, sql: &'a str) -> Reply<'a, i64, Self> {
        Box::pin(sqlx::query_scalar(AssertSqlSafe(sql)).fetch_one(conn))
    }
}

impl Pool for TokioPostgres {
    const NAME: &str = "tokio-postgres";

    fn open(url: &str, size: u32) -> Self {
        let manager = deadpool_postgres::Manager::new(url.parse().unwrap(), tokio_postgres::NoTls);
        Self::builder(manager).max_size(size as usize).build().unwrap()
    }

    fn execute<'a>(tx: &'a mut Tx<'_, Self>, sql: &'a str) -> Reply<'a, (), Self> {
        Box::pin(tx.batch_execute(sql))
    }

    fn number<'a>(tx: &'a mut Tx<'_, Self>, sql: &'a str) -> Reply<'a, i64, Self> {
        Box::pin(async move { tx.query_one(&tx.prepare_cached(sql).await?, &[]).await?.try_get(0) })
    }

    fn execute_on<'a>(conn: &'a mut Self::Connection, sql: &'a str) -> Reply<'a, (), Self> {
        Box::pin(conn.batch_execute(sql))
    }

    fn number_on<'a>(conn: &'a mut Self::Connection, sql: &'a str) -> Reply<'a, i64, Self> {
        Box::pin(
            async move { conn.query_one(&conn.prepare_cached(sql).await?, &[]).await?.try_get(0) },
        )
    }
}

macro_rules! diesel_pool {
    ($pool:ty, $name:literal, $build:expr) => {
        impl Pool for $pool {
            const NAME: &str = $name;

            fn open(url: &str, size: u32) -> Self {
                $build(AsyncDieselConnectionManager::new(url), size)
            }

            fn execute<'a>(tx: &'a mut Tx<'_, Self>, sql: &'a str) -> Reply<'a, (), Self> {
                Self::execute_on(tx, sql)
            }

            fn number<'a>(tx: &'a mut Tx<'_, Self>, sql: &'a str) -> Reply<'a, i64, Self> {
                Self::number_on(tx, sql)
            }

            fn execute_on<'a>(
                conn: &'a mut AsyncPgConnection,
                sql: &'a str,
            ) -> Reply<'a, (), Self> {
                Box::pin(conn.batch_execute(sql))
            }

            fn number_on<'a>(
                conn: &'a mut AsyncPgConnection,
                sql: &'a str,
            ) -> Reply<'a, i64, Self> {
                Box::pin(diesel::dsl::sql::<BigInt>(sql).get_result(conn))
            }
        }
    };
}

diesel_pool!(DieselDeadpool, "diesel-deadpool", |manager, size| {
    DieselDeadpool::builder(manager).max_size(size as usize).build().unwrap()
});
diesel_pool!(DieselBb8, "diesel-bb8", |manager, size| {
    DieselBb8::builder().max_size(size).build_unchecked(manager)
});

impl Pool for SeaOrm {
    const NAME: &str = "sea-orm";

    fn open(url: &str, size: u32) -> Self {
        Sqlx::open(url, size).into()
    }

    fn execute<'a>(tx: &'a mut Tx<'_, Self>, sql: &'a str) -> Reply<'a, (), Self> {
        Box::pin(async move { tx.execute_unprepared(sql).await.map(drop) })
    }

    fn number<'a>(tx: &'a mut Tx<'_, Self>, sql: &'a str) -> Reply<'a, i64, Self> {
        Box::pin(sea_number(&**tx, sql))
    }

    fn execute_on<'a>(conn: &'a mut Self, sql: &'a str) -> Reply<'a, (), Self> {
        Box::pin(async move { conn.execute_unprepared(sql).await.map(drop) })
    }

    fn number_on<'a>(conn: &'a mut Self, sql: &'a str) -> Reply<'a, i64, Self> {
        Box::pin(sea_number(conn, sql))
    }
}

async fn sea_number(on: &impl ConnectionTrait, sql: &str) -> Result<i64, DbErr> {
    let rows = on.query_all_raw(Statement::from_string(DbBackend::Postgres, sql)).await?;
    rows.first().ok_or(DbErr::RecordNotFound(sql.to_owned()))?.try_get_by_index(0)
}

/// Makes a test for each driver from each `async fn name<D: Pool>()`.
#[macro_export]
macro_rules! on_each_driver {
    ($($test:ident),+ $(,)?) => {
        $crate::on_each_driver!(@one sqlx Sqlx $($test)+);
        $crate::on_each_driver!(@one tokio_postgres TokioPostgres $($test)+);
        $crate::on_each_driver!(@one diesel_deadpool DieselDeadpool $($test)+);
        $crate::on_each_driver!(@one diesel_bb8 DieselBb8 $($test)+);
        $crate::on_each_driver!(@one sea_orm SeaOrm $($test)+);
    };
    (@and_blocking $($test:ident),+ $(,)?) => {
        $crate::on_each_driver!($($test),+);
        $crate::on_each_driver!(@one blocking_diesel BlockingDiesel $($test)+);
        $crate::on_each_driver!(@one blocking_postgres BlockingPostgres $($test)+);
    };
    // Diesel's `statement` is a transaction.
    (@autocommit $($test:ident),+ $(,)?) => {
        $crate::on_each_driver!(@one with_sqlx Sqlx $($test)+);
        $crate::on_each_driver!(@one with_tokio_postgres TokioPostgres $($test)+);
        $crate::on_each_driver!(@one with_sea_orm SeaOrm $($test)+);
        $crate::on_each_driver!(@one with_blocking_postgres BlockingPostgres $($test)+);
    };
    (@one $module:ident $pool:ident $($test:ident)+) => {
        mod $module {
            $(
                #[tokio::test]
                async fn $test() {
                    super::$test::<$crate::$pool>().await;
                }
            )+
        }
    };
}
