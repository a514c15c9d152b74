//! The library beside the bare driver.

pub mod contenders;
pub mod counts;
mod drivers;
pub mod filter;
pub mod load;
pub mod pruning;
mod stage;
pub mod throughput;
