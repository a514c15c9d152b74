//! The `pgretry` binary, run as a user runs it.

mod connect;
mod doctor;
mod drill;
mod exec;
mod explain;
mod faults;
mod ledger;
mod relay;
mod rules;
mod support;
mod tls;
mod usage;
