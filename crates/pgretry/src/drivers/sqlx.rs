//! sqlx.

use std::error::Error as StdError;

use sqlx::error::DatabaseError;
use sqlx::pool::PoolConnection;
use sqlx::{AssertSqlSafe, Connection, Error, PgConnection, PgPool, Postgres, Transaction};

use super::sqlx_pool::{self, fault};
use super::{Driver, Sql, Step};
use crate::call::Begin;
use crate::fault::Fault;

impl Driver for PgPool {
    type Error = Error;
    type Connection = PgConnection;
    type Transaction<'c> = PgConnection;
    type Pooled = PoolConnection<Postgres>;
    type Open<'c> = Transaction<'c, Postgres>;

    fn checkout(&self, _: bool) -> Step<'_, Box<Self::Pooled>> {
        Box::pin(sqlx_pool::checkout(self))
    }

    fn connection(pooled: &mut Self::Pooled) -> &mut PgConnection {
        pooled
    }

    // Through sqlx, so that the closure's own `begin()` makes a savepoint.
    fn begin<'c>(pooled: &'c mut Self::Pooled, begin: Begin) -> Step<'c, Self::Open<'c>> {
        Box::pin(async move { pooled.begin_with(AssertSqlSafe(begin.sql())).await.map_err(fault) })
    }

    fn handle<'a, 'c>(open: &'a Self::Open<'c>) -> &'a Self::Transaction<'c> {
        open
    }

    fn handle_mut<'a, 'c>(open: &'a mut Self::Open<'c>) -> &'a mut Self::Transaction<'c> {
        open
    }

    fn sql<'a>(open: &'a mut Self::Open<'_>) -> &'a mut dyn Sql {
        &mut **open
    }

    fn commit<'c>(mut open: Self::Open<'c>, prelude: Option<String>) -> Step<'c, ()> {
        Box::pin(async move {
            match prelude {
                // sqlx does not see this COMMIT, and sends ROLLBACK along with its ping on
                // release. The empty transaction keeps the server from warning about that.
                Some(prelude) => (*open).batch(&(prelude + "; COMMIT; BEGIN")).await,
                None => open.commit().await.map_err(fault),
            }
        })
    }

    fn rollback<'c>(open: Self::Open<'c>) -> Step<'c, ()> {
        Box::pin(async move { open.rollback().await.map_err(fault) })
    }

    fn recognise(error: &(dyn StdError + 'static)) -> Option<Fault> {
        match error.downcast_ref::<Box<dyn DatabaseError>>() {
            // All that is left behind `#[error(transparent)]`.
            Some(error) => sqlx_pool::server_fault(&**error),
            None => error.downcast_ref().map(sqlx_pool::work_fault),
        }
    }
}
