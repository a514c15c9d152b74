//! sqlx's pool and errors, which SeaORM shares.

use std::io;
use std::ops::DerefMut;
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use pgretry_cluster::error::{FailureKind, Fault, FaultKind};
use pgretry_cluster::plumbing::spawn;
use pgretry_cluster::sql::{ConnectionSource, DbConnection, Sql, StepFuture, Usage, host_and_port};
use pgretry_core::ServerError;
use sqlx::error::DatabaseError;
use sqlx::pool::PoolConnection;
use sqlx::postgres::{PgDatabaseError, PgRow, PgSeverity};
use sqlx::{
    AssertSqlSafe, ConnectOptions, Connection, Error, Executor, PgConnection, PgPool, Postgres, Row,
};

use super::tls::tls_fault;

/// An sqlx connection or transaction, as pgretry's own SQL uses it.
#[derive(Debug)]
#[cfg_attr(not(feature = "sqlx-0_9"), allow(unreachable_pub))]
pub struct Sqlx<C>(pub(super) C);

pub(super) async fn checkout(pool: &PgPool) -> Result<Box<Sqlx<PoolConnection<Postgres>>>, Fault> {
    let connection = pool.acquire().await.map_err(|error| connect_fault(&error).because(error))?;
    Ok(Box::new(Sqlx(connection)))
}

pub(super) struct SqlxSource(pub(super) PgPool);

impl ConnectionSource for SqlxSource {
    fn pooled(&self) -> StepFuture<'_, Box<dyn DbConnection>> {
        Box::pin(async move { Ok(checkout(&self.0).await? as _) })
    }

    fn direct(&self) -> StepFuture<'_, Box<dyn DbConnection>> {
        Box::pin(async move {
            match self.0.connect_options().connect().await {
                Ok(connection) => Ok(Box::new(Sqlx(Box::new(connection))) as _),
                Err(error) => Err(connect_fault(&error).because(error)),
            }
        })
    }

    fn address(&self) -> Option<String> {
        let options = self.0.connect_options();
        let socket = options.get_socket().and_then(|folder| folder.to_str());
        Some(host_and_port(socket.unwrap_or(options.get_host()), options.get_port()))
    }

    fn usage(&self) -> Usage {
        let limit = self.0.options().get_max_connections() as usize;
        Usage { open: self.0.size() as usize, idle: self.0.num_idle(), limit }
    }

    fn evict(&self) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            let idle = std::iter::from_fn(|| self.0.try_acquire()).take(self.0.num_idle());
            for connection in idle {
                drop(connection.detach());
            }
        })
    }
}

impl DbConnection for Sqlx<PoolConnection<Postgres>> {
    fn sql(&mut self) -> &mut dyn Sql {
        self
    }

    // Dropping it does the same, but on a silent link would keep its place in the pool for ever.
    fn release(mut self: Box<Self>, limit: Duration) {
        let returning = self.0.return_to_pool();
        spawn(async move { drop(tokio::time::timeout(limit, returning).await) });
    }

    fn discard(self: Box<Self>) {
        drop(self.0.detach());
    }
}

impl DbConnection for Sqlx<Box<PgConnection>> {
    fn sql(&mut self) -> &mut dyn Sql {
        self
    }
}

impl<C: DerefMut<Target = PgConnection> + Send> Sql for Sqlx<C> {
    fn batch<'a>(&'a mut self, sql: &'a str) -> StepFuture<'a, ()> {
        Box::pin(async move { self.0.execute(AssertSqlSafe(sql)).await.map(drop).map_err(fault) })
    }

    fn text<'a>(
        &'a mut self,
        sql: &'a str,
        params: &'a [&'a str],
    ) -> StepFuture<'a, Option<String>> {
        Box::pin(first_text(&mut self.0, sql, params, false))
    }

    fn cached_text<'a>(
        &'a mut self,
        first: Option<&'a str>,
        sql: &'a str,
        params: &'a [&'a str],
    ) -> StepFuture<'a, Option<String>> {
        Box::pin(async move {
            let is_cached = self.0.cached_statements_size() > 0;
            if let Some(first) = first {
                first_text(&mut self.0, first, &[], is_cached).await?;
            }
            first_text(&mut self.0, sql, params, is_cached).await
        })
    }

    // sqlx does not see this COMMIT. It only counts a transaction as ended when it sends COMMIT or
    // ROLLBACK itself, which it does along with its ping on release. The empty transaction keeps
    // the server from warning about that.
    fn commit_after(&mut self, prelude: String) -> StepFuture<'_, ()> {
        Box::pin(async move { commit_then(&mut self.0, &prelude, "BEGIN").await })
    }

    fn reads_batches(&self) -> bool {
        true
    }

    fn in_transaction(&self) -> Option<bool> {
        Some(self.0.is_in_transaction())
    }

    fn rolled_back(&mut self) -> Result<(), Fault> {
        if self.0.is_in_transaction() { Err(Fault::new(FaultKind::Lost)) } else { Ok(()) }
    }

    fn forget_statements(&mut self) -> StepFuture<'_, ()> {
        Box::pin(async move { self.0.clear_cached_statements().await.map_err(fault) })
    }
}

/// Unless it `is_cached`, it leaves no prepared statement behind, which an old PgBouncer would lose.
async fn first_text(
    conn: &mut PgConnection,
    sql: &str,
    params: &[&str],
    is_cached: bool,
) -> Result<Option<String>, Fault> {
    let rows: Vec<PgRow> = if params.is_empty() && !is_cached {
        conn.fetch_all(AssertSqlSafe(sql)).await
    } else {
        let query = sqlx::query(AssertSqlSafe(sql)).persistent(is_cached);
        conn.fetch_all(params.iter().fold(query, |query, param| query.bind(*param))).await
    }
    .map_err(fault)?;
    rows.first().map_or(Ok(None), |row| row.try_get(0)).map_err(fault)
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
            conn.execute("BEGIN").await.unwrap();
            let fault = commit_then(&mut conn, prelude, "SELECT 1 / 0").await.unwrap_err();
            assert_eq!((fault.kind, fault.sqlstate()), expected);
            assert_eq!(judge.query("TABLE paid", &[]).await.unwrap().len(), 1);
        }
    }
}
