//! The proxy beside a direct connection and other proxies.

mod child;
pub mod filter;
mod ours;
mod pgbench;
mod pgpool;
mod routes;
pub mod scale;
pub mod throughput;
pub mod valgrind;
