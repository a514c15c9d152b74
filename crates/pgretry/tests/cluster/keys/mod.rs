//! Idempotency keys.

mod crowd;
pub(crate) mod expiry;
mod faults;
mod replay;
mod text;
mod ways;
