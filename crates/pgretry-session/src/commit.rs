//! The request that ends a transaction, and the evidence that would settle it.
//!
//! The evidence comes with the plan and lives in the state. So a commit cannot be sent with one token
//! and settled by another.

use pgretry_sql::Control;
use tracing::trace;

use crate::action::{ActionId, CommitEvidence, WitnessSql};
use crate::backend::{Backend, Owner};
use crate::protocol::frame::{Frame, Piece};
use crate::protocol::reply::{self, TxStatus};
use crate::protocol::request;
use crate::replay::RequestLog;

const SAVEPOINT: &str = "SAVEPOINT pgretry_witness";
const RELEASE: &str = "RELEASE pgretry_witness";
const UNDO: &[u8] = b"ROLLBACK TO pgretry_witness";

/// A COMMIT or ROLLBACK, or the end of a transaction that has no block.
pub(crate) struct PendingCommit {
    form: CommitForm,
    state: CommitState,
    /// It is no rollback, as far as is known.
    commits: bool,
    chain: bool,
    /// A wrapped query's last CommandComplete, which the server would send only after the commit.
    withheld: Option<Frame>,
    /// The server has made the witness's savepoint, and has not released it.
    is_in_savepoint: bool,
    /// The server has counted a row for the marker, or has answered the probe.
    is_marked: bool,
}

