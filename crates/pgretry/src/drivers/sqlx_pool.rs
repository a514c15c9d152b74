//! sqlx's pool and errors, which SeaORM shares.

use std::io;
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use pgretry_core::ServerError;
use sqlx::error::DatabaseError;
use sqlx::pool::PoolConnection;
use sqlx::postgres::{PgDatabaseError, PgRow, PgSeverity};
use sqlx::{
    AssertSqlSafe, ConnectOptions, Connection, Error, Executor, PgConnection, PgPool, Postgres, Row,
};

use super::tls::tls_fault;
use crate::error::{FailureKind, Fault, FaultKind};
use crate::plumbing::spawn;
use crate::sql::{Session, Source, Sql, Step, Usage, host_and_port};

pub(super) async fn checkout(pool: &PgPool) -> Result<Box<PoolConnection<Postgres>>, Fault> {
    pool.acquire().await.map(Box::new).map_err(|error| connect_fault(&error).because(error))
}

impl Source for PgPool {
    fn pooled(&self) -> Step<'_, Box<dyn Session>> {
        Box::pin(async move { Ok(checkout(self).await? as _) })
    }

    fn direct(&self) -> Step<'_, Box<dyn Session>> {
        Box::pin(async move {
            match self.connect_options().connect().await {
                Ok(connection) => Ok(Box::new(connection) as _),
                Err(error) => Err(connect_fault(&error).because(error)),
            }
        })
    }

    fn address(&self) -> Option<String> {
        let options = self.connect_options();
        let socket = options.get_socket().and_then(|folder| folder.to_str());
        Some(host_and_port(socket.unwrap_or(options.get_host()), options.get_port()))
    }

    fn usage(&self) -> Usage {
        let limit = self.options().get_max_connections() as usize;
        Usage { open: self.size() as usize, idle: self.num_idle(), limit }
    }

    fn evict(&self) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            let idle = std::iter::from_fn(|| self.try_acquire()).take(self.num_idle());
            idle.for_each(|connection| drop(connection.detach()));
        })
    }
}

impl Session for PoolConnection<Postgres> {
    fn sql(&mut self) -> &mut dyn Sql {
        &mut **self
    }

    // Dropping it does the same, but on a silent link would keep its place in the pool for ever.
    fn release(mut self: Box<Self>, limit: Duration) {
        let returning = self.return_to_pool();
        spawn(async move { drop(tokio::time::timeout(limit, returning).await) });
    }

    fn discard(self: Box<Self>) {
        drop(self.detach());
    }
}

impl Session for PgConnection {
    fn sql(&mut self) -> &mut dyn Sql {
        self
    }
}

impl Sql for PgConnection {
    fn batch<'a>(&'a mut self, sql: &'a str) -> Step<'a, ()> {
        Box::pin(async move { self.execute(AssertSqlSafe(sql)).await.map(drop).map_err(fault) })
    }

    fn text<'a>(&'a mut self, sql: &'a str, params: &'a [&'a str]) -> Step<'a, Option<String>> {
        Box::pin(async move {
            // Neither form leaves a prepared statement behind, which an old PgBouncer would lose.
            let rows: Vec<PgRow> = if params.is_empty() {
                self.fetch_all(AssertSqlSafe(sql)).await
            } else {
                let query = sqlx::query(AssertSqlSafe(sql)).persistent(false);
                self.fetch_all(params.iter().fold(query, |query, param| query.bind(*param))).await
            }
            .map_err(fault)?;
            rows.first().map_or(Ok(None), |row| row.try_get(0)).map_err(fault)
        })
    }

    // sqlx does not see this COMMIT. It only counts a transaction as ended when it sends COMMIT or
    // ROLLBACK itself, which it does along with its ping on release. The empty transaction keeps
    // the server from warning about that.
    fn commit_after(&mut self, prelude: String) -> Step<'_, ()> {
        Box::pin(async move { commit_then(self, &prelude, "BEGIN").await })
    }

    fn reads_batches(&self) -> bool {
        true
    }

    fn in_transaction(&self) -> Option<bool> {
        Some(self.is_in_transaction())
    }

    fn rolled_back(&mut self) -> Result<(), Fault> {
        if self.is_in_transaction() { Err(Fault::new(FaultKind::Lost)) } else { Ok(()) }
    }

    fn forget_statements(&mut self) -> Step<'_, ()> {
        Box::pin(async move { self.clear_cached_statements().await.map_err(fault) })
    }
}

pub(super) fn fault(error: Error) -> Fault {
    own_sql_fault(&error).because(error)
}

pub(super) fn own_sql_fault(error: &Error) -> Fault {
    error.as_database_error().and_then(server_fault).unwrap_or_else(|| Fault::new(FaultKind::Lost))
}

pub(super) fn connect_fault(error: &Error) -> Fault {
    match error {
        Error::PoolTimedOut => Fault::new(FaultKind::PoolTimeout),
        Error::PoolClosed => Fault::setup("the pool is closed"),
        Error::Configuration(_) => Fault::new(FaultKind::Refused),
        Error::Tls(error) => tls_fault(&**error),
        Error::Protocol(text) if text.contains("non-UTF-8") => Fault::refused(
            FailureKind::Rejected,
            "the server answered the login with an error that sqlx could not decode, most often \
             a wrong password; read the server's log, or give it a UTF-8 lc_messages",
        ),
        // rustls reports a bad certificate this way.
        Error::Io(io) if io.kind() == io::ErrorKind::InvalidData => Fault::new(FaultKind::Refused),
        _ => own_sql_fault(error),
    }
}

/// What an error from the closure says.
pub(super) fn work_fault(error: &Error) -> Fault {
    match error {
        // Not `Protocol`, with which sqlx also refuses a query before sending it.
        Error::Database(_) | Error::Io(_) | Error::Tls(_) => own_sql_fault(error),
        _ => Fault::new(FaultKind::Application),
    }
}

pub(super) fn server_fault(error: &dyn DatabaseError) -> Option<Fault> {
    let error: &PgDatabaseError = error.as_error().downcast_ref()?;
    let fatal = matches!(error.severity(), PgSeverity::Fatal | PgSeverity::Panic);
    let server = ServerError::new(error.code(), error.message()).with_context(error.r#where());
    Some(Fault::server(server.with_detail(error.detail()).with_fatal(fatal)))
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
