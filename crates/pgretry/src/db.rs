//! The handle that applications hold.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use pgretry_cluster::database::Database;
use pgretry_cluster::nodes::SettlerOwner;
use pgretry_cluster::settings::Spec;
use pgretry_cluster::ticket::Ticket;
use pgretry_core::{BreakerState, Outcome};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::call::{self, ConnFn, Driver, Keyed, TxFn};
use crate::error::{AsError, Error, Failure};
use crate::inspect::{NodeReport, report_nodes};
use crate::options::Options;

/// Runs work on a pool, or on one pool for each node, and retries it when that is safe.
///
/// `D` is the pool's type and `E` the closures' error type. Make one `Db` for a cluster and clone
/// it: the clones share one circuit breaker. It needs a Tokio runtime with the timer enabled.
pub struct Db<D: Driver, E = <D as Driver>::Error> {
    pub(crate) database: Arc<Database>,
    pub(crate) pools: Arc<[D]>,
    pub(crate) settler: Arc<SettlerOwner>,
    pub(crate) error: PhantomData<fn() -> E>,
}

impl<D: Driver, E> Db<D, E> {
    /// A clone whose closures return `E2`, which must implement [`AsError`].
    ///
    /// ```
    /// #[derive(Debug, thiserror::Error)]
    /// enum AppError {
    ///     #[error("the balance is too low")]
    ///     Funds,
    ///     #[error("a query failed")]
    ///     Query(#[from] sqlx::Error),
    ///     #[error("the database call failed")]
    ///     Database(#[from] pgretry::Failure),
    /// }
    ///
    /// async fn withdraw(db: &pgretry::Db<sqlx::PgPool, AppError>) -> Result<(), AppError> {
    ///     db.transaction(async |tx| {
    ///         let sql = "UPDATE account SET balance = balance - 5 WHERE id = 1 RETURNING balance";
    ///         let left: i64 = sqlx::query_scalar(sql).fetch_one(&mut **tx).await?;
    ///         if left < 0 { Err(AppError::Funds) } else { Ok(()) }
    ///     })
    ///     .await
    ///     .map_err(pgretry::Error::merge)
    /// }
    /// # fn f(pool: sqlx::PgPool) {
    /// let db = pgretry::Db::new(pool).with_error::<AppError>();
    /// # }
    /// ```
    #[must_use]
    pub fn with_error<E2>(&self) -> Db<D, E2> {
        Db {
            database: self.database.clone(),
            pools: self.pools.clone(),
            settler: self.settler.clone(),
            error: PhantomData,
        }
    }

