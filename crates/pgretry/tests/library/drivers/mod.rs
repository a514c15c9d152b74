//! What differs from one driver to the next, and what pgretry costs beside the bare driver.

mod blocking;
mod closures;
mod never_worse;
mod round_trips;
mod savepoints;
mod stale_statements;
mod unrecovered_connections;
mod unsent_queries;
