//! A connection on loan, and what becomes of one whose user goes away in mid-statement.

use std::iter;
use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, select};
use tokio::time::{Instant, sleep, timeout};

use super::activity::{self, StatementStage};
use super::route::Route;
use crate::error::{Fault, FaultKind, within};
use crate::plumbing::{lock, spawn};
use crate::sql::{DbConnection, SECURE_PATH, StepFuture};

/// How long an interrupted statement has to end by itself.
const GRACE: Duration = Duration::from_millis(250);
const RECHECK_EVERY: Duration = Duration::from_secs(1);
/// How often the server checks that its client is still there, once it is told to.
pub const CLIENT_CHECK: Duration = Duration::from_millis(100);

/// Fails if the session holds an advisory lock, which only closing it is sure to free.
const NO_ADVISORY_LOCKS: &str = "; SELECT ('pgretry closes this session to free lock ' || objid)::int \
    FROM pg_catalog.pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()";

/// Fails if the session is in a role, which an interrupted closure may have meant to leave.
const NO_ROLE: &str = "; SELECT ('pgretry closes this session to leave role ' || current_user)::int \
    WHERE current_user <> session_user";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LeaseState {
    Clean,
    /// A statement or transaction may be under way. This is how to end it if it takes long.
    InUse(Stopping),
    MustDiscard,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stopping {
    Cancel,
    /// The transaction has asked the server to check for its client every [`CLIENT_CHECK`].
    Close,
    /// Cancelling a COMMIT could end its wait for a standby.
    Wait,
}

/// Only a connection that is known to be clean goes back to its pool, also on a panic or a drop.
pub struct Lease<S: DbConnection + ?Sized> {
    pub(super) route: Arc<Route>,
    session: Option<Box<S>>,
    pub state: LeaseState,
    /// It is closed afterwards, whatever its state.
    pub last_use: bool,
    /// Its user runs in autocommit, where a statement commits and no ROLLBACK undoes a SET ROLE.
    pub in_autocommit: bool,
    pub since: Instant,
}

impl<S: DbConnection + ?Sized> Lease<S> {
    pub async fn acquire(
        route: &Arc<Route>,
        checkout: StepFuture<'_, Box<S>>,
    ) -> Result<Self, Fault> {
        route.wait_for(checkout).await.map(|session| Self::new(route.clone(), session))
    }

    pub(super) fn new(route: Arc<Route>, session: Box<S>) -> Self {
        let state = LeaseState::Clean;
        let since = Instant::now();
        Self { route, session: Some(session), state, last_use: false, in_autocommit: false, since }
    }

    /// The connection, which counts as in use from here on.
    pub fn mark_dirty(&mut self) -> &mut S {
        self.mark_dirty_with_state().0
    }

    pub fn mark_dirty_with_state(&mut self) -> (&mut S, &mut LeaseState) {
        if self.state == LeaseState::Clean {
            self.state = LeaseState::InUse(Stopping::Cancel);
        }
        (self.session.as_mut().expect("the session is only taken on drop"), &mut self.state)
    }

    /// Rolls the connection back and returns it, if its statement ends soon. Closing it instead
    /// would cost the next caller a login, which may be slow or refused. While the statement runs
    /// it keeps its place in the pool, so that abandoned ones cannot pile up on the server.
    async fn recover(mut self, stopping: Stopping) {
        let route = self.route.clone();
        let used = self.since..Instant::now() + GRACE;
        let mut cancel = self.mark_dirty().sql().cancel().filter(|_| stopping == Stopping::Cancel);
        // A cancel may arrive late, and must not hit the next borrower.
        let mut cancelled = false;
        let autocommit = self.in_autocommit;
        let given_up = async {
            for pause in iter::repeat_n(GRACE, 2).chain(iter::repeat(RECHECK_EVERY)) {
                sleep(pause).await;
                let stage = match find_stage(&route, &used).await {
                    // No other connection could take this one's place.
                    Err(fault) if route.is_refusal(&fault) => continue,
                    // In autocommit, the statement is its own COMMIT.
                    Ok(StatementStage::AwaitingStandby) if autocommit => continue,
                    stage => stage.unwrap_or(StatementStage::Absent),
                };
                if let Some(cancel) = cancel.take() {
                    cancelled = true;
                    let _ = timeout(route.cluster.limits.step_timeout, cancel).await;
                }
                match stopping {
                    _ if stage == StatementStage::Absent => break,
                    Stopping::Close => return route.closing.acquire().await.ok(),
                    _ => {}
                }
            }
            None
        };
        let checks = checks(&route, autocommit);
        let (clean, closing) =
            match select(pin!(clean(self.mark_dirty(), &checks)), pin!(given_up)).await {
                Either::Left((cleaned, _)) => (cleaned.is_ok(), None),
                Either::Right((closing, _)) => (false, closing),
            };
        if clean && !cancelled {
            self.state = LeaseState::Clean;
        }
        drop(self);
        if closing.is_some() {
            sleep(CLIENT_CHECK * 2).await;
        }
    }
}

impl<S: DbConnection + ?Sized> Drop for Lease<S> {
    fn drop(&mut self) {
        let Some(session) = self.session.take() else {
            return;
        };
        let cluster = &self.route.cluster;
        let changed_at = self.route.view.survey().changed_at(self.route.node);
        match self.state {
            // It may lead to a server that has been replaced.
            _ if cluster.time_of(self.since) < changed_at => session.discard(),
            LeaseState::Clean if !self.last_use => {
                self.route.connection_worked();
                session.release(self.route.cluster.limits.step_timeout);
            }
            LeaseState::InUse(stopping)
                if session.is_worth_recovering() && !std::thread::panicking() =>
            {
                // Marked for discarding, in case the task never runs to its end.
                let route = self.route.clone();
                let session = Some(session);
                let state = LeaseState::MustDiscard;
                spawn(Self { route, session, state, ..*self }.recover(stopping));
            }
            _ => session.discard(),
        }
    }
}

/// Statements that fail if the session holds something that its next borrower must not get.
fn checks(route: &Route, in_autocommit: bool) -> String {
    let has_pg_locks =
        !lock(&route.engine).is_some_and(|engine| engine.capabilities().has_own_storage);
    let locks = if has_pg_locks { NO_ADVISORY_LOCKS } else { "" };
    match [locks, if in_autocommit { NO_ROLE } else { "" }].concat() {
        none if none.is_empty() => none,
        checks => format!("; {SECURE_PATH}{checks}"),
    }
}

async fn clean<S: DbConnection + ?Sized>(session: &mut S, checks: &str) -> Result<(), Fault> {
    // BEGIN keeps the server from warning. It fails in an aborted transaction, and sqlx may also
    // report the interrupted statement's error here.
    for rollback in ["BEGIN; ROLLBACK", "ROLLBACK", "ROLLBACK"] {
        match session.sql().batch(&format!("{rollback}{checks}")).await {
            Err(fault) if fault.kind == FaultKind::Server && !fault.mentions("pgretry") => {}
            result => return result.and_then(|()| session.sql().rolled_back()),
        }
    }
    Err(Fault::new(FaultKind::Lost))
}

/// Tells a connection whose statement is slow from one whose link is silent. It fails if we cannot
/// log in.
async fn find_stage(route: &Route, begun: &Range<Instant>) -> Result<StatementStage, Fault> {
    let mut kept = Box::new(route.borrow_kept().await?);
    let limit = route.cluster.limits.step_timeout;
    let stage = within(limit, activity::stage_of_those_begun_in(kept.sql(), begun)).await;
    Ok(stage.inspect(|_| kept.release(limit)).unwrap_or(StatementStage::Absent))
}
