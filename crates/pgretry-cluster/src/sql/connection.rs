//! A connection, and where connections come from.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::guard::RELEASED_GUARD;
use super::search_path::{SECURE_PATH, secured};
use crate::error::{Fault, FaultKind};

pub type StepFuture<'a, T> = BoxFuture<'a, Result<T, Fault>>;

/// Where connections for pgretry's own SQL come from.
pub trait ConnectionSource: Send + Sync + 'static {
    fn pooled(&self) -> StepFuture<'_, Box<dyn DbConnection>>;
    /// A new connection with the pool's settings, outside its limit.
    fn direct(&self) -> StepFuture<'_, Box<dyn DbConnection>>;
    fn usage(&self) -> Usage;
    /// Closes the idle connections.
    fn evict(&self) -> BoxFuture<'_, ()>;

    /// As [`direct`](Self::direct). It sets `has_asked` once only the server can delay the login.
    fn direct_noting<'a>(
        &'a self,
        has_asked: &'a AtomicBool,
    ) -> StepFuture<'a, Box<dyn DbConnection>> {
        has_asked.store(true, Relaxed);
        self.direct()
    }

    /// Its database's name, where one cluster serves several.
    fn database(&self) -> Option<&[u8]> {
        None
    }

    /// Whether a login ends when its future is dropped, so that many may be tried.
    fn can_abandon_login(&self) -> bool {
        true
    }

    /// `host:port`, for the log, if the pool tells.
    fn address(&self) -> Option<String> {
        None
    }
}

/// A pool's count of connections.
#[derive(Debug, Default)]
pub struct Usage {
    pub open: usize,
    pub idle: usize,
    pub limit: usize,
}

/// A connection. Dropping it returns it to its pool, if it has one.
pub trait DbConnection: Send + 'static {
    fn sql(&mut self) -> &mut dyn Sql;

    /// Returns it to its pool, which may take this long to test it.
    fn release(self: Box<Self>, _: Duration) {}

    fn discard(self: Box<Self>) {}

    /// Whether to roll it back and keep it, if its user goes away in mid-statement.
    fn is_worth_recovering(&self) -> bool {
        true
    }

    /// Fails unless the connection works and is outside an aborted transaction.
    fn ping(&mut self) -> StepFuture<'_, ()> {
        self.sql().batch("SELECT 1")
    }
}

/// Runs pgretry's own SQL. Any error that is not the server's counts as a lost connection.
pub trait Sql: Send {
    /// Sends statements as one message.
    fn batch<'a>(&'a mut self, sql: &'a str) -> StepFuture<'a, ()>;

    /// The one text column of the first row. Some drivers keep a prepared statement for each
    /// `sql`, so whatever varies goes in `params`, and those need an open transaction behind a
    /// pooler.
    fn text<'a>(
        &'a mut self,
        sql: &'a str,
        params: &'a [&'a str],
    ) -> StepFuture<'a, Option<String>>;

    /// [`text`](Self::text) for what each call runs in its transaction, after the statement `first`.
    ///
    /// A driver keeps both prepared if the application keeps statements of its own on this
    /// connection. That shows that no pooler or reset takes them away.
    fn cached_text<'a>(
        &'a mut self,
        first: Option<&'a str>,
        sql: &'a str,
        params: &'a [&'a str],
    ) -> StepFuture<'a, Option<String>> {
        Box::pin(async move {
            if let Some(first) = first {
                self.batch(first).await?;
            }
            self.text(sql, params).await
        })
    }

    /// Sends `prelude` and COMMIT as one message.
    fn commit_after(&mut self, prelude: String) -> StepFuture<'_, ()> {
        Box::pin(async move { self.batch(&(prelude + "; COMMIT")).await })
    }

    /// Whether [`text`](Self::text) without parameters takes several statements, as one message.
    fn reads_batches(&self) -> bool {
        false
    }

    /// [`text`](Self::text) under a secure `search_path`, outside a transaction, for a query that changes
    /// nothing.
    fn secure_text<'a>(&'a mut self, sql: &'a str) -> StepFuture<'a, Option<String>> {
        Box::pin(async move {
            if self.reads_batches() {
                return self.text(&secured(sql), &[]).await;
            }
            self.batch(&format!("BEGIN; {SECURE_PATH}")).await?;
            let reply = self.text(sql, &[]).await;
            if reply.as_ref().is_err_and(|fault| fault.kind != FaultKind::Server) {
                return reply;
            }
            match self.batch("ROLLBACK").await {
                Ok(()) => reply,
                Err(fault) => Err(reply.err().map_or(fault, Fault::fatal)),
            }
        })
    }

    /// Whether the driver counts a transaction as open, if it keeps count.
    fn in_transaction(&self) -> Option<bool> {
        None
    }

    /// Whether a nested transaction was dropped, and the driver did not roll it back.
    fn left_nested_open(&mut self) -> bool {
        false
    }

    /// A request to cancel whatever it runs when the request is awaited.
    fn cancel(&mut self) -> Option<BoxFuture<'static, ()>> {
        None
    }

    /// Tells the driver of a ROLLBACK of ours. It fails if the driver cannot be told.
    fn rolled_back(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    /// Has each statement prepared anew. The connection is not reused afterwards.
    fn forget_statements(&mut self) -> StepFuture<'_, ()> {
        Box::pin(async { Ok(()) })
    }

    /// The guard, then a query; in one message where the driver can read rows from one.
    fn guarded_text<'a>(&'a mut self, sql: &'a str) -> StepFuture<'a, Option<String>> {
        Box::pin(async move {
            if self.reads_batches() {
                return self.text(&format!("{RELEASED_GUARD}; {sql}"), &[]).await;
            }
            self.batch(RELEASED_GUARD).await?;
            self.text(sql, &[]).await
        })
    }
}