    /// Starts a call with options. [`Options`] has an example.
    pub fn with(&self) -> Options<'_, D, E> {
        Options::new(&self.database, &self.pools)
    }

    /// Runs `work` between BEGIN and COMMIT, and applies it at most once. `Ok` means that it
    /// committed.
    ///
    /// After a conflict or a transient error the whole closure runs again, so it must have no
    /// effects outside the transaction, and must not send COMMIT or ROLLBACK. If the reply to
    /// COMMIT is lost, the [witness](crate::Witness) is asked what happened.
    ///
    /// ```
    /// # async fn f(db: pgretry::Db<sqlx::PgPool>, from: i64) -> anyhow::Result<()> {
    /// let balance: i64 = db
    ///     .transaction(async |tx| {
    ///         let sql = "UPDATE account SET balance = balance - 5 WHERE id = $1 RETURNING balance";
    ///         sqlx::query_scalar(sql).bind(from).fetch_one(&mut **tx).await
    ///     })
    ///     .await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Work`] if the closure failed and no rule calls for a retry, and
    /// [`Error::Failure`] otherwise. [`Error::outcome`] says whether the work committed.
    ///
    /// # Cancellation
    ///
    /// Dropped before COMMIT, the call commits nothing. Dropped during COMMIT it may commit: its
    /// ticket is logged, and sent as [`Event::UnknownOutcome`](crate::Event::UnknownOutcome).
    /// Prefer a [deadline](Options::deadline), which returns the ticket.
    #[track_caller]
    pub fn transaction<T: Send, M>(
        &self,
        work: impl TxFn<D, T, E>,
    ) -> impl Future<Output = Result<T, Error<E>>> + Send
    where
        E: AsError<M>,
    {
        self.with().transaction(work)
    }

    /// Runs `work`, which must change nothing, in autocommit. It is re-run after any conflict or
    /// transient error.
    ///
    /// Each statement has a snapshot of its own. For one snapshot, or to have the server enforce
    /// that nothing changes, use a [read-only](Options::read_only) transaction.
    ///
    /// ```
    /// # async fn f(db: pgretry::Db<sqlx::PgPool>) -> anyhow::Result<()> {
    /// let accounts: i64 = db
    ///     .read(async |conn| sqlx::query_scalar("SELECT count(*) FROM account").fetch_one(conn).await)
    ///     .await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// As [`transaction`](Self::transaction), but the outcome is always not committed.
    ///
    /// # Cancellation
    ///
    /// Safe. A statement that does not end soon is cancelled, where the driver can do that.
    #[track_caller]
    pub fn read<T: Send, M>(
        &self,
        work: impl ConnFn<D, T, E>,
    ) -> impl Future<Output = Result<T, Error<E>>> + Send
    where
        E: AsError<M>,
    {
        self.with().read(work)
    }

    /// Runs exactly one SQL statement in autocommit, at most once. The closure must read it to its
    /// end, and it must hold no transaction control. Run COPY in a [transaction](Self::transaction):
    /// tokio-postgres would miss an error at its commit.
    ///
    /// No witness covers autocommit. After a lost reply the outcome is unknown, unless the call is
    /// [idempotent](Options::idempotent), in which case it is sent again.
    ///
    /// With Diesel it runs as a [transaction](Self::transaction) instead, witness included, because
    /// Diesel's `get_result` and `first` would miss an error at an autocommit's end.
    ///
    /// ```
    /// # async fn f(db: pgretry::Db<sqlx::PgPool>, id: i64) -> anyhow::Result<()> {
    /// let sql = "INSERT INTO visit (id) VALUES ($1) ON CONFLICT (id) DO NOTHING";
    /// db.with().idempotent().statement(async |conn| sqlx::query(sql).bind(id).execute(conn).await).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// As [`transaction`](Self::transaction). An error that is not the server's, such as a row that
    /// does not decode, may follow a commit, so its outcome is unknown.
    ///
    /// # Cancellation
    ///
    /// The statement may commit, and there is no ticket.
    #[track_caller]
    pub fn statement<T: Send, M>(
        &self,
        work: impl ConnFn<D, T, E>,
    ) -> impl Future<Output = Result<T, Error<E>>> + Send
    where
        E: AsError<M>,
    {
        self.with().statement(work)
    }

    /// Runs `work` as a [transaction](Self::transaction) once for `key`, across calls, processes
    /// and restarts. Later calls get the value that it stored, as JSON. It needs the tables that
    /// [`install`](Self::install) makes.
    ///
    /// A key has 1 to 1,024 bytes, and a value at most 1 MiB. A failed call stores nothing. A key
    /// lasts for the policy's [`key_retention`](crate::PolicyBuilder::key_retention) at least.
    ///
    /// ```
    /// # async fn f(db: pgretry::Db<sqlx::PgPool>, key: &str, body: &[u8]) -> anyhow::Result<()> {
    /// let paid = db
    ///     .with()
    ///     .key_scope("customer 7")
    ///     .fingerprint(body)
    ///     .keyed(key, async |tx| {
    ///         let sql = "INSERT INTO payment (amount) VALUES (5) RETURNING id";
    ///         sqlx::query_scalar::<_, i64>(sql).fetch_one(&mut **tx).await
    ///     })
    ///     .await?;
    /// println!("payment {}, replayed: {}", paid.value, paid.replayed);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// As [`transaction`](Self::transaction), and the [kinds](crate::FailureKind) about keys and
    /// results. The outcome is unknown until this call has claimed the key or read its result,
    /// since another may have committed it. There is no ticket: call again with the same key.
    ///
    /// # Cancellation
    ///
    /// Safe: calling again with the same key runs the work or returns its result.
    #[track_caller]
    pub fn keyed<T: Serialize + DeserializeOwned + Send, M>(
        &self,
        key: &str,
        work: impl TxFn<D, T, E>,
    ) -> impl Future<Output = Result<Keyed<T>, Error<E>>> + Send
    where
        E: AsError<M>,
    {
        self.with().keyed(key, work)
    }

    /// Settles an unknown outcome. After [`Outcome::NotCommitted`] the work can no longer commit.
    ///
    /// A ledger's ticket can be settled for 10 minutes; after that only a commit can be found,
    /// until its row is pruned. A ticket from another database gives [`Outcome::Unknown`].
    /// [`inquire`](Self::inquire) also says why, and [`settle`](Self::settle) outlasts an outage.
    ///
    /// ```
    /// # async fn f(db: pgretry::Db<sqlx::PgPool>, stored: &str) -> anyhow::Result<()> {
    /// if db.resolve(&stored.parse()?).await? == pgretry::Outcome::NotCommitted {
    ///     println!("safe to pay again");
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The witness could not be asked, or the transaction was still running, within the policy's
    /// [`resolution_timeout`](crate::PolicyBuilder::resolution_timeout). Try again.
    ///
    /// # Cancellation
    ///
    /// Safe, as is asking twice.
    #[track_caller]
    pub fn resolve(
        &self,
        ticket: &Ticket,
    ) -> impl Future<Output = Result<Outcome, Failure>> + Send {
        self.with().resolve(ticket)
    }

    /// Creates the ledger and key tables, unless they are there. Their owner also migrates those of
    /// an earlier format, while traffic goes on. To leave all that to your own migrations, see [`install_sql`](crate::install_sql).
    ///
    /// ```
    /// # async fn f(pool: sqlx::PgPool) -> anyhow::Result<()> {
    /// let db = pgretry::Db::new(pool);
    /// db.install().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Setup`](crate::FailureKind::Setup) if the role may not create them, a later release
    /// made them, an [untrusted role](crate::Builder::trust_role) controls their schema, or a
    /// [publication](crate::Builder::allow_publication) would take them in; and the errors of any call.
    ///
    /// # Cancellation
    ///
    /// Safe, as is running it from many processes at once.
    #[track_caller]
    pub fn install(&self) -> impl Future<Output = Result<(), Failure>> + Send {
        self.install_for(&[])
    }

    /// Does what [`install`](Self::install) does, and grants each of `roles` what it needs to use
    /// the tables. Run it as their owner. [`grant_sql`](crate::grant_sql) says how to name a role,
    /// and gives the SQL for your own migrations.
    ///
    /// ```
    /// # async fn f(migration_pool: sqlx::PgPool) -> anyhow::Result<()> {
    /// pgretry::Db::new(migration_pool).install_for(&["shop_api", "shop_worker"]).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// As `install`. Also [`Setup`](crate::FailureKind::Setup) if a role does not exist or is not
    /// allowed, in which case nothing is created, or if this role may not grant it all.
    ///
    /// # Cancellation
    ///
    /// Safe: running it again completes it.
    #[track_caller]
    pub fn install_for(&self, roles: &[&str]) -> impl Future<Output = Result<(), Failure>> + Send {
        let roles = roles.iter().map(|role| (*role).to_owned()).collect();
        call::install(&self.database, Spec::own("install"), roles)
    }

    /// Deletes expired ledger rows and keys now, and returns how many. A `Db` that is in use does
    /// this by itself, in the background; a process that ends at once can call it.
    ///
    /// # Errors
    ///
    /// [`Setup`](crate::FailureKind::Setup) if this role can use neither table, and the errors of
    /// any call.
    ///
    /// # Cancellation
    ///
    /// Safe: it works in batches that each commit.
    #[track_caller]
    pub fn prune(&self) -> impl Future<Output = Result<u64, Failure>> + Send {
        call::prune(&self.database, Spec::own("prune"))
    }

    /// Looks at each node afresh, in the order in which they were given, and changes nothing. A
    /// node that cannot be reached gives an error, without a retry.
    pub async fn inspect(&self) -> Vec<Result<NodeReport, Failure>> {
        report_nodes(&self.database).await
    }

    /// The pool that the `Db` was made with; of several nodes, the first. Work sent straight to it
    /// gets no retry, and none of the `Db`'s settings or role.
    ///
    /// ```
    /// # async fn f(db: pgretry::Db<sqlx::PgPool>) {
    /// db.pool().close().await;
    /// # }
    /// ```
    pub fn pool(&self) -> &D {
        &self.pools[0]
    }

    /// The circuit breaker's state, for a health check. There is no I/O here.
    ///
    /// Only a call can close the breaker, so count [`BreakerState::HalfOpen`] as ready.
    pub fn breaker(&self) -> BreakerState {
        self.database.cluster.breaker_state()
    }
}

impl<D: Driver, E> Clone for Db<D, E> {
    fn clone(&self) -> Self {
        self.with_error()
    }
}

impl<D: Driver, E> fmt::Debug for Db<D, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Db")
            .field("nodes", &self.pools.len())
            .field("breaker", &self.breaker())
            .finish_non_exhaustive()
    }
}
