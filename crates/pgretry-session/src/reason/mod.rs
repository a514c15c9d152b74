//! The reason codes that logs, metrics and errors give, each with its cause and remedy.

mod key_refusal;
mod unprotected;

pub use key_refusal::KeyRefusal;
pub use unprotected::Reason;
