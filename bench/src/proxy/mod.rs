//! The proxy beside a direct connection and other proxies.

pub mod child;
pub mod filter;
pub mod ours;
pub mod pgbench;
mod pgpool;
mod routes;
pub mod scale;
pub mod throughput;
pub mod valgrind;
pub mod workloads;
