//! What pgretry needs from a driver. A driver's file only translates.

#[cfg(any(feature = "tokio-postgres", feature = "diesel-async"))]
mod deadpool;
#[cfg(feature = "diesel-async")]
mod diesel;
#[cfg(feature = "sea-orm")]
mod sea_orm;
#[cfg(feature = "sqlx")]
mod sqlx;
#[cfg(any(feature = "sqlx", feature = "sea-orm"))]
mod sqlx_pool;
#[cfg(feature = "sqlx")]
mod sqlx_url;
#[cfg(feature = "tokio-postgres")]
mod tokio_postgres;

use std::error::Error as StdError;

use futures_util::future::BoxFuture;

use crate::call::Begin;
use crate::fault::Fault;

pub(crate) type Step<'a, T> = BoxFuture<'a, Result<T, Fault>>;

pub(crate) type Reach<D> =
    for<'a, 'c> fn(&'a mut <D as Driver>::Open<'c>) -> &'a mut <D as Driver>::Connection;

/// Fails in a transaction that is aborted (25P02) or over (25P01), where COMMIT would not.
pub(crate) const GUARD: &str = "SAVEPOINT pgretry_guard";
/// The guard, for when more statements follow.
pub(crate) const RELEASED_GUARD: &str = "SAVEPOINT pgretry_guard; RELEASE pgretry_guard";

#[cfg(any(feature = "diesel-async", feature = "sea-orm"))]
fn ending_in_commit(prelude: Option<String>) -> String {
    prelude.map_or_else(|| "COMMIT".to_owned(), |prelude| prelude + "; COMMIT")
}

/// A connection pool that a [`Db`](crate::Db) can run on. This trait is sealed.
///
/// | Feature | Pool | [`Tx`](crate::Tx) dereferences to | `read` and `statement` get |
/// |---|---|---|---|
/// | `sqlx` | `sqlx::PgPool` | `PgConnection` | `PgConnection` |
/// | `tokio-postgres` | `deadpool_postgres::Pool` | its `Transaction` | its `Client` |
/// | `diesel-async` | its deadpool or bb8 `Pool` | `AsyncPgConnection` | `AsyncPgConnection` |
/// | `sea-orm` | `DatabaseConnection` | `DatabaseTransaction` | `DatabaseConnection` |
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a pool that pgretry can run on",
    note = "turn on pgretry's feature for your driver: sqlx, tokio-postgres, diesel-async or sea-orm",
    note = "pass the pool itself, or a clone of it, not a reference",
    note = "the driver's version must be the one that pgretry uses: see `cargo tree --duplicates`"
)]
pub trait Driver: Source + Clone {
    /// The driver's error, which is the closure's error type until
    /// [`with_error`](crate::Db::with_error) changes it.
    type Error: StdError + Send + Sync + 'static;
    /// What the closure of `read` and `statement` borrows.
    type Connection: Send + 'static;
    /// What [`Tx`](crate::Tx) dereferences to.
    type Transaction<'c>;

    #[doc(hidden)]
    type Pooled: Session;
    /// Holds an open transaction.
    #[doc(hidden)]
    type Open<'c>: Send;

    /// Set for a driver whose usual calls stop reading before an autocommit has succeeded. Its
    /// `statement` runs in a transaction, on the connection that this finds there.
    #[doc(hidden)]
    const STATEMENT_IN_TRANSACTION: Option<Reach<Self>> = None;

    #[doc(hidden)]
    fn checkout(&self, for_transaction: bool) -> Step<'_, Box<Self::Pooled>>;
    #[doc(hidden)]
    fn connection(pooled: &mut Self::Pooled) -> &mut Self::Connection;
    #[doc(hidden)]
    fn begin<'c>(pooled: &'c mut Self::Pooled, begin: Begin) -> Step<'c, Self::Open<'c>>;
    #[doc(hidden)]
    fn handle<'a, 'c>(open: &'a Self::Open<'c>) -> &'a Self::Transaction<'c>;
    #[doc(hidden)]
    fn handle_mut<'a, 'c>(open: &'a mut Self::Open<'c>) -> &'a mut Self::Transaction<'c>;
    #[doc(hidden)]
    fn sql<'a>(open: &'a mut Self::Open<'_>) -> &'a mut dyn Sql;
    /// Sends `prelude` and COMMIT as one message, or COMMIT alone. After a server's error, the
    /// transaction is rolled back before the connection's next statement.
    #[doc(hidden)]
    fn commit<'c>(open: Self::Open<'c>, prelude: Option<String>) -> Step<'c, ()>;
    /// May fail with 25P01, if the transaction had already ended.
    #[doc(hidden)]
    fn rollback<'c>(open: Self::Open<'c>) -> Step<'c, ()>;
    /// Recognises the driver's error in one link of a chain of sources.
    #[doc(hidden)]
    fn recognise(error: &(dyn StdError + 'static)) -> Option<Fault>;
}

/// Where connections for pgretry's own SQL come from.
pub trait Source: Send + Sync + 'static {
    fn pooled(&self) -> Step<'_, Box<dyn Session>>;
    /// A new connection with the pool's settings, outside its limit.
    fn direct(&self) -> Step<'_, Box<dyn Session>>;
    fn is_saturated(&self) -> bool;
    /// Closes the idle connections.
    fn evict(&self) -> BoxFuture<'_, ()>;
}

/// A connection. Dropping it returns it to its pool, if it has one.
pub trait Session: Send + 'static {
    fn sql(&mut self) -> &mut dyn Sql;

    fn discard(self: Box<Self>) {}

    /// Fails unless the connection works and is outside an aborted transaction.
    fn ping(&mut self) -> Step<'_, ()> {
        self.sql().batch("SELECT 1")
    }
}

/// Runs pgretry's own SQL. Any error that is not the server's counts as a lost connection.
pub trait Sql: Send {
    /// Sends statements as one message.
    fn batch<'a>(&'a mut self, sql: &'a str) -> Step<'a, ()>;

    /// The one text column of the first row. Some drivers keep a prepared statement for each
    /// `sql`, so whatever varies goes in `params`, and those need an open transaction behind a
    /// pooler.
    fn text<'a>(&'a mut self, sql: &'a str, params: &'a [&'a str]) -> Step<'a, Option<String>>;

    /// Whether the driver counts a transaction as open, if it keeps count.
    fn in_transaction(&self) -> Option<bool> {
        None
    }

    /// Whether a nested transaction was dropped, and the driver did not roll it back.
    fn left_nested_open(&mut self) -> bool {
        false
    }

    /// The guard, then a query; in one message where the driver can read rows from one.
    fn guarded_text<'a>(&'a mut self, sql: &'a str) -> Step<'a, Option<String>> {
        Box::pin(async move {
            self.batch(RELEASED_GUARD).await?;
            self.text(sql, &[]).await
        })
    }
}

/// A connection that is discarded unless it is known to be clean, also on a panic or a drop.
pub(crate) struct Lease<S: Session + ?Sized> {
    session: Option<Box<S>>,
    pub(crate) clean: bool,
}

impl<S: Session + ?Sized> Lease<S> {
    pub(crate) fn new(session: Box<S>) -> Self {
        Self { session: Some(session), clean: true }
    }

    /// The connection, which counts as dirty from here on.
    pub(crate) fn soil(&mut self) -> &mut S {
        self.clean = false;
        self.session.as_mut().expect("the session is only taken on drop")
    }
}

impl<S: Session + ?Sized> Drop for Lease<S> {
    fn drop(&mut self) {
        if let Some(session) = self.session.take().filter(|_| !self.clean) {
            session.discard();
        }
    }
}
