//! Deciding what an error in one of the client's own requests leads to.

use pgretry_core::AtCommit;

use crate::commit::CommitStage;

#[derive(Clone, Copy, Debug)]
pub(super) struct ErrorFacts {
    /// The policy retries this error.
    pub(super) is_retried: bool,
    /// What it says of a commit that it answers.
    pub(super) at_commit: AtCommit,
    /// It is 25006.
    pub(super) refuses_write: bool,
    pub(super) stage: Option<CommitStage>,
    /// It is inside the proxy's own block, which the client does not know of.
    pub(super) is_wrapped: bool,
    /// Nothing that the transaction has done rules a replay out.
    pub(super) is_replayable: bool,
    /// The client could catch the error and go on.
    pub(super) has_savepoint: bool,
    pub(super) is_comparing: bool,
    pub(super) is_read_in_doubt: bool,
    pub(super) is_declared_read_only: bool,
    pub(super) is_pinned: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ErrorPlan {
    /// The client gets it as it is.
    Pass,
    /// The attempt is over, and the recovery decides what the client gets.
    FailAttempt,
    /// Another node may have taken over.
    CheckNode,
    /// The replay of a read in doubt has shown that the first attempt may have written.
    MayHaveWritten,
}

/// Whether an error leaves a witnessed commit in doubt. A pooler's error can stand in for all of a
/// request's replies, so its place among them proves nothing.
pub(super) fn casts_doubt(stage: Option<CommitStage>, at_commit: AtCommit) -> bool {
    stage == Some(CommitStage::SentWitnessed) && at_commit == AtCommit::InDoubt
}

pub(super) fn plan_error(facts: ErrorFacts) -> ErrorPlan {
    let is_at_commit = facts.stage.is_some_and(CommitStage::is_in_flight);
    let may_have_committed = match facts.stage {
        Some(CommitStage::Done) => true,
        Some(CommitStage::SentUnprotected) => facts.at_commit != AtCommit::RolledBack,
        _ => false,
    };
    let may_replay =
        facts.is_replayable && (is_at_commit || !facts.has_savepoint) && !may_have_committed;
    let is_replayed = facts.is_retried && may_replay;
    // An error that the client has not seen could be due to what the first attempt wrote.
    let is_new = !facts.is_comparing && !is_replayed;
    if facts.is_read_in_doubt && (facts.refuses_write || is_new) {
        ErrorPlan::MayHaveWritten
    } else if facts.refuses_write && may_replay && !facts.is_declared_read_only && !facts.is_pinned
    {
        ErrorPlan::CheckNode
    } else if is_replayed
        || casts_doubt(facts.stage, facts.at_commit)
        || (facts.is_wrapped && (!is_at_commit || facts.at_commit == AtCommit::InDoubt))
    {
        ErrorPlan::FailAttempt
    } else {
        ErrorPlan::Pass
    }
}

#[cfg(test)]
mod tests {
    use super::CommitStage::*;
    use super::ErrorPlan::*;
    use super::*;

    #[test]
    fn plans() {
        let permanent = ErrorFacts {
            is_retried: false,
            at_commit: AtCommit::RolledBack,
            refuses_write: false,
            stage: None,
            is_wrapped: false,
            is_replayable: true,
            has_savepoint: false,
            is_comparing: false,
            is_read_in_doubt: false,
            is_declared_read_only: false,
            is_pinned: false,
        };
        let conflict = ErrorFacts { is_retried: true, ..permanent };
        let ambiguous = ErrorFacts { at_commit: AtCommit::InDoubt, ..conflict };
        let read_only = ErrorFacts { refuses_write: true, ..permanent };
        let at = |stage, facts| ErrorFacts { stage: Some(stage), ..facts };
        for (facts, plan) in [
            (permanent, Pass),
            (conflict, FailAttempt),
            (ErrorFacts { is_replayable: false, ..conflict }, Pass),
            (ErrorFacts { has_savepoint: true, ..conflict }, Pass),
            (at(SentWitnessed, ErrorFacts { has_savepoint: true, ..conflict }), FailAttempt),
            (at(SentUnprotected, conflict), FailAttempt),
            (at(SentUnprotected, ambiguous), Pass),
            (at(SentWitnessed, ErrorFacts { is_replayable: false, ..ambiguous }), FailAttempt),
            (at(Done, conflict), Pass),
            (at(AwaitingBody, ErrorFacts { is_wrapped: true, ..permanent }), FailAttempt),
            (at(SentWitnessed, ErrorFacts { is_wrapped: true, ..permanent }), Pass),
            (read_only, CheckNode),
            (ErrorFacts { is_declared_read_only: true, ..read_only }, Pass),
            (ErrorFacts { is_pinned: true, ..read_only }, Pass),
            (
                ErrorFacts { is_read_in_doubt: true, is_comparing: true, ..read_only },
                MayHaveWritten,
            ),
            (ErrorFacts { is_read_in_doubt: true, ..permanent }, MayHaveWritten),
            (ErrorFacts { is_read_in_doubt: true, is_comparing: true, ..permanent }, Pass),
            (ErrorFacts { is_read_in_doubt: true, ..conflict }, FailAttempt),
        ] {
            assert_eq!(plan_error(facts), plan, "{facts:?}");
        }
    }
}
