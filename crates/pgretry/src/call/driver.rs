//! What a call needs from a driver.

use std::error::Error as StdError;

use pgretry_cluster::error::Fault;
use pgretry_cluster::sql::{Begin, ConnectionSource, DbConnection, Prelude, Sql, StepFuture};

pub(crate) type Reach<D> =
    for<'a, 'c> fn(&'a mut <D as Driver>::Open<'c>) -> &'a mut <D as Driver>::Connection;

/// Keeps other crates from implementing [`Driver`].
pub trait Sealed {}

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
pub trait Driver: Sealed + Clone + Send + Sync + 'static {
    /// The driver's error, which is the closure's error type until
    /// [`with_error`](crate::Db::with_error) changes it.
    type Error: StdError + Send + Sync + 'static;
    /// What the closure of `read` and `statement` borrows.
    type Connection: Send + 'static;
    /// What [`Tx`](crate::Tx) dereferences to.
    type Transaction<'c>;

    #[doc(hidden)]
    type Pooled: DbConnection;
    /// Holds an open transaction.
    #[doc(hidden)]
    type Open<'c>: Send;

    /// Set for a driver whose usual calls stop reading before an autocommit has succeeded. Its
    /// `statement` runs in a transaction, on the connection that this finds there.
    #[doc(hidden)]
    const STATEMENT_IN_TRANSACTION: Option<Reach<Self>> = None;

    /// Finds the connection of `read` and `statement` in an open transaction, where it can be.
    #[doc(hidden)]
    const CONNECTION_IN_TRANSACTION: Option<Reach<Self>> = Self::STATEMENT_IN_TRANSACTION;

    /// False for a driver whose `read` and `statement` get the pool, and which keeps its
    /// connections to itself.
    #[doc(hidden)]
    const LENDS_CONNECTIONS: bool = true;
    /// False for a driver that cannot send a cancel request.
    #[doc(hidden)]
    const CANCELS: bool = true;
    /// The driver's errors lack their severity and CONTEXT.
    #[doc(hidden)]
    const HIDES_CONTEXT: bool = false;
    /// The driver may look a column's type up after the statement has committed.
    #[doc(hidden)]
    const LOOKS_UP_TYPES_LATE: bool = false;

    /// The same pool, for pgretry's own SQL.
    #[doc(hidden)]
    fn source(&self) -> Box<dyn ConnectionSource>;
    #[doc(hidden)]
    fn checkout(&self, for_transaction: bool) -> StepFuture<'_, Box<Self::Pooled>>;
    #[doc(hidden)]
    fn connection(pooled: &mut Self::Pooled) -> &mut Self::Connection;
    #[doc(hidden)]
    fn begin<'c>(pooled: &'c mut Self::Pooled, begin: Begin) -> StepFuture<'c, Self::Open<'c>>;
    #[doc(hidden)]
    fn handle<'a, 'c>(open: &'a Self::Open<'c>) -> &'a Self::Transaction<'c>;
    #[doc(hidden)]
    fn handle_mut<'a, 'c>(open: &'a mut Self::Open<'c>) -> &'a mut Self::Transaction<'c>;
    #[doc(hidden)]
    fn sql<'a>(open: &'a mut Self::Open<'_>) -> &'a mut dyn Sql;
    /// Sends `prelude` and COMMIT as one message, or COMMIT alone. After a server's error, the
    /// transaction is rolled back before the connection's next statement.
    #[doc(hidden)]
    fn commit<'c>(open: Self::Open<'c>, prelude: Option<Prelude>) -> StepFuture<'c, ()>;
    /// May fail with 25P01, if the transaction had already ended.
    #[doc(hidden)]
    fn rollback<'c>(open: Self::Open<'c>) -> StepFuture<'c, ()>;
    /// Recognises the driver's error in one link of a chain of sources.
    #[doc(hidden)]
    fn recognise(error: &(dyn StdError + 'static)) -> Option<Fault>;
}
