//! Marking a commit, and finding out later what happened to it.

mod attempt;
pub(crate) mod camo;
mod doubt;
mod key;
mod key_record;
mod key_text;
mod later;
pub(crate) mod ledger;
pub(crate) mod xid;

pub(crate) use attempt::{AttemptWitness, Claimed};
pub(crate) use doubt::Doubt;
pub(crate) use key::Claim;
pub use key_record::KeyRecord;
pub(crate) use later::{hand_over, settle_later};
