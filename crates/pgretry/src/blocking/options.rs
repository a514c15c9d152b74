//! The options of one blocking call, and the verbs that start it.

use std::fmt;
use std::time::Duration;

use pgretry_cluster::settings::Isolation;
use pgretry_cluster::ticket::Ticket;
use pgretry_cluster::witness::KeyRecord;
use pgretry_core::Outcome;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::bridge::Bridge;
use super::caller::{stand_in, wait};
use super::forward::forward;
use super::manager::Manager;
use super::tx::Tx;
use crate::call::Keyed;
use crate::error::{AsError, Error, Failure, Settlement};

/// A blocking call being prepared: set options, then use a verb.
///
/// ```
/// # #[cfg(feature = "postgres-0_19")]
/// # fn f(db: pgretry::blocking::Db<r2d2_postgres::PostgresConnectionManager<postgres::NoTls>>) -> anyhow::Result<()> {
/// db.with()
///     .name("transfer")
///     .serializable()
///     .set_local("app.tenant", 7)
///     .transaction(|tx| tx.execute("SELECT transfer(1, 2, 5)", &[]))?;
/// # Ok(()) }
/// ```
#[must_use = "options do nothing until a verb is called"]
pub struct Options<'a, M: Manager, E = <M as Manager>::QueryError>(
    pub(super) crate::options::Options<'a, Bridge<M>, E>,
);

impl<M: Manager, E> Options<'_, M, E> {
    forward! { "Options":
        name(name: &str);
        request_id(id: impl fmt::Display);
        sql(sql: &str);
        isolation(isolation: Isolation);
        serializable();
        read_only();
        set_local(name: &str, value: impl fmt::Display);
        role(role: impl Into<String>);
        idempotent();
        attempt_timeout(timeout: Duration);
        deadline(after: Duration);
        take_turns();
        commit_scope(scope: impl Into<String>);
        key_scope(scope: impl fmt::Display);
        fingerprint(request: impl AsRef<[u8]>);
        key_retention(retention: Duration);
    }

    /// [`Db::transaction`](crate::blocking::Db::transaction), with these options and its errors.
    #[track_caller]
    pub fn transaction<T, K>(
        self,
        work: impl Fn(&mut Tx<'_, M>) -> Result<T, E>,
    ) -> Result<T, Error<E>>
    where
        E: AsError<K>,
    {
        let (stand_in, requests) = stand_in();
        let mut value = None;
        let call = self.0.transaction(async |tx| stand_in.run(tx, tx.attempt()).await);
        let ended = requests.serve(call, |connection, attempt| {
            work(&mut Tx { connection, attempt }).map(|made| value = Some(made))
        });
        ended.map(|()| latest(value))
    }

    /// [`Db::read`](crate::blocking::Db::read), with these options and its errors.
    #[track_caller]
    pub fn read<T, K>(
        self,
        work: impl Fn(&mut M::Connection) -> Result<T, E>,
    ) -> Result<T, Error<E>>
    where
        E: AsError<K>,
    {
        let (stand_in, requests) = stand_in();
        let mut value = None;
        let call = self.0.read(async |link| stand_in.run(link, 0).await);
        let ended = requests.serve(call, |conn, _| work(conn).map(|made| value = Some(made)));
        ended.map(|()| latest(value))
    }

    /// [`Db::statement`](crate::blocking::Db::statement), with these options and its errors.
    #[track_caller]
    pub fn statement<T, K>(
        self,
        work: impl Fn(&mut M::Connection) -> Result<T, E>,
    ) -> Result<T, Error<E>>
    where
        E: AsError<K>,
    {
        let (stand_in, requests) = stand_in();
        let mut value = None;
        let call = self.0.statement(async |link| stand_in.run(link, 0).await);
        let ended = requests.serve(call, |conn, _| work(conn).map(|made| value = Some(made)));
        ended.map(|()| latest(value))
    }

    /// [`Db::keyed`](crate::blocking::Db::keyed), with these options and its errors.
    #[track_caller]
    pub fn keyed<T: Serialize + DeserializeOwned + Send, K>(
        self,
        key: &str,
        work: impl Fn(&mut Tx<'_, M>) -> Result<T, E>,
    ) -> Result<Keyed<T>, Error<E>>
    where
        E: AsError<K>,
    {
        let (stand_in, requests) = stand_in();
        let call = self.0.keyed(key, async |tx| stand_in.run(tx, tx.attempt()).await);
        requests.serve(call, |connection, attempt| work(&mut Tx { connection, attempt }))
    }

    /// [`Db::resolve`](crate::blocking::Db::resolve), with this deadline, name and request id, and
    /// its errors.
    #[track_caller]
    pub fn resolve(self, ticket: &Ticket) -> Result<Outcome, Failure> {
        wait(self.0.resolve(ticket))
    }

    /// [`Db::look_up_key`](crate::blocking::Db::look_up_key), with this key scope, deadline, name
    /// and request id, and its errors.
    #[track_caller]
    pub fn look_up_key(self, key: &str) -> Result<Option<KeyRecord>, Failure> {
        wait(self.0.look_up_key(key))
    }

    /// See [`pgretry::Options::inquire`](crate::Options::inquire).
    #[track_caller]
    pub fn inquire(self, ticket: &Ticket) -> Settlement {
        wait(self.0.inquire(ticket))
    }
}

/// The value stays on this side of the retry loop, so that it need not be `Send`.
fn latest<T>(value: Option<T>) -> T {
    value.expect("a call only succeeds once the closure has given a value")
}

impl<M: Manager, E> Clone for Options<'_, M, E> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M: Manager, E> fmt::Debug for Options<'_, M, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
