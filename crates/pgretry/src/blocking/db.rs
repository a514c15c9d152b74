//! The handle that blocking applications hold.

use std::fmt;
use std::time::Duration;

use pgretry_cluster::ticket::Ticket;
use pgretry_cluster::witness::KeyRecord;
use pgretry_core::{BreakerState, Outcome};
use r2d2::Pool;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::bridge::Bridge;
use super::caller::wait;
use super::manager::Manager;
use super::options::Options;
use super::tx::Tx;
use crate::call::Keyed;
use crate::error::{AsError, Error, Failure, Settlement};
use crate::inspect::NodeReport;

/// Runs blocking work on an r2d2 pool, or on one for each node, and retries it when that is safe.
///
/// `M` is the pool's manager and `E` the closures' error type. Make one `Db` for a cluster, and
/// share or clone it. The [module's page](crate::blocking) has an example, and the limits.
pub struct Db<M: Manager, E = <M as Manager>::QueryError>(pub(super) crate::db::Db<Bridge<M>, E>);

impl<M: Manager, E> Db<M, E> {
    /// A clone whose closures return `E2`, which must implement [`AsError`].
    ///
    /// ```
    /// # #[cfg(feature = "postgres-0_19")]
    /// # fn f(db: pgretry::blocking::Db<r2d2_postgres::PostgresConnectionManager<postgres::NoTls>>) -> anyhow::Result<()> {
    /// let db = db.with_error::<anyhow::Error>();
    /// let port: u16 = db.read(|conn| Ok(conn.query_one("SHOW port", &[])?.get::<_, &str>(0).parse()?))?;
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn with_error<E2>(&self) -> Db<M, E2> {
        Db(self.0.with_error())
    }

