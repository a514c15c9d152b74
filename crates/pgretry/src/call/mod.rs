//! One call: the retry loop, and an attempt of each verb.

mod attempt;
mod autocommit;
mod closure;
mod driver;
mod enclosed;
mod guard;
mod job;
mod keyed;
mod keyed_job;
mod nesting;
mod partial_commit;
mod retry_loop;
mod transaction;
mod upkeep;

use attempt::Progress;
pub(crate) use attempt::{Attempt, Work};
pub(crate) use autocommit::autocommit;
pub use closure::{ConnFn, Tx, TxFn};
pub use driver::Driver;
pub(crate) use driver::{Reach, Sealed};
pub(crate) use job::{ConnJob, Job, Run, TxJob};
pub(crate) use keyed::keyed;
pub use keyed_job::Keyed;
pub(crate) use keyed_job::{KeyedJob, Replay};
pub(crate) use retry_loop::{Ended, refuse, run, settle};
pub(crate) use transaction::{attempt_transaction, transaction};
pub(crate) use upkeep::{install, prune};
#[cfg(any(feature = "diesel-2", feature = "postgres-0_19"))]
pub(crate) use {
    enclosed::{commit_by_text, roll_back_after_error},
    nesting::Nest,
};
