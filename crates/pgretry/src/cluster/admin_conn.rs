//! pgretry's own SQL, on a connection that the closure never sees.

use std::sync::Arc;
use std::time::Duration;

use super::lease::{Lease, State, Stopping};
use super::route::Route;
use crate::error::{Fault, FaultKind, within};
use crate::settings::Isolation;
use crate::sql::{Begin, Session, Sql, Step};

/// Each step has a time limit. After a step that fails, the connection is of no further use.
pub(crate) struct AdminConn {
    lease: Lease<dyn Session>,
    in_transaction: bool,
    /// The role that its transactions take, if the session may be in another.
    pub(crate) role: Option<String>,
}

impl AdminConn {
    /// From the pool, whose hooks may give it its role and settings.
    pub(crate) async fn pooled(route: &Arc<Route>) -> Result<Self, Fault> {
        Lease::acquire(route, route.source.pooled()).await.map(Self::new)
    }

    /// Beside the pool, all of which may be blocked behind a transaction in doubt.
    pub(crate) async fn separate(route: &Arc<Route>) -> Result<Self, Fault> {
        match route.open_counted().await {
            Ok(session) => Ok(Self::new(Lease::new(route.clone(), Box::new(session)))),
            // The pool's connections may work although no new one can be had.
            Err(_) if route.source.usage().idle > 0 || !route.health().is_down() => {
                Self::pooled(route).await
            }
            Err(fault) => Err(fault),
        }
    }

    /// For a short question: the one kept beside the pool, or else an idle one of the pool.
    pub(crate) async fn spare(route: &Arc<Route>) -> Result<Self, Fault> {
        match route.borrow_kept().await {
            Ok(session) => Ok(Self::new(Lease::new(route.clone(), Box::new(session)))),
            Err(_) if route.source.usage().idle > 0 => Self::pooled(route).await,
            Err(fault) => Err(fault),
        }
    }

    fn new(lease: Lease<dyn Session>) -> Self {
        Self { lease, in_transaction: false, role: None }
    }

    async fn step<'a, T>(
        &'a mut self,
        limit: Duration,
        stopping: Stopping,
        run: impl FnOnce(&'a mut dyn Sql) -> Step<'a, T>,
    ) -> Result<T, Fault> {
        let (session, state) = self.lease.mark_dirty_with_state();
        *state = State::InUse(stopping);
        let result = within(limit, run(session.sql())).await;
        match &result {
            Ok(_) if !self.in_transaction => *state = State::Clean,
            Err(fault) if fault.kind == FaultKind::Lost => *state = State::Spent,
            _ => {}
        }
        result
    }

    /// Begins at READ COMMITTED, where an upsert that had to wait sees what it waited for.
    pub(crate) async fn begin(&mut self) -> Result<(), Fault> {
        let limit = self.lease.route.cluster.limits.step_timeout;
        let mut begin = Begin { isolation: Some(Isolation::ReadCommitted), ..Begin::default() };
        begin.commit_scope(self.lease.route.cluster.choices.commit_scope.as_deref());
        if let Some(role) = &self.role {
            begin.set("role", role);
        }
        // If our link is lost, this backend must not queue for ever or block the next try.
        begin.limit("lock_timeout", limit / 2, None);
        begin.limit("idle_in_transaction_session_timeout", limit, None);
        self.in_transaction = true;
        let sql = begin.sql();
        self.step(limit, Stopping::Cancel, |session| session.batch(&sql)).await
    }

    pub(crate) async fn commit(&mut self) -> Result<(), Fault> {
        self.in_transaction = false;
        self.batch("COMMIT").await
    }

    pub(crate) async fn rollback(&mut self) -> Result<(), Fault> {
        self.in_transaction = false;
        self.batch("ROLLBACK").await
    }

    /// Closes the connection, whatever its state.
    pub(crate) fn close(mut self) {
        self.lease.state = State::Spent;
    }
}

impl Sql for AdminConn {
    // These statements may commit, and so wait for a standby.
    fn batch<'a>(&'a mut self, sql: &'a str) -> Step<'a, ()> {
        let limit = self.lease.route.cluster.limits.commit_timeout;
        Box::pin(self.step(limit, Stopping::Wait, |session| session.batch(sql)))
    }

    fn text<'a>(&'a mut self, sql: &'a str, params: &'a [&'a str]) -> Step<'a, Option<String>> {
        let limit = self.lease.route.cluster.limits.step_timeout;
        Box::pin(self.step(limit, Stopping::Cancel, |session| session.text(sql, params)))
    }
}
