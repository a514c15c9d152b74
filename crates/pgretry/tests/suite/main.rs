//! The promise, tested on real PostgreSQL with each driver.

#[macro_use]
mod support;

mod commit_in_doubt;
mod turns;
