//! PgBouncer and other gateways.

mod console;
mod gateways;
mod pgbouncer;
