//! Runs the examples' real programs against PostgreSQL, behind the fault relay.

mod database;
mod faults;
mod http;
mod payments;
mod recipes;
mod service;
mod usage;
