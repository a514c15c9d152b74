//! Taking a commit from due to sent.

use super::{Abort, Forwarder};
use crate::action::{Action, Actions, CommitConstraints, WitnessPlan};
use crate::cause::FailureCause;
use crate::commit::{PendingCommit, Protection};
use crate::env::SessionEvent;
use crate::protocol::reply::{self, TxStatus};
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
        let effects = self.execution.effects();
        let protection = if !commit.commits() || self.execution.is_unprotected() {
            Protection::None
        } else if !effects.wrote() {
            Protection::ReadOnly
        } else if commit.is_implicit() && !self.options.protect_autocommit {
            self.unprotected(Reason::Autocommit)
        } else {
            let settings = self.replies.parameters().parse_settings();
            commit.await_plan(actions.start(Action::PlanCommit(CommitConstraints {
                read_only: self.txn.is_read_only()
                    || effects.is_read_only(settings.reads_by_default),
                is_another_user: settings.is_another_user,
                may_be_in_role: self.may_be_in_role,
                in_block: status != TxStatus::Idle,
                refusals: self.txn.witness_refusals(),
            })));
            return Ok(());
        };
        self.send_commit(&[], protection);
        Ok(())
    }

    /// Takes the plan that the commit waits for.
    pub(crate) fn on_commit_planned(&mut self, plan: WitnessPlan) {
        match plan {
            WitnessPlan::None => self.send_commit(&[], self.unprotected(Reason::NoWitness)),
            WitnessPlan::Marker(marker, evidence) => {
                self.send_commit(&marker, Protection::Witnessed(evidence));
            }
            WitnessPlan::Probe(sql, evidence) => {
                let Some(commit) = &mut self.commit else { return };
                commit.send_probe(&sql, evidence, &mut self.backend);
                self.limit_commit();
            }
        }
    }

    /// The probe's value is in hand, so the commit can follow.
    pub(super) fn on_probe_answered(&mut self) {
        if let Some(evidence) = self.commit.as_ref().and_then(PendingCommit::probed_evidence) {
            self.send_commit(&[], Protection::Witnessed(evidence));
        }
    }

    fn send_commit(&mut self, marker: &[String], protection: Protection) {
        if let Protection::Witnessed(_) = protection {
            self.limit_commit();
        }
        if let Some(commit) = &mut self.commit {
            commit.send(marker, protection, &mut self.backend, &mut self.requests);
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
