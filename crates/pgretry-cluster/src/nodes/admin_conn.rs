//! pgretry's own SQL, on a connection that the closure never sees.

use std::sync::Arc;
use std::time::Duration;

use super::lease::{Lease, LeaseState, Stopping};
use super::look::Look;
use super::node_info::NodeInfo;
use super::route::Route;
use crate::error::{Fault, FaultKind, within};
use crate::settings::Isolation;
use crate::sql::{Begin, DbConnection, SECURE_PATH, Sql, StepFuture};

/// Its queries and transactions have a secure `search_path`, so only a `batch` outside a transaction
/// must qualify its names. Each step has a time limit. After a step that fails, the connection is of no further use.
pub struct AdminConn {
    lease: Lease<dyn DbConnection>,
    transaction: AdminTransaction,
    /// It keeps its slot on the server afterwards.
    is_pooled: bool,
    /// The role that its transactions take, if the session may be in another.
    pub role: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum AdminTransaction {
    None,
    /// It only holds the secure `search_path` for a run of queries.
    ForQueries,
    Open,
}

impl AdminConn {
    /// From the pool, whose hooks may give it its role and settings.
    pub async fn pooled(route: &Arc<Route>) -> Result<Self, Fault> {
        let lease = Lease::acquire(route, route.source.pooled()).await?;
        Ok(Self { is_pooled: route.has_pool(), ..Self::new(lease) })
    }

    /// Beside the pool, all of which may be blocked behind a transaction in doubt. It never leads to
    /// a primary that is known to have been succeeded, whose answers would be wrong.
    pub async fn separate(route: &Arc<Route>) -> Result<Self, Fault> {
        let conn = Self::separate_unchecked(route).await?;
        let has_failed_over = route.view.survey().has_failed_over();
        if has_failed_over { conn.unless_outdated().await } else { Ok(conn) }
    }

    /// Closes it if it leads to a primary that has been succeeded.
    pub async fn unless_outdated(mut self) -> Result<Self, Fault> {
        let route = self.lease.route.clone();
        let asked = route.cluster.now();
        let look = self.examine().await?;
        route.note_own_look(&look, asked);
        if route.view.survey().is_outdated(&look.sighting) {
            self.close();
            return Err(Fault::outdated());
        }
        Ok(self)
    }

