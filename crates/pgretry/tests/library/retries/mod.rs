//! Which errors are retried, how often, and for how long.

mod articles;
mod conflicts;
mod crashing_work;
mod timeouts;
mod turns;
