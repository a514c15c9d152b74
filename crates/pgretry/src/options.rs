//! The options of one call, and the verbs that start it.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use pgretry_cluster::database::Database;
use pgretry_cluster::plumbing::sha256_hex;
use pgretry_cluster::settings::{CallSettings, Isolation, Spec, Verb, intern};
use pgretry_cluster::ticket::Ticket;
use pgretry_cluster::witness::Claim;
use pgretry_core::Outcome;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::call::{self, ConnFn, Driver, Job, Keyed, KeyedJob, TxFn};
use crate::error::{AsError, Error, Failure, Settlement, View};

/// A call being prepared: set options, then use a verb.
///
/// ```
/// # async fn f(db: pgretry::Db<sqlx::PgPool>, request_id: &str) -> anyhow::Result<()> {
/// db.with()
///     .name("transfer")
///     .request_id(request_id)
///     .serializable()
///     .deadline(std::time::Duration::from_secs(2))
///     .transaction(async |tx| sqlx::query("SELECT transfer(1, 2, 5)").execute(&mut **tx).await)
///     .await?;
/// # Ok(()) }
/// ```
///
/// An option that the verb cannot honour, such as an isolation level in autocommit, fails the call
/// with [`Setup`](crate::FailureKind::Setup) before anything runs.
#[must_use = "options do nothing until a verb is called and awaited"]
pub struct Options<'a, D: Driver, E = <D as Driver>::Error> {
    pub(crate) database: &'a Arc<Database>,
    pools: &'a [D],
    pub(crate) settings: CallSettings,
    error: PhantomData<fn() -> E>,
}

impl<'a, D: Driver, E> Options<'a, D, E> {
    pub(crate) fn new(database: &'a Arc<Database>, pools: &'a [D]) -> Self {
        Self { database, pools, settings: CallSettings::default(), error: PhantomData }
    }

    /// Names the call in logs and metrics. The default is the verb.
    ///
    /// Use few names, since each is a label of its own. A process keeps its first 10,000, and
    /// reports any more as `other`.
    pub fn name(mut self, name: &str) -> Self {
        self.settings.name = Some(intern(name));
        self
    }

    /// Adds the id of the request being served to the call's span and events.
    pub fn request_id(mut self, id: impl fmt::Display) -> Self {
        self.settings.request_id = Some(id.to_string());
        self
    }

    /// Says what SQL the closure sends. It is neither run nor logged.
    ///
    /// Its hash, without literals, becomes the query fingerprint, which is otherwise the call's
    /// file and line. After an error in a [`statement`](crate::Db::statement), it tells whether the
    /// statement can have committed a part of its work, which pgretry otherwise asks the server.
    pub fn sql(mut self, sql: &str) -> Self {
        self.settings.sql = Some(sql.to_owned());
        self
    }

    /// Sets the transaction's isolation level. The default is the session's.
    pub fn isolation(mut self, isolation: Isolation) -> Self {
        self.settings.isolation = Some(isolation);
        self
    }

    /// Short for [`Isolation::Serializable`].
    pub fn serializable(self) -> Self {
        self.isolation(Isolation::Serializable)
    }

    /// Has the server refuse any write. A transaction then needs no witness.
    ///
    /// A [`read`](crate::Db::read) gets a READ ONLY transaction around it, for two more round trips. With
    /// SeaORM, whose `read` has no connection of its own, that cannot be done, and a warning says so.
    pub fn read_only(mut self) -> Self {
        self.settings.read_only = true;
        self
    }