    pub(super) async fn separate_unchecked(route: &Arc<Route>) -> Result<Self, Fault> {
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
    pub async fn spare(route: &Arc<Route>) -> Result<Self, Fault> {
        match route.borrow_kept().await {
            Ok(session) => {
                let mut conn = Self::new(Lease::new(route.clone(), Box::new(session)));
                conn.lease.last_use = !route.has_room();
                Ok(conn)
            }
            Err(_) if route.source.usage().idle > 0 => Self::pooled(route).await,
            Err(fault) => Err(fault),
        }
    }

    /// A client's own connection, outside a transaction, before the client has used it.
    pub(crate) fn lent(route: &Arc<Route>, session: Box<dyn DbConnection>) -> Self {
        Self { is_pooled: true, ..Self::new(Lease::new(route.clone(), session)) }
    }

    /// A look for which a fresh reading says what the role may ask.
    pub(crate) async fn examine_after(&mut self, reading: &NodeInfo) -> Result<Look, Fault> {
        self.lease.route.note_abilities(reading.abilities);
        self.examine().await
    }

    pub(super) async fn examine(&mut self) -> Result<Look, Fault> {
        let route = self.lease.route.clone();
        let is_upkeep = !self.is_pooled;
        route.examine(self, is_upkeep).await
    }

    fn new(lease: Lease<dyn DbConnection>) -> Self {
        Self { lease, transaction: AdminTransaction::None, role: None, is_pooled: false }
    }

    async fn step<'a, T>(
        &'a mut self,
        limit: Duration,
        stopping: Stopping,
        run: impl FnOnce(&'a mut dyn Sql) -> StepFuture<'a, T>,
    ) -> Result<T, Fault> {
        let (session, state) = self.lease.mark_dirty_with_state();
        *state = LeaseState::InUse(stopping);
        let result = within(limit, run(session.sql())).await;
        match &result {
            Ok(_) if self.transaction == AdminTransaction::None => *state = LeaseState::Clean,
            Err(fault) if fault.kind == FaultKind::Lost => *state = LeaseState::MustDiscard,
            _ => {}
        }
        result
    }

    /// Some drivers need a transaction around each query. Until [`end_queries`](Self::end_queries),
    /// they use one for all.
    pub(crate) async fn begin_queries(&mut self) -> Result<(), Fault> {
        if self.lease.mark_dirty().sql().reads_batches() {
            return Ok(());
        }
        self.transaction = AdminTransaction::ForQueries;
        self.run(&format!("BEGIN; {SECURE_PATH}")).await
    }

    pub(crate) async fn end_queries(&mut self) -> Result<(), Fault> {
        match self.transaction {
            AdminTransaction::ForQueries => self.rollback().await,
            _ => Ok(()),
        }
    }

    /// For statements that commit nothing.
    async fn run(&mut self, sql: &str) -> Result<(), Fault> {
        let limit = self.lease.route.cluster.limits.step_timeout;
        self.step(limit, Stopping::Cancel, |session| session.batch(sql)).await
    }

    /// Begins at READ COMMITTED, where an upsert that had to wait sees what it waited for.
    pub async fn begin(&mut self) -> Result<(), Fault> {
        let limit = self.lease.route.cluster.limits.step_timeout;
        let mut begin = Begin::new(Some(Isolation::ReadCommitted), false);
        begin.locals.extend([SECURE_PATH, ";"]);
        begin.commit_scope(self.lease.route.cluster.config.commit_scope.as_deref());
        if let Some(role) = &self.role {
            begin.set("role", role);
        }
        // If our link is lost, this backend must not queue for ever or block the next try.
        begin.limit("lock_timeout", limit / 2, None);
        begin.limit("idle_in_transaction_session_timeout", limit, None);
        let sql = match std::mem::replace(&mut self.transaction, AdminTransaction::Open) {
            AdminTransaction::ForQueries => format!("ROLLBACK; {}", begin.sql()),
            _ => begin.sql(),
        };
        self.run(&sql).await
    }

    pub async fn commit(&mut self) -> Result<(), Fault> {
        self.transaction = AdminTransaction::None;
        self.batch("COMMIT").await
    }

    /// Sends `statements` and COMMIT as one message.
    pub(crate) async fn commit_with(&mut self, statements: &str) -> Result<(), Fault> {
        self.transaction = AdminTransaction::None;
        self.batch(&format!("{statements}; COMMIT")).await
    }

    /// Runs a query that qualifies its names in autocommit, and in one round trip on every driver.
    pub(crate) async fn qualified_text(&mut self, sql: &str) -> Result<Option<String>, Fault> {
        let limit = self.lease.route.cluster.limits.step_timeout;
        self.step(limit, Stopping::Cancel, |session| session.text(sql, &[])).await
    }

    pub async fn rollback(&mut self) -> Result<(), Fault> {
        self.transaction = AdminTransaction::None;
        self.batch("ROLLBACK").await
    }

    /// Closes the connection, whatever its state.
    pub fn close(mut self) {
        self.lease.state = LeaseState::MustDiscard;
    }
}

impl Sql for AdminConn {
    // These statements may commit, and so wait for a standby.
    fn batch<'a>(&'a mut self, sql: &'a str) -> StepFuture<'a, ()> {
        let limit = self.lease.route.cluster.limits.commit_timeout;
        Box::pin(self.step(limit, Stopping::Wait, |session| session.batch(sql)))
    }

    fn text<'a>(
        &'a mut self,
        sql: &'a str,
        params: &'a [&'a str],
    ) -> StepFuture<'a, Option<String>> {
        debug_assert!(params.is_empty() || self.transaction == AdminTransaction::Open);
        let limit = self.lease.route.cluster.limits.step_timeout;
        if self.transaction == AdminTransaction::None {
            return Box::pin(
                self.step(limit, Stopping::Cancel, |session| session.secure_text(sql)),
            );
        }
        Box::pin(async move {
            let reply =
                self.step(limit, Stopping::Cancel, |session| session.text(sql, params)).await;
            match reply {
                // The caller may go on without this answer.
                Err(fault)
                    if fault.kind == FaultKind::Server
                        && self.transaction == AdminTransaction::ForQueries =>
                {
                    let begun = self.run(&format!("ROLLBACK; BEGIN; {SECURE_PATH}")).await;
                    Err(if begun.is_ok() { fault } else { fault.fatal() })
                }
                reply => reply,
            }
        })
    }

    fn secure_text<'a>(&'a mut self, sql: &'a str) -> StepFuture<'a, Option<String>> {
        self.text(sql, &[])
    }
}
