//! What one session sees of the process, and what it tells it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pgretry_cluster::error::{Fault, FaultKind};
use pgretry_cluster::plumbing::lock;
use pgretry_cluster::telemetry::Observed;
use pgretry_cluster::ticket::Ticket;
use pgretry_cluster::witness::{leave_unknown, ledger};
use pgretry_core::{Breaker, Cause, Class, Phase, sqlstate};
use pgretry_session::{Event, Host, Reason};
use pgretry_sql::Effects;
use tokio::time::Instant;
use tracing::Span;

use super::replay_turn::ReplayTurn;
use crate::database_login::DatabaseLogin;
use crate::state::ProxyState;
use crate::stats::FailureCategory;

pub(crate) struct SessionContext {
    pub(crate) state: Arc<ProxyState>,
    pub(crate) login: Arc<DatabaseLogin>,
    pub(crate) notes: Mutex<Notes>,
    /// Names the session in the log. It is entered only to write a line, so requests pay nothing.
    pub(crate) span: Span,
}

#[derive(Default)]
pub(crate) struct Notes {
    /// Where the session's connection leads.
    pub(crate) node: usize,
    /// Of a commit in doubt, until it is settled or the client has been told.
    pub(crate) ticket: Option<Ticket>,
    latest: Option<Fault>,
    /// When the open transaction first failed.
    first_failed: Option<Instant>,
    turn: Option<ReplayTurn>,
    /// The worst that the recovery under way has met.
    category: Option<FailureCategory>,
    /// The first reason for which the open transaction has less protection.
    unprotected: Option<Reason>,
    /// Those whose consequences for the node have not been drawn.
    unreported: Vec<Fault>,
}

impl Notes {
    fn end_turn(&mut self, conflicted: bool) {
        if let Some(turn) = self.turn.take() {
            turn.end(conflicted);
        }
    }
}

impl SessionContext {
    pub(crate) fn new(state: Arc<ProxyState>, login: Arc<DatabaseLogin>, span: Span) -> Self {
        Self { state, login, notes: Mutex::default(), span }
    }

    pub(crate) fn observed(&self) -> Observed<'_> {
        Observed::of_session(&self.state.cluster.telemetry, &self.state.spec, self.span.clone())
    }

    /// Lets the cluster learn from the session's failures. Returns the session's node.
    pub(crate) async fn report_faults(&self) -> usize {
        let (node, faults) = {
            let mut notes = lock(&self.notes);
            (notes.node, std::mem::take(&mut notes.unreported))
        };
        for fault in &faults {
            self.login.database.note_fault(node, fault).await;
        }
        node
    }

    pub(crate) async fn take_turn(&self, conflicts: u32, max_wait: Duration) {
        let first_failed = lock(&self.notes).first_failed.unwrap_or_else(Instant::now);
        let turn = ReplayTurn::take(&self.login.turns, first_failed, conflicts, max_wait).await;
        lock(&self.notes).turn = Some(turn);
    }

    fn leave_unknown(&self, ticket: Option<Ticket>, dropped: bool) {
        leave_unknown(&self.login.database, &self.observed(), ticket.as_ref(), dropped);
    }

    fn rule_of(&self, fault: &Fault) -> &str {
        self.state.cluster.judge(fault).rule().id()
    }
}

impl Drop for SessionContext {
    /// A client that gives up during an outage leaves its commit in doubt behind.
    fn drop(&mut self) {
        let ticket = lock(&self.notes).ticket.take();
        if ticket.is_some() {
            self.leave_unknown(ticket, true);
        }
    }
}

impl Host for SessionContext {
    fn now(&self) -> Duration {
        self.state.cluster.now()
    }

    fn with_breaker(&self, act: &mut dyn FnMut(Duration, &mut Breaker)) {
        self.state.cluster.with_breaker(act);
    }

    fn routine(&self, name: &str) -> Option<Effects> {
        self.login.routines.get(name)
    }

    fn reserve(&self, bytes: usize) -> bool {
        self.state
            .replay_memory_left
            .try_update(Relaxed, Relaxed, |room| room.checked_sub(bytes))
            .is_ok()
    }

    fn release(&self, bytes: usize) {
        self.state.replay_memory_left.fetch_add(bytes, Relaxed);
    }

    fn note(&self, event: Event<'_>) {
        let (cluster, mut notes) = (&self.state.cluster, lock(&self.notes));
        let counters = &self.state.counters;
        match event {
            Event::Failed { cause, phase, attempt } => {
                let fault = fault_of(cause);
                let class = cluster.class_of(&fault);
                notes.first_failed.get_or_insert_with(Instant::now);
                notes.end_turn(class == Class::Conflict);
                if class == Class::Unfamiliar {
                    let (rule, node) = (self.rule_of(&fault), Some(notes.node));
                    self.observed().unfamiliar(&fault, rule, phase, attempt, node);
                }
                let is_news = !notes.unreported.iter().any(|other| other.kind == fault.kind);
                if class == Class::Transient && phase != Phase::Connect && is_news {
                    notes.unreported.push(fault.clone());
                }
                notes.category = notes.category.max(Some(match class {
                    Class::Conflict => FailureCategory::Conflict,
                    _ if phase == Phase::Commit => FailureCategory::CommitInDoubt,
                    _ => FailureCategory::LostConnection,
                }));
                (notes.latest, notes.ticket) = (Some(fault), None);
            }
            Event::Retrying { attempt } => {
                if let Some(fault) = &notes.latest {
                    self.observed().retrying(attempt, self.rule_of(fault), fault);
                }
            }
            Event::Hidden => {
                counters.hidden(notes.category.take().unwrap_or(FailureCategory::LostConnection))
            }
            Event::Shown { sqlstate } => {
                let is_unknown = sqlstate == sqlstate::TRANSACTION_RESOLUTION_UNKNOWN;
                counters.shown(is_unknown);
                if is_unknown {
                    self.leave_unknown(notes.ticket.take(), false);
                }
            }
            Event::Unprotected(reason) => {
                notes.unprotected.get_or_insert(reason);
                counters.less_protection(reason, &self.span);
            }
            Event::KeyKept => self.state.keys.kept(),
            Event::KeyNotKept { refusal, table } => {
                self.state.keys.not_kept(refusal, table, &self.span)
            }
            Event::Ended { ran_sql, is_pinned } => {
                (notes.category, notes.first_failed) = (None, None);
                notes.end_turn(false);
                let reason = notes.unprotected.take();
                if ran_sql {
                    counters.transaction(reason.or(is_pinned.then_some(Reason::Pinned)));
                }
            }
            Event::WitnessRefused(error) => {
                let database = &self.login.database;
                if error.sqlstate() == sqlstate::INSUFFICIENT_PRIVILEGE {
                    database.note_other_role();
                }
                if let Some(info) = database.known_info(notes.node) {
                    let fault = Fault::server(error.clone());
                    let (tables, installed) = (&database.tables, &info.installed);
                    let fault = ledger::read_commit_error(fault, tables, installed);
                    notes.unreported.insert(0, fault);
                }
            }
        }
    }
}

fn fault_of(cause: Cause<'_>) -> Fault {
    match cause {
        Cause::Server(error) => Fault::server(error.clone()),
        Cause::TimedOut => Fault::new(FaultKind::TimedOut),
        Cause::NodeReadOnly => Fault::new(FaultKind::NodeReadOnly),
        Cause::LedgerChanged => Fault::new(FaultKind::LedgerChanged),
        _ => Fault::new(FaultKind::Lost),
    }
}
