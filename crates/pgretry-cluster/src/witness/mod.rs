//! Marking a commit, and finding out later what happened to it.

mod attempt;
pub mod camo;
mod doubt;
mod kept;
mod key;
#[warn(missing_docs, missing_debug_implementations)]
mod key_record;
mod key_text;
mod later;
pub mod ledger;
mod marker_sql;
pub mod xid;

pub use attempt::{AttemptWitness, Claimed};
pub use doubt::{Doubt, WitnessReply};
pub use kept::is_kept;
pub use key::Claim;
pub use key_record::{KeyRecord, read_key_record};
pub use later::{hand_over, leave_unknown, settle_later};
pub use marker_sql::MarkerSql;
