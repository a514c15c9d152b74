//! `postgres`, which runs tokio-postgres on a runtime of its own for each connection.

use std::error::Error as StdError;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::Duration;

use pgretry_cluster::error::Fault;
use postgres::types::{ToSql, Type};
use postgres::{Client, Error};
use r2d2::ManageConnection;
use r2d2_postgres::PostgresConnectionManager;
use tokio::runtime::{Handle, RuntimeFlavor};

use super::manager::Manager;
use super::tx::Tx;
use crate::drivers::postgres_errors::{self, fault};

impl<Tls> Manager for PostgresConnectionManager<Tls>
where
    Self: ManageConnection<Connection = Client, Error = Error>,
{
    type QueryError = Error;

    const STATEMENT_IN_TRANSACTION: bool = false;
    const LOOKS_UP_TYPES_LATE: bool = true;

    fn connect_fault(error: Error) -> Fault {
        postgres_errors::connect_fault(error)
    }

    fn recognise(error: &(dyn StdError + 'static)) -> Option<Fault> {
        postgres_errors::recognise(error)
    }

    fn batch(client: &mut Client, sql: &str) -> Result<(), Fault> {
        client.batch_execute(sql).map_err(fault)
    }

    fn text(client: &mut Client, sql: &str, params: &[&str]) -> Result<Option<String>, Fault> {
        let typed = params.iter().map(|param| (param as &(dyn ToSql + Sync), Type::TEXT));
        let rows = client.query_typed(sql, &Vec::from_iter(typed)).map_err(fault)?;
        rows.first().map_or(Ok(None), |row| row.try_get(0)).map_err(fault)
    }

    fn forget_statements(client: &mut Client) {
        client.clear_type_cache();
    }

    // The pool only drops a client that has seen its connection close, which takes one statement
    // more. If the server will not end the session, it at least goes back outside any transaction.
    fn spoil(client: &mut Client) {
        let end = "SET LOCAL role = 'none'; \
                   SELECT pg_catalog.pg_terminate_backend(pg_catalog.pg_backend_pid())";
        let run = |client: &mut Client, all: &[&str]| {
            for sql in all {
                drop(client.batch_execute(sql));
            }
        };
        run(client, &["ROLLBACK", end, ""]);
        // This way takes longer, and no privilege.
        if client.batch_execute("BEGIN; SET LOCAL idle_in_transaction_session_timeout = 1").is_ok()
        {
            thread::sleep(Duration::from_millis(100));
        }
        run(client, &["ROLLBACK", ""]);
    }

    fn on_this_thread<T>(call: impl FnOnce() -> T) -> Result<T, Fault> {
        match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
            Ok(RuntimeFlavor::MultiThread) => Ok(tokio::task::block_in_place(call)),
            Ok(_) if runs_tasks() => Err(Fault::setup(
                "`postgres` cannot run on the thread of a single-threaded Tokio runtime; call \
                 inside `spawn_blocking`",
            )),
            _ => Ok(call()),
        }
    }
}

/// Tells a scheduler's thread from one of `spawn_blocking`, for which Tokio has no call. Only a
/// scheduler can put off the waking of a task that yields.
fn runs_tasks() -> bool {
    struct Woken(AtomicBool);
    impl Wake for Woken {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Relaxed);
        }
    }
    let woken = Arc::new(Woken(AtomicBool::new(false)));
    let waker = Waker::from(woken.clone());
    let _ = pin!(tokio::task::yield_now()).poll(&mut Context::from_waker(&waker));
    !woken.0.load(Relaxed)
}

impl<Tls> Tx<'_, PostgresConnectionManager<Tls>>
where
    PostgresConnectionManager<Tls>: ManageConnection<Connection = Client, Error = Error>,
{
    /// Runs `work` in a savepoint, which is rolled back if it fails. It takes the place of
    /// `Client::transaction`, whose COMMIT would end the whole transaction. Do not call that one.
    ///
    /// ```
    /// # fn f(db: pgretry::blocking::Db<r2d2_postgres::PostgresConnectionManager<postgres::NoTls>>) -> anyhow::Result<()> {
    /// db.transaction(|tx| match tx.transaction(|tx| tx.execute("INSERT INTO seat VALUES (7)", &[])) {
    ///     Err(error) if error.code() == Some(&postgres::error::SqlState::UNIQUE_VIOLATION) => {
    ///         tx.execute("INSERT INTO waiting VALUES (7)", &[])
    ///     }
    ///     booked => booked,
    /// })?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The error of `work`, or else of the savepoint's own statements.
    pub fn transaction<T, E: From<Error>>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        self.batch_execute("SAVEPOINT pgretry_nested")?;
        let result = work(self).and_then(|value| {
            self.batch_execute("RELEASE pgretry_nested")?;
            Ok(value)
        });
        if result.is_err() {
            // If this fails, the transaction cannot commit either.
            drop(self.batch_execute("ROLLBACK TO pgretry_nested; RELEASE pgretry_nested"));
        }
        result
    }
}
