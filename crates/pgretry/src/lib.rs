//! Safe retries for PostgreSQL, YugabyteDB and EDB Postgres Distributed (PGD).
//!
//! A call applies its work at most once, unless you declare it idempotent. `Ok` means that it
//! committed. An error states the [`Outcome`] (not committed, committed or unknown), and is never
//! wrong about which. When the reply to COMMIT is lost, pgretry finds out what happened.
//!
//! ```
//! # async fn f(pool: sqlx::PgPool, account: i64, amount: i64) -> anyhow::Result<()> {
//! let db = pgretry::Db::new(pool);
//! db.install().await?; // Optional: the ledger also answers after a crash or a failover.
//!
//! db.transaction(async |tx| {
//!     sqlx::query("UPDATE account SET balance = balance - $1 WHERE id = $2")
//!         .bind(amount)
//!         .bind(account)
//!         .execute(&mut **tx)
//!         .await
//! })
//! .await?;
//! # Ok(()) }
//! ```
//!
//! # Choosing a verb
//!
//! | Verb | For | After a lost reply |
//! |---|---|---|
//! | [`Db::transaction`] | any work | the [`Witness`] is asked |
//! | [`Db::keyed`] | a request that its sender may repeat | the key's row answers |
//! | [`Db::read`] | queries, without BEGIN | it runs again |
//! | [`Db::statement`] | one write, without BEGIN | unknown, unless [idempotent](Options::idempotent) |
//!
//! With Diesel, `statement` runs as a transaction.
//!
//! [`Db::with`] sets a call's options, [`Db::with_error`] the closures' error type, and
//! [`Db::builder`] the nodes and the [`Policy`].
//!
//! # Features
//!
//! Turn on the one for your [`Driver`]: `sqlx`, `tokio-postgres`, `diesel-async` or `sea-orm`.
//! `serde` reads a [`Policy`] from a file. None is on by default.
//!
//! # Outside the promise
//!
//! Two writable primaries; clones and restored backups; commits that the server itself loses, as
//! with asynchronous replication or `synchronous_commit = off`; the closure's effects outside its
//! transaction; and COMMIT or ROLLBACK sent by the closure.

// Without a driver nothing can start a call.
#![cfg_attr(
    not(any(
        feature = "sqlx",
        feature = "tokio-postgres",
        feature = "diesel-async",
        feature = "sea-orm"
    )),
    allow(dead_code)
)]

mod builder;
mod call;
mod db;
mod drivers;
mod error;
mod fault;
mod inspect;
mod keys;
mod nodes;
mod options;
mod shared;
mod tables;
mod telemetry;
mod witness;
mod work;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use builder::Builder;
pub use db::Db;
pub use drivers::Driver;
pub use error::{ConfigError, Error, Failure, FailureKind};
pub use inspect::NodeReport;
pub use keys::Keyed;
pub use options::{Isolation, Options};
#[doc(inline)]
pub use pgretry_core::{
    AtCommit, BreakerState, Class, CustomRule, Engine, Outcome, Policy, PolicyBuilder, PolicyError,
    Rule,
};
use sha2::{Digest, Sha256};
pub use tables::install_sql;
pub use telemetry::Event;
pub use witness::{ParseTicketError, Ticket, Witness};
pub use work::{AsError, ConnFn, Tx, TxFn};

/// No code that can panic runs under these locks, so a poisoned one is still sound.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn sha256_hex(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Has the tests compile the manual's examples.
#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
#[doc = include_str!("../../../docs/getting-started.md")]
struct Manual;
