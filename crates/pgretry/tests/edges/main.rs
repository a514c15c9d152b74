//! The edges of the promise: no wrong outcome, and never worse than the bare driver.

#[macro_use]
#[allow(dead_code, unused_imports, unused_macros)]
#[path = "../suite/support/mod.rs"]
mod support;

#[allow(dead_code)]
#[path = "../telemetry/capture.rs"]
mod capture;

mod abandoned_calls;
mod changing_roles;
mod common;
mod crashing_work;
mod ended_transactions;
mod hardened_catalogs;
mod hidden_activity;
mod locked_tables;
mod never_worse;
mod options;
mod partial_commits;
mod pruning;
mod raced_keys;
mod read_only_nodes;
mod refused_logins;
mod refused_neighbours;
mod replaced_tables;
mod roles;
mod second_db;
mod slow_looks;
mod stale_statements;
mod standby_waits;
mod tenants;
mod unrecovered_connections;
mod unsent_queries;
