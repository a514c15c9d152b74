//! What can go wrong: in one step, and in a whole call.

mod details;
mod fault;
mod kind;

pub use details::{Details, Viewed};
pub use fault::{Fault, FaultKind, within};
pub use kind::{ConfigError, FailureKind};
