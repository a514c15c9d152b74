//! What can go wrong: in one step, and in a whole call.

mod as_error;
mod failure;
mod fault;
mod kind;
mod settlement;

pub use as_error::AsError;
pub(crate) use as_error::View;
pub(crate) use failure::Details;
pub use failure::{Error, Failure};
pub(crate) use fault::{Fault, FaultKind, within};
pub use kind::{ConfigError, FailureKind};
pub use settlement::Settlement;