    /// Gives a setting this value for the length of the call's transaction, in every attempt, as
    /// `SET LOCAL` does. It replaces the [`Db`'s value](crate::Builder::set_local) of that setting.
    ///
    /// The value is text, never SQL, in the form that `SHOW` prints. So `search_path` is a list,
    /// such as `"Acme Ltd", public`. Where pgretry sets the same timeout, the shorter one holds.
    /// pgretry logs no value, but the server and the driver can, as a part of a statement's text.
    ///
    /// A [`read`](crate::Db::read) or [`statement`](crate::Db::statement) with a setting or a role
    /// runs as a transaction. A call nested in the closure does not inherit them. A key's stored
    /// result is outside your row-level security, so give each tenant a [scope](Self::key_scope).
    ///
    /// ```
    /// # async fn f(db: pgretry::Db<sqlx::PgPool>, tenant: i64) -> anyhow::Result<()> {
    /// let theirs: i64 = db
    ///     .with()
    ///     .set_local("app.tenant", tenant)
    ///     .read(async |conn| sqlx::query_scalar("SELECT count(*) FROM invoice").fetch_one(conn).await)
    ///     .await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The call fails before its closure runs. The kind is [`Setup`](crate::FailureKind::Setup) for
    /// a malformed name, a value with a NUL or of more than 1 MiB, a setting that pgretry depends
    /// on or has an option for, and SeaORM's `read` and `statement`, which have no connection of
    /// their own. It is [`Rejected`](crate::FailureKind::Rejected) if the server refuses the setting.
    pub fn set_local(mut self, name: &str, value: impl fmt::Display) -> Self {
        self.settings.locals.set(name, value.to_string());
        self
    }

    /// Runs the work as this role, as `SET LOCAL ROLE` does, instead of the
    /// [`Db`'s](crate::Builder::role). All that [`set_local`](Self::set_local) says holds here too.
    ///
    /// The name is exact, without quotes. The role needs no grants on pgretry's tables, whose rows
    /// are written as the role that logged in.
    ///
    /// ```
    /// # async fn f(db: pgretry::Db<sqlx::PgPool>) -> anyhow::Result<()> {
    /// let sql = "INSERT INTO invoice (amount) VALUES (5)";
    /// db.with().role("acme").transaction(async |tx| sqlx::query(sql).execute(&mut **tx).await).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The call fails before its closure runs. The kind is [`Setup`](crate::FailureKind::Setup) for
    /// a name that is empty, has more than 63 bytes, holds a NUL or is `none`. It is
    /// [`Rejected`](crate::FailureKind::Rejected) if there is no such role, or the login may not take it.
    pub fn role(mut self, role: impl Into<String>) -> Self {
        self.settings.locals.role = Some(role.into());
        self
    }

    /// Declares that applying the work twice does no harm. After a commit in doubt it is run again
    /// without asking what happened, so it needs no witness.
    ///
    /// It does not apply to a [keyed](crate::Db::keyed) call, whose key already makes it safe to repeat.
    /// A warning says so, once.
    pub fn idempotent(mut self) -> Self {
        self.settings.idempotent = true;
        self
    }

    /// Interrupts each attempt after this long, instead of the policy's attempt timeout.
    pub fn attempt_timeout(mut self, timeout: Duration) -> Self {
        self.settings.attempt_timeout = Some(timeout);
        self
    }

    /// Ends the whole call after this long, instead of the policy's deadline. A commit that is in
    /// doubt then is reported as unknown, with its ticket.
    pub fn deadline(mut self, after: Duration) -> Self {
        self.settings.deadline = Some(after);
        self
    }

    /// Has calls with this [`name`](Self::name) queue, oldest first, while they conflict with each
    /// other. Use it for a few hot rows. The call must have a name.
    ///
    /// It only orders the calls of this `Db` and its clones.
    pub fn take_turns(mut self) -> Self {
        self.settings.take_turns = true;
        self
    }

    /// On PGD, runs this transaction under this commit scope.
    pub fn commit_scope(mut self, scope: impl Into<String>) -> Self {
        self.settings.commit_scope = Some(scope.into());
        self
    }

    /// Keeps this [keyed](Self::keyed) call's key apart from equal keys in other scopes, such as
    /// other customers'. It has at most 256 bytes, and is empty by default.
    pub fn key_scope(mut self, scope: impl fmt::Display) -> Self {
        self.settings.key_scope = Some(scope.to_string());
        self
    }

    /// Stores the SHA-256 of `request` with this [keyed](Self::keyed) call's key. A later call with
    /// another fingerprint fails with [`KeyMismatch`](crate::FailureKind::KeyMismatch).
    pub fn fingerprint(mut self, request: impl AsRef<[u8]>) -> Self {
        self.settings.fingerprint = Some(sha256_hex(request.as_ref()));
        self
    }

