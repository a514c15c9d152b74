//! The library beside the bare driver.

mod contenders;
pub mod counts;
mod drivers;
pub mod filter;
mod load;
pub mod pruning;
mod stage;
pub mod throughput;
