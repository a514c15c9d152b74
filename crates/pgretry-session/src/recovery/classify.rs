//! Deciding what a failure means for the transaction that it has met.

use pgretry_core::{AtCommit, Phase};

use crate::commit::CommitStage;

#[derive(Clone, Copy, Debug)]
pub(crate) struct FailureFacts {
    /// What the failure says of a commit that it answers.
    pub(crate) at_commit: AtCommit,
    pub(crate) stage: Option<CommitStage>,
    /// The transaction's end is no rollback.
    pub(crate) commits: bool,
    pub(crate) is_unprotected: bool,
    pub(crate) may_write: bool,
    /// The client has been given an error that no savepoint can undo.
    pub(crate) is_doomed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FailurePoint {
    /// The transaction has ended as the client asked.
    Harmless,
    /// It had failed anyway, so no replay could help.
    Doomed,
    /// It did not commit.
    InWork,
    /// It seemed only to read. Whether it wrote and committed shows in a read-only replay.
    ReadInDoubt,
    /// Its commit failed.
    AtCommit,
    /// It may have committed.
    CommitInDoubt { is_witnessed: bool },
}

impl FailurePoint {
    pub(crate) fn phase(self) -> Phase {
        match self {
            Self::AtCommit | Self::CommitInDoubt { .. } => Phase::Commit,
            _ => Phase::Work,
        }
    }
}

pub(crate) fn classify_failure(facts: FailureFacts) -> FailurePoint {
    use CommitStage::{AwaitingBody, Done, SentReadOnly, SentUnprotected, SentWitnessed};
    let is_in_doubt = facts.at_commit == AtCommit::InDoubt;
    let at_commit = |is_witnessed| {
        if is_in_doubt {
            FailurePoint::CommitInDoubt { is_witnessed }
        } else {
            FailurePoint::AtCommit
        }
    };
    match facts.stage {
        Some(Done) => FailurePoint::Harmless,
        Some(stage) if stage != AwaitingBody && !facts.commits && !facts.is_unprotected => {
            FailurePoint::Harmless
        }
        _ if facts.is_doomed => FailurePoint::Doomed,
        // A witness would speak only of the last commit.
        _ if facts.is_unprotected => at_commit(false),
        Some(SentWitnessed) => at_commit(true),
        Some(SentUnprotected) => at_commit(false),
        Some(SentReadOnly) if is_in_doubt && facts.may_write => FailurePoint::ReadInDoubt,
        _ => FailurePoint::InWork,
    }
}

#[cfg(test)]
mod tests {
    use super::CommitStage::*;
    use super::*;

    #[test]
    fn points() {
        let lost = FailureFacts {
            at_commit: AtCommit::InDoubt,
            stage: None,
            commits: true,
            is_unprotected: false,
            may_write: true,
            is_doomed: false,
        };
        let conflict = FailureFacts { at_commit: AtCommit::RolledBack, ..lost };
        let rollback = FailureFacts { commits: false, ..lost };
        let unprotected = FailureFacts { is_unprotected: true, ..lost };
        let at = |stage, facts| FailureFacts { stage: Some(stage), ..facts };
        let in_doubt = |is_witnessed| FailurePoint::CommitInDoubt { is_witnessed };
        for (facts, point) in [
            (lost, FailurePoint::InWork),
            (FailureFacts { is_doomed: true, ..lost }, FailurePoint::Doomed),
            (at(Unsent, lost), FailurePoint::InWork),
            (at(SentWitnessed, lost), in_doubt(true)),
            (at(SentWitnessed, conflict), FailurePoint::AtCommit),
            (at(SentWitnessed, unprotected), in_doubt(false)),
            (at(SentUnprotected, lost), in_doubt(false)),
            (unprotected, in_doubt(false)),
            (at(SentReadOnly, lost), FailurePoint::ReadInDoubt),
            (at(SentReadOnly, conflict), FailurePoint::InWork),
            (at(SentReadOnly, FailureFacts { may_write: false, ..lost }), FailurePoint::InWork),
            (at(Done, lost), FailurePoint::Harmless),
            (at(Unsent, rollback), FailurePoint::Harmless),
            (at(AwaitingBody, rollback), FailurePoint::InWork),
            (at(SentUnprotected, FailureFacts { commits: false, ..unprotected }), in_doubt(false)),
        ] {
            assert_eq!(classify_failure(facts), point, "{facts:?}");
        }
    }
}
