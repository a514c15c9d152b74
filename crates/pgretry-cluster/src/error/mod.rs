//! What can go wrong: in one step, and in a whole call.

mod details;
mod fault;
#[warn(missing_docs, missing_debug_implementations)]
mod kind;

pub use details::{Details, Viewed};
pub use fault::{Fault, FaultKind, within};
pub use kind::{ConfigError, FailureKind};
