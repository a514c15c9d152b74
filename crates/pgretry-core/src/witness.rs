//! What a server's words about a commit in doubt prove.
//!
//! Trust a reading only after the transaction that took it has committed cleanly: that is what
//! makes a fence hold, and what waits for a synchronous standby.

use std::time::Duration;

use crate::engine::Engine;
use crate::finding::{Finding, WhyUnknown};
use crate::outcome::{Answer, Outcome};

const COMMITTED: Answer = Answer::Final(Outcome::Committed);
const NOT_COMMITTED: Answer = Answer::Final(Outcome::NotCommitted);
const UNKNOWN: Answer = Answer::Final(Outcome::Unknown);

/// What the error of a marker says in a transaction that cannot write.
pub const MARKER_READ_ONLY: &str = "pgretry_read_only";

/// What the error of the proxy's CAMO probe says if the partner is not ready.
pub const PARTNER_NOT_READY: &str = "pgretry_partner_not_ready";

/// Why work under CAMO is refused by default.
pub const WITHOUT_PARTNER: &str =
    "the CAMO partner is not connected or not ready, so a commit in doubt could not be settled";

/// PGD purges a decision after 15 minutes; one minute is left for clocks that disagree.
pub const CAMO_MEMORY: Duration = Duration::from_secs(14 * 60);

/// PGD says `unknown` also of a transaction that has not reached the node yet.
const CAMO_LAG: Duration = Duration::from_secs(30);

/// Judges the ledger row that the resolver's upsert returned.
///
/// `fresh` says that the token had not expired by then. After that, the attempt's own row may have
/// been pruned, so a fence in its place proves nothing.
///
/// ```
/// use pgretry_core::{Finding, WhyUnknown, witness};
///
/// assert_eq!(witness::ledger(false, true), Finding::NotCommitted);
/// assert_eq!(witness::ledger(false, false), Finding::Unknown(WhyUnknown::Expired));
/// ```
pub fn ledger(committed: bool, fresh: bool) -> Finding {
    match (committed, fresh) {
        (true, _) => Finding::Committed,
        (false, true) => Finding::NotCommitted,
        (false, false) => Finding::Unknown(WhyUnknown::Expired),
    }
}

/// How the server that answers relates to the one that gave out a transaction id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lineage {
    /// The same cluster, running without a break.
    Unbroken,
    /// The same cluster after a restart, crash recovery or promotion: the id may have been reused.
    Interrupted,
    /// Another system identifier: the id means nothing here.
    Foreign,
}

/// Judges the result of `pg_xact_status`. An id that lies in the future counts as `aborted`.
///
/// ```
/// use pgretry_core::witness::{self, Lineage};
/// use pgretry_core::{Finding, WhyUnknown};
///
/// let after_a_crash = witness::xid(Some("committed"), Lineage::Interrupted);
/// assert_eq!(after_a_crash, Finding::Unknown(WhyUnknown::ServerChanged));
/// ```
pub fn xid(status: Option<&str>, lineage: Lineage) -> Finding {
    match (lineage, status) {
        (Lineage::Foreign, _) => Finding::Unknown(WhyUnknown::OtherDatabase),
        (Lineage::Unbroken, Some("committed")) => Finding::Committed,
        (Lineage::Unbroken, Some("in progress")) => Finding::Unknown(WhyUnknown::StillRunning),
        (Lineage::Unbroken, Some("aborted")) => Finding::NotCommitted,
        // No transaction outlives a crash, so one in progress is another with the same id.
        (Lineage::Interrupted, Some("aborted" | "in progress")) => Finding::NotCommitted,
        (Lineage::Interrupted, Some(_)) => Finding::Unknown(WhyUnknown::ServerChanged),
        // Vacuum has left the id behind.
        (_, None) => Finding::Unknown(WhyUnknown::Expired),
        (Lineage::Unbroken, Some(_)) => Finding::Unknown(WhyUnknown::Unproven),
    }
}

/// Judges a node's result of `bdr.logical_transaction_status`, `age` after COMMIT was sent.
///
/// `may_degrade` says that the origin could have committed without its partner.
///
/// ```
/// use std::time::Duration;
/// use pgretry_core::{Answer, witness};
///
/// let finding = witness::camo("in progress", false, Duration::from_secs(1));
/// assert_eq!(finding.answer(), Answer::Pending);
/// ```
pub fn camo(status: &str, may_degrade: bool, age: Duration) -> Finding {
    match status {
        _ if age >= CAMO_MEMORY => Finding::Unknown(WhyUnknown::Expired),
        "committed" => Finding::Committed,
        "aborted" if !may_degrade => Finding::NotCommitted,
        "in progress" => Finding::Unknown(WhyUnknown::StillRunning),
        "unknown" if age < CAMO_LAG => Finding::Unknown(WhyUnknown::StillRunning),
        _ => Finding::Unknown(WhyUnknown::Unproven),
    }
}

/// An idempotency key's row, as found by a reader that waited for its lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyRow {
    /// The call in doubt wrote it.
    Ours,
    /// Another call wrote it.
    Anothers {
        /// Both calls gave a fingerprint, and the two differ.
        mismatch: bool,
        /// It lacks one if that call's closure committed the claim by itself.
        has_result: bool,
    },
    /// Nobody has committed the key, or it has been pruned.
    Absent,
}

/// The circumstances in which a key's row was read.
#[derive(Clone, Copy, Debug)]
pub struct KeyReading {
    /// The engine that the attempt ran on.
    pub engine: Engine,
    /// Whether the row was read on the node that ran the attempt.
    pub same_node: bool,
    /// From before the attempt stored its result until after the row was read.
    pub age: Duration,
    /// The least time for which the attempt's row is kept.
    pub retention: Duration,
}

/// Judges the row of a key whose commit is in doubt. The answer speaks of the key: if another call
/// has committed the same request, it is "committed", and the caller replays that call's result.
///
/// The attempt holds the row's lock until it ends, so getting the lock proves that it has ended.
/// See [`key_may_miss`] for the exception.
pub fn key(row: KeyRow, reading: KeyReading) -> Answer {
    // On PGD a lock holds on one node only.
    let attempt_has_ended = !reading.engine.capabilities().has_commit_scopes || reading.same_node;
    let could_be_pruned = reading.age >= reading.retention;
    match row {
        KeyRow::Ours | KeyRow::Anothers { mismatch: false, has_result: true } => COMMITTED,
        KeyRow::Anothers { mismatch: false, has_result: false } => UNKNOWN,
        _ if attempt_has_ended && !could_be_pruned => NOT_COMMITTED,
        _ => UNKNOWN,
    }
}

/// Whether a key's row can be absent although the attempt is still to commit, for
/// [`crate::AttemptFailure::witness_may_miss`]. CockroachDB may keep the row's lock only in memory,
/// and lose it. Another attempt is safe all the same, since the key is unique.
pub fn key_may_miss(engine: Engine) -> bool {
    engine.capabilities().may_lose_row_locks
}