    /// Starts a call with options. [`Options`] has an example.
    pub fn with(&self) -> Options<'_, M, E> {
        Options(self.0.with())
    }

    /// Runs `work` between BEGIN and COMMIT, and applies it at most once. It may run again, so it
    /// must have no effects outside the transaction, and must not send COMMIT or ROLLBACK.
    ///
    /// ```
    /// # #[cfg(feature = "postgres-0_19")]
    /// # fn f(db: pgretry::blocking::Db<r2d2_postgres::PostgresConnectionManager<postgres::NoTls>>) -> anyhow::Result<()> {
    /// db.transaction(|tx| tx.execute("UPDATE account SET balance = balance - 5 WHERE id = 1", &[]))?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`pgretry::Db::transaction`](crate::Db::transaction).
    #[track_caller]
    pub fn transaction<T, K>(
        &self,
        work: impl Fn(&mut Tx<'_, M>) -> Result<T, E>,
    ) -> Result<T, Error<E>>
    where
        E: AsError<K>,
    {
        self.with().transaction(work)
    }

    /// Runs `work`, which must change nothing, in autocommit.
    ///
    /// ```
    /// # #[cfg(feature = "postgres-0_19")]
    /// # fn f(db: pgretry::blocking::Db<r2d2_postgres::PostgresConnectionManager<postgres::NoTls>>) -> anyhow::Result<()> {
    /// let accounts: i64 = db.read(|conn| conn.query_one("SELECT count(*) FROM account", &[]))?.get(0);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`pgretry::Db::read`](crate::Db::read).
    #[track_caller]
    pub fn read<T, K>(
        &self,
        work: impl Fn(&mut M::Connection) -> Result<T, E>,
    ) -> Result<T, Error<E>>
    where
        E: AsError<K>,
    {
        self.with().read(work)
    }

    /// Runs exactly one SQL statement, at most once: in autocommit with `postgres`, and as a
    /// [transaction](Self::transaction) with Diesel.
    ///
    /// ```
    /// # #[cfg(feature = "postgres-0_19")]
    /// # fn f(db: pgretry::blocking::Db<r2d2_postgres::PostgresConnectionManager<postgres::NoTls>>) -> anyhow::Result<()> {
    /// db.statement(|conn| conn.execute("INSERT INTO visit DEFAULT VALUES", &[]))?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`pgretry::Db::statement`](crate::Db::statement).
    #[track_caller]
    pub fn statement<T, K>(
        &self,
        work: impl Fn(&mut M::Connection) -> Result<T, E>,
    ) -> Result<T, Error<E>>
    where
        E: AsError<K>,
    {
        self.with().statement(work)
    }

    /// Runs `work` as a [transaction](Self::transaction) once for `key`. Later calls get its value.
    ///
    /// ```
    /// # #[cfg(feature = "postgres-0_19")]
    /// # fn f(db: pgretry::blocking::Db<r2d2_postgres::PostgresConnectionManager<postgres::NoTls>>) -> anyhow::Result<()> {
    /// let sql = "INSERT INTO payment (amount) VALUES (5) RETURNING id";
    /// let id: i64 = db.keyed("order 7", |tx| tx.query_one(sql, &[])?.try_get(0))?.value;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`pgretry::Db::keyed`](crate::Db::keyed).
    #[track_caller]
    pub fn keyed<T: Serialize + DeserializeOwned + Send, K>(
        &self,
        key: &str,
        work: impl Fn(&mut Tx<'_, M>) -> Result<T, E>,
    ) -> Result<Keyed<T>, Error<E>>
    where
        E: AsError<K>,
    {
        self.with().keyed(key, work)
    }

    /// Reads what is stored under `key`.
    ///
    /// ```
    /// # fn f<M: pgretry::blocking::Manager>(db: pgretry::blocking::Db<M>) -> anyhow::Result<()> {
    /// let json = db.look_up_key("order 7")?.and_then(|record| record.result);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`pgretry::Db::look_up_key`](crate::Db::look_up_key).
    #[track_caller]
    pub fn look_up_key(&self, key: &str) -> Result<Option<KeyRecord>, Failure> {
        self.with().look_up_key(key)
    }

    /// Settles an unknown outcome.
    ///
    /// ```
    /// # #[cfg(feature = "postgres-0_19")]
    /// # fn f(db: pgretry::blocking::Db<r2d2_postgres::PostgresConnectionManager<postgres::NoTls>>) -> anyhow::Result<()> {
    /// # let stored = "";
    /// let outcome = db.resolve(&stored.parse()?)?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`pgretry::Db::resolve`](crate::Db::resolve).
    #[track_caller]
    pub fn resolve(&self, ticket: &Ticket) -> Result<Outcome, Failure> {
        self.with().resolve(ticket)
    }

    /// Asks about a ticket as [`resolve`](Self::resolve) does, and says why if the outcome stays
    /// unknown.
    ///
    /// ```
    /// # fn f<M: pgretry::blocking::Manager>(db: pgretry::blocking::Db<M>, ticket: pgretry::Ticket) {
    /// if let Some(why) = db.inquire(&ticket).why_unknown() {
    ///     println!("{why}");
    /// }
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// None: where `resolve` fails, the outcome is unknown and [`Settlement::failure`] has the error.
    #[track_caller]
    pub fn inquire(&self, ticket: &Ticket) -> Settlement {
        self.with().inquire(ticket)
    }

    /// Waits for the final answer about a ticket, as [`pgretry::Db::settle`](crate::Db::settle) does. It
    /// can block until the ticket expires.
    ///
    /// ```
    /// # fn f<M: pgretry::blocking::Manager>(db: pgretry::blocking::Db<M>, ticket: pgretry::Ticket) {
    /// println!("in the end: {}", db.settle(&ticket).outcome());
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// None: [`Settlement::why_unknown`] says why there is no answer.
    pub fn settle(&self, ticket: &Ticket) -> Settlement {
        wait(self.0.settle(ticket))
    }

    /// Waits at most `limit` for the [settler](crate::Db::until_settled) to report every ticket that
    /// it holds, and says whether it has. Call it at shutdown.
    ///
    /// ```
    /// # fn f<M: pgretry::blocking::Manager>(db: pgretry::blocking::Db<M>) {
    /// db.until_settled(std::time::Duration::from_secs(10));
    /// drop(db); // Logs each ticket that is left.
    /// # }
    /// ```
    pub fn until_settled(&self, limit: Duration) -> bool {
        wait(async { tokio::time::timeout(limit, self.0.until_settled()).await.is_ok() })
    }

    /// Creates the ledger and key tables, unless they are there.
    ///
    /// ```
    /// # #[cfg(feature = "postgres-0_19")]
    /// # fn f(db: pgretry::blocking::Db<r2d2_postgres::PostgresConnectionManager<postgres::NoTls>>) -> anyhow::Result<()> {
    /// db.install()?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`pgretry::Db::install`](crate::Db::install).
    #[track_caller]
    pub fn install(&self) -> Result<(), Failure> {
        wait(self.0.install())
    }

    /// Does what [`install`](Self::install) does, and grants each of `roles` the use of the tables.
    ///
    /// ```
    /// # fn f<M: pgretry::blocking::Manager>(db: pgretry::blocking::Db<M>) -> anyhow::Result<()> {
    /// db.install_for(&["shop_api"])?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`pgretry::Db::install_for`](crate::Db::install_for).
    #[track_caller]
    pub fn install_for(&self, roles: &[&str]) -> Result<(), Failure> {
        wait(self.0.install_for(roles))
    }

    /// Deletes expired ledger rows and keys now, and returns how many.
    ///
    /// ```
    /// # #[cfg(feature = "postgres-0_19")]
    /// # fn f(db: pgretry::blocking::Db<r2d2_postgres::PostgresConnectionManager<postgres::NoTls>>) -> anyhow::Result<()> {
    /// println!("{} rows were deleted", db.prune()?);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`pgretry::Db::prune`](crate::Db::prune).
    #[track_caller]
    pub fn prune(&self) -> Result<u64, Failure> {
        wait(self.0.prune())
    }

    /// Reports on each node, as [`pgretry::Db::inspect`](crate::Db::inspect) does.
    ///
    /// ```
    /// # fn f<M: pgretry::blocking::Manager>(db: pgretry::blocking::Db<M>) {
    /// let is_ready = db.inspect().iter().flatten().any(|node| node.writable);
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// One for each node that could not be read.
    pub fn inspect(&self) -> Vec<Result<NodeReport, Failure>> {
        wait(self.0.inspect())
    }

    /// The pool that the `Db` was made with; of several nodes, the first. Work sent straight to it
    /// gets no retry, and none of the `Db`'s settings or role.
    ///
    /// ```
    /// # fn f<M: pgretry::blocking::Manager>(db: pgretry::blocking::Db<M>) {
    /// println!("{} are idle", db.pool().state().idle_connections);
    /// # }
    /// ```
    pub fn pool(&self) -> &Pool<M> {
        self.0.pool().pool()
    }

    /// The circuit breaker's state, as [`pgretry::Db::breaker`](crate::Db::breaker) gives it.
    ///
    /// ```
    /// # fn f<M: pgretry::blocking::Manager>(db: pgretry::blocking::Db<M>) {
    /// let is_ready = !matches!(db.breaker(), pgretry::BreakerState::Open { .. });
    /// # }
    /// ```
    pub fn breaker(&self) -> BreakerState {
        self.0.breaker()
    }
}

impl<M: Manager, E> Clone for Db<M, E> {
    fn clone(&self) -> Self {
        self.with_error()
    }
}

impl<M: Manager, E> fmt::Debug for Db<M, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
