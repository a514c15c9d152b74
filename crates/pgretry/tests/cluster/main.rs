//! Nodes, failover, idempotency keys, other engines, poolers and stored formats.

#[macro_use]
#[allow(dead_code, unused_imports, unused_macros)]
#[path = "../suite/support/mod.rs"]
mod support;

mod common;
mod connections;
mod formats;
mod keys;
mod live_rows;
mod look_alikes;
mod migration;
mod outage;
mod own_cluster;
mod tables;
mod trust;
