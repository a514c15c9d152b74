//! sqlx.

use std::error::Error as StdError;

use futures_util::TryStreamExt;
use sqlx::error::DatabaseError;
use sqlx::pool::PoolConnection;
use sqlx::{
    AssertSqlSafe, Connection, Error, Executor, PgConnection, PgPool, Postgres, Transaction,
};

use super::sqlx_pool::{self, fault};
use crate::call::{Driver, Reach};
use crate::error::{Fault, FaultKind};
use crate::sql::{Begin, Sql, Step};

impl Driver for PgPool {
    type Error = Error;
    type Connection = PgConnection;
    type Transaction<'c> = PgConnection;
    type Pooled = PoolConnection<Postgres>;
    type Open<'c> = Transaction<'c, Postgres>;

    const CANCELS: bool = false;
    const BEGINS_IN_ONE_MESSAGE: bool = true;
    const CONNECTION_IN_TRANSACTION: Option<Reach<Self>> = Some(|open| &mut **open);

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
                Some(prelude) => commit_then(&mut open, &prelude, "BEGIN").await,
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

/// Sends one message. An error that follows COMMIT's own reply proves nothing, whatever its code.
async fn commit_then(conn: &mut PgConnection, prelude: &str, then: &str) -> Result<(), Fault> {
    // The prelude is pgretry's own, and has no semicolon inside a statement.
    let mut until_committed = prelude.split(';').count() + 1;
    let mut replies = conn.execute_many(AssertSqlSafe(format!("{prelude}; COMMIT; {then}")));
    loop {
        match replies.try_next().await.map_err(fault) {
            Ok(Some(_)) => until_committed = until_committed.saturating_sub(1),
            Ok(None) => return Ok(()),
            Err(fault) if until_committed == 0 => {
                return Err(Fault { server: None, ..fault.seen_as(FaultKind::Lost) });
            }
            Err(fault) => return Err(fault),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_an_error_before_the_reply_to_commit_is_believed() {
        let cluster = pgretry_lab::Cluster::start().await.unwrap();
        let judge = cluster.connect().await.unwrap();
        let table = "CREATE TABLE paid (id int UNIQUE DEFERRABLE INITIALLY DEFERRED)";
        judge.batch_execute(table).await.unwrap();
        let prelude = "INSERT INTO paid VALUES (1); SAVEPOINT guard";
        // First the statement after COMMIT fails, then COMMIT itself.
        for expected in [(FaultKind::Lost, None), (FaultKind::Server, Some("23505"))] {
            let mut conn = PgConnection::connect(&cluster.url()).await.unwrap();
            conn.batch("BEGIN").await.unwrap();
            let fault = commit_then(&mut conn, prelude, "SELECT 1 / 0").await.unwrap_err();
            assert_eq!((fault.kind, fault.sqlstate()), expected);
            assert_eq!(judge.query("TABLE paid", &[]).await.unwrap().len(), 1);
        }
    }
}
