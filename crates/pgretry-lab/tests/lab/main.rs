//! Tests of the lab itself, against real PostgreSQL.

mod cleanup;
mod cluster;
mod faults;
mod pgbouncer;
mod pgd;
mod programs;
mod relay;
mod support;
mod vendors;
mod wire;
