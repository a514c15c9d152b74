//! A session's log lines and counters. Nothing is decided here.

use std::sync::Mutex;

use pgretry_cluster::error::Fault;
use pgretry_cluster::plumbing::lock;
use pgretry_cluster::telemetry::Observed;
use pgretry_core::{Class, Phase, sqlstate};
use pgretry_session::{Reason, SessionEvent};
use tracing::{Span, warn};

use super::witness::ticket_of;
use crate::state::ProxyState;
use crate::stats::FailureCategory;

pub(super) struct SessionObserver {
    /// Names the session in the log. It is entered only to write a line, so requests pay nothing.
    span: Span,
    txn: Mutex<TxnReport>,
}

/// What is reported of the open transaction later than it happens.
#[derive(Default)]
struct TxnReport {
    latest_fault: Option<Fault>,
    /// The worst that the recovery under way has met.
    category: Option<FailureCategory>,
    /// The first reason for which it has less protection.
    unprotected: Option<Reason>,
}

impl SessionObserver {
    pub(super) fn new(span: Span) -> Self {
        Self { span, txn: Mutex::default() }
    }

    pub(super) fn span(&self) -> &Span {
        &self.span
    }

    pub(super) fn observed<'s>(&self, state: &'s ProxyState) -> Observed<'s> {
        Observed::of_session(&state.cluster.telemetry, &state.spec, self.span.clone())
    }

    /// `node` is where the session's connection leads.
    pub(super) fn observe(&self, event: SessionEvent<'_>, state: &ProxyState, node: usize) {
        let ProxyState { cluster, counters, .. } = state;
        let mut txn = lock(&self.txn);
        match event {
            SessionEvent::Failed { cause, phase, attempt } => {
                let fault = Fault::of_cause(cause);
                let verdict = cluster.judge(&fault);
                if verdict.class() == Class::Unfamiliar {
                    let rule = verdict.rule().id();
                    self.observed(state).unfamiliar(&fault, rule, phase, attempt, Some(node));
                }
                txn.category = txn.category.max(Some(match verdict.class() {
                    Class::Conflict => FailureCategory::Conflict,
                    _ if phase == Phase::Commit => FailureCategory::CommitInDoubt,
                    _ => FailureCategory::LostConnection,
                }));
                txn.latest_fault = Some(fault);
            }
            SessionEvent::Retrying { attempt } => {
                if let Some(fault) = &txn.latest_fault {
                    self.observed(state).retrying(attempt, cluster.judge(fault).rule().id(), fault);
                }
            }
            SessionEvent::Hidden => {
                counters.hidden(txn.category.take().unwrap_or(FailureCategory::LostConnection));
            }
            SessionEvent::Shown { sqlstate, evidence } => {
                let is_unknown = sqlstate == sqlstate::TRANSACTION_RESOLUTION_UNKNOWN;
                counters.shown(is_unknown);
                if is_unknown {
                    self.observed(state).unknown(evidence.and_then(ticket_of).as_ref(), false);
                }
            }
            SessionEvent::Disconnected(error) => {
                warn!(target: "pgretry", parent: &self.span, error = error.message(), "a session has ended");
            }
            SessionEvent::Abandoned(evidence) => {
                if let Some(ticket) = ticket_of(evidence) {
                    self.observed(state).unknown(Some(&ticket), true);
                }
            }
            SessionEvent::Unprotected(reason) => {
                txn.unprotected.get_or_insert(reason);
                counters.less_protection(reason, &self.span);
            }
            SessionEvent::KeyKept => state.keys.kept(),
            SessionEvent::KeyNotKept { refusal, table } => {
                state.keys.not_kept(refusal, table, &self.span);
            }
            SessionEvent::Ended { ran_sql, is_pinned } => {
                txn.category = None;
                let reason = txn.unprotected.take();
                if ran_sql {
                    counters.transaction(reason.or(is_pinned.then_some(Reason::Pinned)));
                }
            }
        }
    }
}
