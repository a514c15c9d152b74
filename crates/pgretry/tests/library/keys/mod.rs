//! Idempotency keys.

mod any_language;
mod crowd;
pub(crate) mod expiry;
mod faults;
mod lookup;
mod prepared;
mod races;
mod replay;
mod text;
mod ways;