    /// Keeps this [keyed](Self::keyed) call's key for at least this long, from 1 ms to 3650 days,
    /// instead of the policy's [`key_retention`](crate::PolicyBuilder::key_retention). The call that
    /// commits the key decides: a replay changes nothing.
    pub fn key_retention(mut self, retention: Duration) -> Self {
        self.settings.key_retention = Some(retention);
        self
    }

    /// [`Db::transaction`](crate::Db::transaction), with these options.
    #[track_caller]
    pub fn transaction<T: Send, M>(
        self,
        work: impl TxFn<D, T, E>,
    ) -> impl Future<Output = Result<T, Error<E>>> + Send
    where
        E: AsError<M>,
    {
        let spec = Spec::new(Verb::Transaction, self.settings);
        let database = self.database;
        let pools = self.pools;
        let view = View::new();
        async move {
            let mut job = Job::new(work, view);
            let ended = call::transaction(database, pools, &spec, &mut job).await;
            job.conclude(ended)
        }
    }

    /// [`Db::read`](crate::Db::read), with these options.
    #[track_caller]
    pub fn read<T: Send, M>(
        self,
        work: impl ConnFn<D, T, E>,
    ) -> impl Future<Output = Result<T, Error<E>>> + Send
    where
        E: AsError<M>,
    {
        self.autocommit(Verb::Read, work)
    }

    /// [`Db::statement`](crate::Db::statement), with these options.
    #[track_caller]
    pub fn statement<T: Send, M>(
        self,
        work: impl ConnFn<D, T, E>,
    ) -> impl Future<Output = Result<T, Error<E>>> + Send
    where
        E: AsError<M>,
    {
        self.autocommit(Verb::Statement, work)
    }

    #[track_caller]
    fn autocommit<T: Send, M>(
        self,
        verb: Verb,
        work: impl ConnFn<D, T, E>,
    ) -> impl Future<Output = Result<T, Error<E>>> + Send
    where
        E: AsError<M>,
    {
        let spec = Spec::new(verb, self.settings);
        let database = self.database;
        let pools = self.pools;
        let view = View::new();
        async move {
            let mut job = Job::new(work, view);
            let ended = call::autocommit(database, pools, &spec, &mut job).await;
            job.conclude(ended)
        }
    }

    /// [`Db::keyed`](crate::Db::keyed), with these options.
    #[track_caller]
    pub fn keyed<T: Serialize + DeserializeOwned + Send, M>(
        self,
        key: &str,
        work: impl TxFn<D, T, E>,
    ) -> impl Future<Output = Result<Keyed<T>, Error<E>>> + Send
    where
        E: AsError<M>,
    {
        let claim = Claim::new(key, &self.settings);
        let spec = Spec::new(Verb::Keyed, self.settings);
        let database = self.database;
        let pools = self.pools;
        let view = View::new();
        async move {
            let claim = claim.map_err(|fault| {
                Failure::new(call::refuse(&database.cluster.telemetry, &spec, fault))
            })?;
            let mut job = KeyedJob::new(Job::new(work, view));
            let ended = call::keyed(database, pools, &spec, claim, &mut job).await;
            job.conclude(ended)
        }
    }

    /// [`Db::resolve`](crate::Db::resolve), with this deadline, name and request id. It runs no work, so the options
    /// for work have no effect, and a warning says so, once.
    #[track_caller]
    pub fn resolve(self, ticket: &Ticket) -> impl Future<Output = Result<Outcome, Failure>> + Send {
        self.inquire(ticket).map(Settlement::into_result)
    }

    /// [`Db::inquire`](crate::Db::inquire), with the options that [`resolve`](Self::resolve) takes.
    #[track_caller]
    pub fn inquire(self, ticket: &Ticket) -> impl Future<Output = Settlement> + Send {
        call::settle(self.database, Spec::new(Verb::Own("resolve"), self.settings), ticket)
    }
}

impl<D: Driver, E> Clone for Options<'_, D, E> {
    fn clone(&self) -> Self {
        Self { settings: self.settings.clone(), ..*self }
    }
}

impl<D: Driver, E> fmt::Debug for Options<'_, D, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options").field("name", &self.settings.name).finish_non_exhaustive()
    }
}