pub(crate) enum CommitForm {
    /// COMMIT or ROLLBACK as a simple query, or as the last statement of one.
    Query(Vec<u8>),
    /// The same as an Execute. The client's Sync travels with it if that has arrived.
    Execute { frame: Frame, has_sync: bool },
    /// The proxy's own COMMIT, of a block that it has put around autocommit work.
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
    /// The witness was refused, and its savepoint is being rolled back. Only that proves that the
    /// commit behind it, if any, was not run.
    Undoing(Option<CommitEvidence>),
    /// The server has said that it is done.
    Done(Option<CommitEvidence>),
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
        Self {
            form,
            state: CommitState::AwaitingBody,
            commits,
            chain,
            withheld: None,
            is_in_savepoint: false,
            is_marked: false,
        }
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
            CommitState::Due
            | CommitState::AwaitingPlan(_)
            | CommitState::Probing(_)
            | CommitState::Undoing(None) => CommitStage::Unsent,
            CommitState::Sent(Protection::Witnessed(_)) | CommitState::Undoing(Some(_)) => {
                CommitStage::SentWitnessed
            }
            CommitState::Sent(Protection::ReadOnly) => CommitStage::SentReadOnly,
            CommitState::Sent(Protection::None) => CommitStage::SentUnprotected,
            CommitState::Done(_) => CommitStage::Done,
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
            CommitState::Sent(Protection::Witnessed(evidence))
            | CommitState::Undoing(Some(evidence)) => Some(evidence),
            _ => None,
        }
    }

    /// What the server keeps of a commit that has succeeded. `was_settled` if its witness said so.
    pub(crate) fn into_proof(self, was_settled: bool) -> Option<CommitEvidence> {
        match self.state {
            CommitState::Sent(Protection::Witnessed(evidence)) => {
                Some(evidence).filter(|_| self.is_marked || was_settled)
            }
            CommitState::Done(evidence) => evidence.filter(|_| self.is_marked),
            _ => None,
        }
    }

    /// The reply that the client lacks if it has succeeded, before any ReadyForQuery.
    pub(crate) fn success_reply(&self) -> Option<Frame> {
        match (&self.state, &self.form) {
            (CommitState::Done(_), _) => None,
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
        debug_assert!(matches!(self.state, CommitState::Due | CommitState::Undoing(_)));
        self.enter(CommitState::AwaitingPlan(id));
    }

    pub(crate) fn send_probe(
        &mut self,
        probe: &WitnessSql,
        evidence: CommitEvidence,
        backend: &mut Backend,
    ) {
        debug_assert!(matches!(self.state, CommitState::AwaitingPlan(_)));
        self.enter(CommitState::Probing(evidence));
        self.send_witness(&Owner::Probe, probe, backend);
        backend.flush();
    }

    /// Sends it ahead of the commit. If it fails, the server skips all up to the next Sync.
    pub(crate) fn send_witness(&mut self, owner: &Owner, sql: &WitnessSql, backend: &mut Backend) {
        let mut run =
            |text: &str, values: &[String]| backend.run_prepared([owner; 2], text, values);
        if sql.in_savepoint > 0 {
            if self.is_implicit() {
                // The block takes in what the client has done so far.
                run("BEGIN", &[]);
                self.form = CommitForm::Wrapped;
            }
            run(SAVEPOINT, &[]);
        }
        for (index, (text, parameters)) in sql.statements.iter().enumerate() {
            run(text, sql.values.get(..*parameters).unwrap_or_default());
            if index + 1 == sql.in_savepoint {
                run(RELEASE, &[]);
            }
        }
    }

    /// Takes a CommandComplete of the marker or probe.
    pub(crate) fn on_witness_complete(&mut self, complete: &Frame) {
        match reply::command_tag(complete) {
            b"SAVEPOINT" => self.is_in_savepoint = true,
            b"RELEASE" => self.is_in_savepoint = false,
            b"INSERT 0 1" => self.is_marked = true,
            _ => {}
        }
    }

    /// Whether the transaction can outlive an error of its witness.
    pub(crate) fn is_in_savepoint(&self) -> bool {
        self.is_in_savepoint
    }

    /// Takes the transaction back to where it was before its witness was refused.
    pub(crate) fn undo_witness(&mut self, backend: &mut Backend) {
        self.enter(CommitState::Undoing(self.evidence().cloned()));
        self.is_in_savepoint = false;
        self.is_marked = false;
        backend.recover_from_error();
        backend.run_own(&Owner::Undo, UNDO);
        backend.run_own(&Owner::Undo, RELEASE.as_bytes());
        backend.send_for(Owner::Undo, &request::sync());
    }

    pub(crate) fn on_probe_row(&mut self, row: &Frame) {
        if let CommitState::Probing(evidence) = &mut self.state {
            evidence.set_probed(reply::first_column(row));
            self.is_marked = true;
        }
    }

    /// The evidence with the probe's value, for [`send`](Self::send).
    pub(crate) fn probed_evidence(&self) -> Option<CommitEvidence> {
        match &self.state {
            CommitState::Probing(evidence) => Some(evidence.clone()),
            _ => None,
        }
    }

    pub(crate) fn send(
        &mut self,
        protection: Protection,
        backend: &mut Backend,
        requests: &mut RequestLog<'_>,
    ) {
        debug_assert_eq!(self.stage(), CommitStage::Unsent);
        let follows_witness = matches!(protection, Protection::Witnessed(_));
        self.enter(CommitState::Sent(protection));
        let owners = [&Owner::Marker, &Owner::Client];
        match &mut self.form {
            // A server that skips a Query after an error would leave a pooler waiting for its reply.
            CommitForm::Query(sql) if follows_witness && !is_plain_commit(sql) => {
                backend.run_unnamed(owners, sql, &[]);
            }
            CommitForm::Query(_) | CommitForm::Wrapped if follows_witness => {
                backend.run_prepared(owners, "COMMIT", &[]);
                if !self.is_wrapped() {
                    backend.note_unnamed_lost();
                }
            }
            CommitForm::Query(sql) => return backend.send_for(Owner::Client, &request::query(sql)),
            CommitForm::Wrapped => {
                backend.note_unnamed_lost();
                return backend.send_for(Owner::Client, &request::query(b"COMMIT"));
            }
            CommitForm::Implicit => {}
            CommitForm::Execute { frame, has_sync } => {
                backend.send_for(Owner::Client, frame);
                if !*has_sync && requests.peek() == Ok(Some(Piece::Start(request::sync()))) {
                    requests.take();
                    *has_sync = true;
                }
                if !*has_sync {
                    return backend.flush();
                }
            }
        }
        backend.send_for(Owner::Client, &request::sync());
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
        self.enter(CommitState::Done(self.evidence().cloned()));
        if self.is_wrapped() { self.withheld.take() } else { Some(complete.clone()) }
    }
}

/// Any other form has a comment or a clause, which the server should get.
fn is_plain_commit(sql: &[u8]) -> bool {
    let sql = sql.trim_ascii();
    let word = sql.strip_suffix(b";").unwrap_or(sql);
    word.eq_ignore_ascii_case(b"COMMIT") || word.eq_ignore_ascii_case(b"END")
}
