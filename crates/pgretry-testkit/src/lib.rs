//! What the tests of the library and the proxy share. It is not published.
//!
//! A test starts with a [`Fixture`]. [`Pool`] and [`on_each_driver!`] run it with each driver, and
//! [`Capture`] records what pgretry reports. Servers and faults come from `pgretry_lab`.

#![allow(missing_docs, missing_debug_implementations, reason = "only tests use this crate")]

mod assertions;
mod blocking;
mod builders;
mod calls;
mod capture;
mod clusters;
mod doubt;
mod drivers;
mod fixture;
mod pair;
mod policies;
mod queries;
mod roles;
mod sessions;
mod sweeper;
mod tables;
mod workload;

pub use assertions::{failed, mentions};
pub use blocking::{Blocking, BlockingDiesel, BlockingPostgres, DieselManager, PostgresManager};
pub use builders::{installed, on_nodes, pooled_db};
pub use calls::{End, Ran, VERBS, Verb, abandon, run, transact, work};
pub use capture::{Capture, Entry};
pub use clusters::shared_cluster;
pub use drivers::{DieselBb8, DieselDeadpool, Pool, SeaOrm, Sqlx, TokioPostgres};
pub use fixture::{Fixture, for_each_case};
pub use pair::{Addresses, LOSSES, Loss, Pair};
pub use policies::{LONG_TIMEOUT, NEVER, STUCK, fast, hasty, patient, widening};
pub use queries::{Queries, connect_to};
pub use sessions::{BLOCKED, EXTRA_CONNECTIONS};
pub use tables::{CLAIM, TABLES, WITHOUT_ROUTINES, question, wait_for_claims};
pub use workload::{COUNT, FAIL_FUNCTION, PAY, PAY_TWICE, pay_once};
