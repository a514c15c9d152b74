//! The promise, tested on real PostgreSQL with each driver.
//!
//! To run it against your own server, set `PGRETRY_TEST_URL` and pass `--skip own_cluster`. Each
//! test works in a schema of its own, and drops it.

#[macro_use]
mod support;

mod articles;
mod autocommit;
mod blocking;
mod breaker;
mod choosing;
mod closures;
mod commit_in_doubt;
mod conflicts;
mod dropping;
mod errors;
mod guard;
mod ledger;
mod nesting;
mod own_cluster;
mod resolution;
mod round_trips;
mod savepoints;
mod tickets;
mod timeouts;
mod turns;
