//! The library's promise, tested on real PostgreSQL with each driver. Each folder is one subject.

mod calls;
mod drivers;
mod engines;
mod keys;
mod ledger;
mod outages;
mod poolers;
mod retries;
mod roles;
mod witnesses;
