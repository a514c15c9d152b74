//! The errors that the application sees.

mod as_error;
mod failure;
mod settlement;

pub use as_error::AsError;
pub(crate) use as_error::View;
pub(crate) use failure::ViewedError;
pub use failure::{Error, Failure};
pub use settlement::Settlement;
