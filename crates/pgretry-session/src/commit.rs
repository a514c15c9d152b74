//! The request that ends a transaction, and the evidence that would settle it.
//!
//! The evidence comes with the plan and lives in the state. So a commit cannot be sent with one token
//! and settled by another.

use pgretry_sql::Control;
use tracing::trace;

use crate::action::{ActionId, CommitEvidence};
use crate::backend::{Backend, Expected, Owner};
use crate::protocol::frame::{Frame, Piece};
use crate::protocol::reply::{self, TxStatus};
use crate::protocol::request;
use crate::protocol::tag::RequestTag;
use crate::replay::RequestLog;

/// A COMMIT or ROLLBACK, or the end of a transaction that has no block.
pub(crate) struct PendingCommit {
    form: CommitForm,
    state: CommitState,
    /// It is no rollback, as far as is known.
    commits: bool,
    chain: bool,
    /// A wrapped query's last CommandComplete, which the server would send only after the commit.
    withheld: Option<Frame>,
}

pub(crate) enum CommitForm {
    /// COMMIT or ROLLBACK as a simple query, or as the last statement of one.
    Query(Vec<u8>),
    /// The same as an Execute. The client's Sync travels with it if that has arrived.
    Execute { frame: Frame, has_sync: bool },
    /// The proxy's own COMMIT, after an autocommit query.
    Wrapped,
    /// The Sync of a transaction without a block, or an autocommit query that is not wrapped.
    Implicit,
}

#[derive(Debug)]
enum CommitState {
    /// The statements before it in the same query are running.
    AwaitingBody,
    Due,
    AwaitingPlan(ActionId),
    Probing(CommitEvidence),
    Sent(Protection),
    /// The server has said that it is done.
    Done,
}

/// What would tell whether a commit that was sent has happened.
#[derive(Debug)]
pub(crate) enum Protection {
    Witnessed(CommitEvidence),
    /// It seems to have written nothing, which a read-only replay can confirm.
    ReadOnly,
    None,
}

/// A [`CommitState`] without its data, for the functions that decide.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CommitStage {
    AwaitingBody,
    /// It is due, or waits for its plan or its probe.
    Unsent,
    SentWitnessed,
    SentReadOnly,
    SentUnprotected,
    Done,
}

impl CommitStage {
    pub(crate) fn is_in_flight(self) -> bool {
        matches!(self, Self::SentWitnessed | Self::SentReadOnly | Self::SentUnprotected)
    }
}

impl PendingCommit {
    /// The client's own COMMIT or ROLLBACK.
    pub(crate) fn explicit(control: Control, form: CommitForm) -> Self {
        let commits = matches!(control, Control::Commit { .. });
        let chain =
            matches!(control, Control::Commit { chain: true } | Control::Rollback { chain: true });
        Self { form, state: CommitState::AwaitingBody, commits, chain, withheld: None }
    }

    /// The end of a transaction without a block.
    pub(crate) fn autocommit(form: CommitForm) -> Self {
        Self::explicit(Control::Commit { chain: false }, form)
    }

    /// An autocommit query that is sent as it is, and so commits with no further request.
    pub(crate) fn in_query(protection: Protection) -> Self {
        let mut commit = Self::autocommit(CommitForm::Implicit);
        commit.enter(CommitState::Sent(protection));
        commit
    }

    fn enter(&mut self, state: CommitState) {
        trace!(?state, commits = self.commits, "commit");
        self.state = state;
    }

    pub(crate) fn stage(&self) -> CommitStage {
        match self.state {
            CommitState::AwaitingBody => CommitStage::AwaitingBody,
            CommitState::Due | CommitState::AwaitingPlan(_) | CommitState::Probing(_) => {
                CommitStage::Unsent
            }
            CommitState::Sent(Protection::Witnessed(_)) => CommitStage::SentWitnessed,
            CommitState::Sent(Protection::ReadOnly) => CommitStage::SentReadOnly,
            CommitState::Sent(Protection::None) => CommitStage::SentUnprotected,
            CommitState::Done => CommitStage::Done,
        }
    }

    pub(crate) fn commits(&self) -> bool {
        self.commits
    }

    pub(crate) fn is_wrapped(&self) -> bool {
        matches!(self.form, CommitForm::Wrapped)
    }

    pub(crate) fn is_implicit(&self) -> bool {
        matches!(self.form, CommitForm::Implicit)
    }

    /// Whether its answer ends with ReadyForQuery. If not, the client's Sync is still to come.
    pub(crate) fn gets_ready(&self) -> bool {
        !matches!(self.form, CommitForm::Execute { has_sync: false, .. })
    }

    /// The status once it has succeeded.
    pub(crate) fn status_after(&self) -> TxStatus {
        if self.chain { TxStatus::Open } else { TxStatus::Idle }
    }

    pub(crate) fn awaited_plan(&self) -> Option<ActionId> {
        match self.state {
            CommitState::AwaitingPlan(id) => Some(id),
            _ => None,
        }
    }

