//! Taking a commit from due to sent.

use pgretry_core::ServerError;
use pgretry_core::sqlstate::{OBJECT_NOT_IN_PREREQUISITE_STATE, READ_ONLY_SQL_TRANSACTION};
use pgretry_core::witness::{MARKER_READ_ONLY, PARTNER_NOT_READY, WITHOUT_PARTNER};
use pgretry_sql::Effects;

use super::{Abort, Forwarder};
use crate::action::{Action, Actions, CommitConstraints, WitnessPlan};
use crate::backend::Owner;
use crate::cause::FailureCause;
use crate::commit::{PendingCommit, Protection};
use crate::env::{Feedback, SessionEvent};
use crate::protocol::reply::{self, Severity, TxStatus};
use crate::reason::Reason;

impl Forwarder<'_> {
    /// Every earlier reply is in hand or known, so the proxy could answer in the server's place.
    pub(super) fn start_commit(
        &mut self,
        mut commit: PendingCommit,
        actions: &mut Actions,
    ) -> Result<(), Abort> {
        // Nothing commits until a replay has repeated all that the client has seen.
        if self.replies.is_comparing() {
            return Err(Abort::Differs);
        }
        self.execution.on_last_request(self.replies.given_length());
        let status = self.execution.status();
        let own_error =
            self.txn.own_error().filter(|_| commit.commits() && status == TxStatus::Failed);
        commit.make_due(status);
        let commit = self.commit.insert(commit);
        if let Some(error) = own_error {
            let cause = FailureCause::server(reply::read_error(error), error);
            return Err(Abort::CommitOfFailedBlock(cause));
        }
        if self.backend.is_absent() {
            return Err(Abort::NeedsBackend(None));
        }
        let protection = if !commit.commits() || self.execution.is_unprotected() {
            Protection::None
        } else if !self.execution.effects().wrote() {
            Protection::ReadOnly
        } else if commit.is_implicit()
            && let Some(reason) = self.why_unmarked(self.execution.effects())
        {
            self.unprotected(reason)
        } else {
            self.plan_commit(actions);
            return Ok(());
        };
        self.send_commit(protection);
        Ok(())
    }

    pub(super) fn plan_commit(&mut self, actions: &mut Actions) {
        let settings = self.parse_settings();
        let Some(commit) = &mut self.commit else { return };
        commit.await_plan(actions.start(Action::PlanCommit(CommitConstraints {
            read_only: self.txn.is_read_only()
                || self.execution.effects().is_read_only(settings.reads_by_default),
            is_another_user: settings.is_another_user,
            may_be_in_role: self.may_be_in_role,
            in_block: self.execution.status() != TxStatus::Idle,
            // Without its requests, what an unmarked transaction has reached could not be told.
            may_be_empty: !self.execution.surely_writes() && self.requests.is_complete(),
            has_ddl: self.execution.effects().all().has_ddl(),
            calls_unknown: self.execution.effects().has_any(Effects::CALLS_UNKNOWN),
            camo_ids: self.replies.parameters().camo_ids(),
            refusals: self.txn.witness_refusals(),
        })));
    }

    /// Takes the plan that the commit waits for.
    pub(crate) fn on_commit_planned(&mut self, plan: WitnessPlan) {
        self.doubt_own_statements();
        let Some(commit) = &mut self.commit else { return };
        match plan {
            WitnessPlan::None => self.send_commit(self.unprotected(Reason::NoWitness)),
            WitnessPlan::Marker(marker, evidence) => {
                commit.send_witness(&Owner::Marker, &marker, &mut self.backend);
                self.send_commit(Protection::Witnessed(evidence));
            }
            WitnessPlan::Probe(probe, evidence) => {
                commit.send_probe(&probe, evidence, &mut self.backend);
                self.limit_commit();
            }
        }
    }

    /// A routine may have run DEALLOCATE ALL.
    pub(super) fn doubt_own_statements(&mut self) {
        if self.execution.effects().has_any(Effects::PINS_AT_ONCE | Effects::CALLS_UNKNOWN) {
            self.backend.doubt_own_statements();
        }
    }

    /// The probe's value is in hand, so the commit can follow.
    pub(super) fn on_probe_answered(&mut self) {
        if let Some(evidence) = self.commit.as_ref().and_then(PendingCommit::probed_evidence) {
            self.send_commit(Protection::Witnessed(evidence));
        }
    }

    /// The server has refused the marker or probe. The commit gets another plan, and the transaction
    /// is replayed for that only if no savepoint has saved it.
    pub(super) fn on_witness_refused(&mut self, error: &ServerError) -> Result<(), Abort> {
        if error.message().contains(PARTNER_NOT_READY) {
            let message = format!("{WITHOUT_PARTNER}; the transaction did not commit");
            let code = OBJECT_NOT_IN_PREREQUISITE_STATE;
            let refusal = reply::own_error(Severity::Error, code, &message, None);
            return Err(Abort::Failed(FailureCause::server(reply::read_error(&refusal), &refusal)));
        }
        let is_read_only = error.sqlstate() == READ_ONLY_SQL_TRANSACTION
            || error.message().contains(MARKER_READ_ONLY);
        self.txn.on_witness_refused(is_read_only);
        self.env.learn(Feedback::WitnessRefused(error));
        let commit = self.commit.as_mut().filter(|commit| commit.is_in_savepoint());
        commit.ok_or(Abort::Failed(FailureCause::WitnessRefused))?.undo_witness(&mut self.backend);
        Ok(())
    }

    fn send_commit(&mut self, protection: Protection) {
        match protection {
            Protection::Witnessed(_) => self.limit_commit(),
            _ => self.backend.set_deadline(None),
        }
        if let Some(commit) = &mut self.commit {
            commit.send(protection, &mut self.backend, &mut self.requests);
        }
    }

    /// Slow is not dead, so there is no limit unless the user has set one.
    fn limit_commit(&mut self) {
        let limit = self.policy.limits().work_commit_timeout;
        self.backend.set_deadline(limit.map(|limit| self.after(limit)));
    }

    pub(super) fn unprotected(&self, reason: Reason) -> Protection {
        self.env.observe(SessionEvent::Unprotected(reason));
        Protection::None
    }
}
