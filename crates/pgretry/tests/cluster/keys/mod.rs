//! Idempotency keys.

mod any_language;
mod crowd;
pub(crate) mod expiry;
mod faults;
mod lookup;
mod replay;
mod text;
mod ways;
