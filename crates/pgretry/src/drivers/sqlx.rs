//! sqlx.

use std::error::Error as StdError;

use pgretry_cluster::error::Fault;
use pgretry_cluster::sql::{Begin, ConnectionSource, Prelude, Sql, StepFuture};
use sqlx::error::DatabaseError;
use sqlx::pool::PoolConnection;
use sqlx::{AssertSqlSafe, Connection, Error, PgConnection, PgPool, Postgres, Transaction};

use super::sqlx_pool::{self, Sqlx, SqlxSource, fault};
use crate::call::{Driver, Reach, Sealed};

impl Sealed for PgPool {}

impl Driver for PgPool {
    type Error = Error;
    type Connection = PgConnection;
    type Transaction<'c> = PgConnection;
    type Pooled = Sqlx<PoolConnection<Postgres>>;
    type Open<'c> = Sqlx<Transaction<'c, Postgres>>;

    const CANCELS: bool = false;
    const CONNECTION_IN_TRANSACTION: Option<Reach<Self>> = Some(|open| &mut *open.0);

    fn source(&self) -> Box<dyn ConnectionSource> {
        Box::new(SqlxSource(self.clone()))
    }

    fn checkout(&self, _: bool) -> StepFuture<'_, Box<Self::Pooled>> {
        Box::pin(sqlx_pool::checkout(self))
    }

    fn connection(pooled: &mut Self::Pooled) -> &mut PgConnection {
        &mut pooled.0
    }

    // Through sqlx, so that the closure's own `begin()` makes a savepoint.
    fn begin<'c>(pooled: &'c mut Self::Pooled, begin: Begin) -> StepFuture<'c, Self::Open<'c>> {
        Box::pin(async move {
            pooled.0.begin_with(AssertSqlSafe(begin.sql())).await.map(Sqlx).map_err(fault)
        })
    }

    fn handle<'a, 'c>(open: &'a Self::Open<'c>) -> &'a Self::Transaction<'c> {
        &open.0
    }

    fn handle_mut<'a, 'c>(open: &'a mut Self::Open<'c>) -> &'a mut Self::Transaction<'c> {
        &mut open.0
    }

    fn sql<'a>(open: &'a mut Self::Open<'_>) -> &'a mut dyn Sql {
        open
    }

    fn commit<'c>(mut open: Self::Open<'c>, prelude: Option<Prelude>) -> StepFuture<'c, ()> {
        Box::pin(async move {
            match prelude {
                Some(_) => Prelude::commit(prelude, &mut open).await,
                None => open.0.commit().await.map_err(fault),
            }
        })
    }

    fn rollback<'c>(open: Self::Open<'c>) -> StepFuture<'c, ()> {
        Box::pin(async move { open.0.rollback().await.map_err(fault) })
    }

    fn recognise(error: &(dyn StdError + 'static)) -> Option<Fault> {
        match error.downcast_ref::<Box<dyn DatabaseError>>() {
            // All that is left behind `#[error(transparent)]`.
            Some(error) => sqlx_pool::server_fault(&**error),
            None => error.downcast_ref().map(sqlx_pool::work_fault),
        }
    }
}
