//! A [`Db`] for code that is not async: `diesel` or `postgres`, pooled by r2d2.
//!
//! It has the verbs, options, errors and promise of [`pgretry::Db`](crate::Db), whose retry loop it
//! drives. Turn on the feature `diesel-2` or `postgres-0_19`. Diesel needs libpq.
//!
//! ```
//! # #[cfg(feature = "diesel-2")]
//! # fn f(url: &str) -> anyhow::Result<()> {
//! use diesel::r2d2::{ConnectionManager, Pool};
//! use diesel::{PgConnection, RunQueryDsl};
//!
//! let manager = || ConnectionManager::<PgConnection>::new(url);
//! let db = pgretry::blocking::Db::new(Pool::new(manager())?, manager());
//!
//! let sql = "UPDATE account SET balance = balance - 5 WHERE id = 1";
//! db.transaction(|tx| diesel::sql_query(sql).execute(&mut **tx))?;
//! # Ok(()) }
//! ```
//!
//! # Threads
//!
//! The closure runs on the caller's thread, so it can borrow anything and need not be `Send`.
//! pgretry's own steps, such as BEGIN and COMMIT, run on helper threads while the caller waits, and
//! so keep their time limits. One more thread, for the whole process, keeps the timers.
//!
//! No Tokio runtime is needed. From async code, call inside `spawn_blocking`. A call made straight
//! from a task works too, and holds up that task's thread. The exception is `postgres`, which
//! cannot run on the thread of a single-threaded runtime: there a verb fails with
//! [`Setup`](crate::FailureKind::Setup). In a `LocalSet` on a multi-threaded runtime it panics, as
//! `postgres` itself does.
//!
//! # Limits
//!
//! - Nothing can interrupt the closure. In a transaction, a deadline or attempt timeout has the
//!   server end the running statement, and no COMMIT follows. In autocommit it only prevents
//!   further attempts.
//! - On a link that has gone silent, the closure's own statement waits until the system gives up on
//!   the socket. A step of pgretry's ends in time, but its connection keeps a thread and its place
//!   in the pool until then, and a login that gets no answer keeps a thread too. So set
//!   `connect_timeout`, `tcp_user_timeout` and `keepalives_idle` in the URL.
//! - libpq gives a refused login no SQLSTATE, so with Diesel pgretry reads the server's words. A
//!   refusal that is not in English is retried as an outage.
//! - r2d2 cannot be told to drop a `postgres` connection. To be rid of one, pgretry has it end its
//!   own session, which the server logs.

mod bridge;
mod builder;
mod caller;
mod db;
#[cfg(feature = "diesel-2")]
mod diesel;
mod forward;
mod link;
mod manager;
mod options;
#[cfg(feature = "postgres-0_19")]
mod postgres;
mod threads;
mod tx;

/// Lets the tests run the driver suite on these drivers. It has no stable API.
#[doc(hidden)]
pub use bridge::Bridge;
pub use builder::Builder;
pub use db::Db;
pub use manager::Manager;
pub use options::Options;
pub use tx::Tx;
