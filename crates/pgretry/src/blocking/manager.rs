//! What a blocking `Db` needs from a driver.

use std::error::Error as StdError;

use pgretry_cluster::error::Fault;
use r2d2::ManageConnection;

/// The r2d2 manager of a pool that a blocking [`Db`](crate::blocking::Db) can run on. This trait is
/// sealed.
///
/// | Feature | Manager | Closures get | `statement` runs |
/// |---|---|---|---|
/// | `diesel` | `diesel::r2d2::ConnectionManager<PgConnection>` | `PgConnection` | as a transaction |
/// | `postgres` | `r2d2_postgres::PostgresConnectionManager` | `postgres::Client` | in autocommit |
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an r2d2 manager that pgretry can run on",
    note = "turn on pgretry's feature for your driver: diesel or postgres",
    note = "the driver's version must be the one that pgretry uses: see `cargo tree --duplicates`"
)]
pub trait Manager: ManageConnection {
    /// The driver's error, which is the closure's error type until
    /// [`with_error`](crate::blocking::Db::with_error) changes it.
    type QueryError: StdError + Send + Sync + 'static;

    #[doc(hidden)]
    const STATEMENT_IN_TRANSACTION: bool;
    #[doc(hidden)]
    const LOOKS_UP_TYPES_LATE: bool;
    #[doc(hidden)]
    const HIDES_CONTEXT: bool = false;

    #[doc(hidden)]
    fn connect_fault(error: Self::Error) -> Fault;
    #[doc(hidden)]
    fn recognise(error: &(dyn StdError + 'static)) -> Option<Fault>;
    #[doc(hidden)]
    fn batch(conn: &mut Self::Connection, sql: &str) -> Result<(), Fault>;
    #[doc(hidden)]
    fn text(
        conn: &mut Self::Connection,
        sql: &str,
        params: &[&str],
    ) -> Result<Option<String>, Fault>;
    #[doc(hidden)]
    fn begin(conn: &mut Self::Connection, sql: &str) -> Result<(), Fault> {
        Self::batch(conn, sql)
    }
    /// How many transactions and savepoints are open, if the driver knows.
    #[doc(hidden)]
    fn depth(_: &mut Self::Connection) -> Option<u32> {
        None
    }
    #[doc(hidden)]
    fn forget_statements(conn: &mut Self::Connection);
    /// Leaves the connection so that its pool drops it.
    #[doc(hidden)]
    fn spoil(conn: &mut Self::Connection);
    /// Runs `call` so that its closure can use the driver on this thread.
    #[doc(hidden)]
    fn on_this_thread<T>(call: impl FnOnce() -> T) -> Result<T, Fault> {
        Ok(call())
    }
}
