//! Keeping generated keys across a replay.
//!
//! A replayed INSERT would draw another id than the client was shown, so it is rewritten to supply
//! the first one. Its replies are still compared, so a rewrite that changes them ends in 40001.

pub(crate) mod catalog;
mod constant;
mod generator;
pub(crate) mod plan;
pub(crate) mod refusal;
