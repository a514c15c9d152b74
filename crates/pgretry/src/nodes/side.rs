//! pgretry's own SQL, on a connection that the closure never sees.

use std::time::Duration;

use tokio::sync::SemaphorePermit;

use crate::Isolation;
use crate::call::Begin;
use crate::drivers::{Lease, Session};
use crate::fault::{Fault, within};
use crate::shared::Shared;

/// Each step has a time limit, and the connection is discarded after a step that fails.
pub(crate) struct Side<'a> {
    shared: &'a Shared,
    lease: Lease<dyn Session>,
    in_transaction: bool,
    step_timeout: Duration,
    _permit: Option<SemaphorePermit<'a>>,
}

impl<'a> Side<'a> {
    pub(super) fn new(
        shared: &'a Shared,
        session: Box<dyn Session>,
        permit: Option<SemaphorePermit<'a>>,
    ) -> Self {
        let step_timeout = shared.limits.step_timeout;
        Self {
            shared,
            lease: Lease::new(session),
            in_transaction: false,
            step_timeout,
            _permit: permit,
        }
    }

    pub(crate) async fn text(
        &mut self,
        sql: &str,
        params: &[&str],
    ) -> Result<Option<String>, Fault> {
        let text = within(self.step_timeout, self.lease.soil().sql().text(sql, params)).await?;
        self.lease.clean = !self.in_transaction;
        Ok(text)
    }

    pub(super) async fn accepts_writes(&mut self) -> Result<bool, Fault> {
        let accepts =
            within(self.step_timeout, super::accepts_writes(self.lease.soil().sql())).await?;
        self.lease.clean = true;
        Ok(accepts)
    }

    /// Sends statements that may commit, and so wait for a standby.
    pub(crate) async fn batch(&mut self, sql: &str) -> Result<(), Fault> {
        within(self.shared.limits.commit_timeout, self.lease.soil().sql().batch(sql)).await?;
        self.lease.clean = !self.in_transaction;
        Ok(())
    }

    /// Begins at READ COMMITTED, where an upsert that had to wait sees what it waited for.
    pub(crate) async fn begin(&mut self) -> Result<(), Fault> {
        let mut begin = Begin { isolation: Some(Isolation::ReadCommitted), ..Begin::default() };
        begin.commit_scope(self.shared.choices.commit_scope.as_deref());
        // If our link is lost, this backend must not queue for ever or block the next try.
        begin.limit("lock_timeout", self.step_timeout / 2, None);
        begin.limit("idle_in_transaction_session_timeout", self.step_timeout, None);
        self.in_transaction = true;
        within(self.step_timeout, self.lease.soil().sql().batch(&begin.sql())).await
    }

    pub(crate) async fn commit(&mut self) -> Result<(), Fault> {
        self.in_transaction = false;
        self.batch("COMMIT").await
    }

    pub(crate) async fn rollback(&mut self) -> Result<(), Fault> {
        self.in_transaction = false;
        self.batch("ROLLBACK").await
    }
}