    /// Of a commit that is in flight.
    pub(crate) fn evidence(&self) -> Option<&CommitEvidence> {
        match &self.state {
            CommitState::Sent(Protection::Witnessed(evidence)) => Some(evidence),
            _ => None,
        }
    }

    /// The reply that the client lacks if it has succeeded, before any ReadyForQuery.
    pub(crate) fn success_reply(&self) -> Option<Frame> {
        match (&self.state, &self.form) {
            (CommitState::Done, _) => None,
            (_, CommitForm::Query(_) | CommitForm::Execute { .. }) => {
                Some(reply::command_complete(if self.commits { "COMMIT" } else { "ROLLBACK" }))
            }
            (_, CommitForm::Wrapped | CommitForm::Implicit) => self.withheld.clone(),
        }
    }

    /// Holds back a wrapped query's CommandComplete, in case it is the last.
    pub(crate) fn withhold(&mut self, complete: Frame) {
        self.withheld = Some(complete);
    }

    /// More has come from a wrapped query, so the withheld CommandComplete was not its last.
    pub(crate) fn release_withheld(&mut self) -> Option<Frame> {
        self.withheld.take_if(|_| matches!(self.state, CommitState::AwaitingBody))
    }

    /// Nothing stands before it any more. In a failed block, even COMMIT rolls back.
    pub(crate) fn make_due(&mut self, status: TxStatus) {
        self.commits &= status != TxStatus::Failed;
        self.enter(CommitState::Due);
    }

    pub(crate) fn await_plan(&mut self, id: ActionId) {
        debug_assert!(matches!(self.state, CommitState::Due));
        self.enter(CommitState::AwaitingPlan(id));
    }

    pub(crate) fn send_probe(
        &mut self,
        sql: &str,
        evidence: CommitEvidence,
        backend: &mut Backend,
    ) {
        debug_assert!(matches!(self.state, CommitState::AwaitingPlan(_)));
        self.enter(CommitState::Probing(evidence));
        match self.form {
            CommitForm::Query(_) | CommitForm::Wrapped => {
                backend.send_for(Owner::Probe, &request::query(sql.as_bytes()));
            }
            CommitForm::Execute { .. } | CommitForm::Implicit => {
                backend.run_own(&Owner::Probe, sql.as_bytes());
                backend.flush();
            }
        }
    }

    pub(crate) fn on_probe_row(&mut self, row: &Frame) {
        if let CommitState::Probing(evidence) = &mut self.state {
            evidence.set_probed(reply::first_column(row));
        }
    }

    /// The evidence with the probe's value, for [`send`](Self::send).
    pub(crate) fn probed_evidence(&self) -> Option<CommitEvidence> {
        match &self.state {
            CommitState::Probing(evidence) => Some(evidence.clone()),
            _ => None,
        }
    }

    /// Sends it behind its marker. A marker that fails keeps the server from running it.
    pub(crate) fn send(
        &mut self,
        marker: &[String],
        protection: Protection,
        backend: &mut Backend,
        requests: &mut RequestLog<'_>,
    ) {
        debug_assert_eq!(self.stage(), CommitStage::Unsent);
        self.enter(CommitState::Sent(protection));
        let run_marker = |backend: &mut Backend| {
            for sql in marker {
                backend.run_own(&Owner::Marker, sql.as_bytes());
            }
        };
        match &mut self.form {
            CommitForm::Query(sql) => send_query(marker, sql, backend),
            CommitForm::Wrapped => send_query(marker, b"COMMIT", backend),
            CommitForm::Implicit => {
                run_marker(backend);
                backend.send_for(Owner::Client, &request::sync());
            }
            CommitForm::Execute { frame, has_sync } => {
                run_marker(backend);
                backend.send_for(Owner::Client, frame);
                *has_sync = requests.peek() == Ok(Some(Piece::Start(request::sync())));
                if *has_sync {
                    requests.take();
                    backend.send_for(Owner::Client, &request::sync());
                } else {
                    backend.flush();
                }
            }
        }
    }

    /// Whether it is in flight, and all replies to the statements before it have come.
    pub(crate) fn is_own_request_in_flight(&self) -> bool {
        self.awaits_complete() || self.stage() == CommitStage::SentWitnessed
    }

    /// Whether the next CommandComplete is its own.
    pub(crate) fn awaits_complete(&self) -> bool {
        self.stage().is_in_flight() && !self.is_implicit()
    }

    /// Takes its CommandComplete, and gives what the client gets for it.
    pub(crate) fn on_complete(&mut self, complete: &Frame) -> Option<Frame> {
        self.commits &= reply::command_tag(complete) == b"COMMIT";
        self.enter(CommitState::Done);
        if self.is_wrapped() { self.withheld.take() } else { Some(complete.clone()) }
    }
}

fn send_query(marker: &[String], last: &[u8], backend: &mut Backend) {
    let mut parts: Vec<&[u8]> = Vec::with_capacity(2 * marker.len() + 2);
    for sql in marker {
        parts.extend([sql.as_bytes(), b"; "]);
    }
    parts.extend([last, b"\0"]);
    let query = Frame::new(RequestTag::Query, &parts);
    backend.send(&query, Expected::behind_marker(marker.len()));
}
