//! What one attempt works with, and the steps that all verbs share.

use std::sync::Arc;
use std::time::Duration;

use pgretry_core::{Effect, Phase};
use tokio::time::Instant;

use super::Spec;
use crate::drivers::{Lease, Session, Step};
use crate::fault::{Fault, What, within};
use crate::nodes::{self, Look, Node};
use crate::shared::Shared;
use crate::witness::Doubt;
use crate::{Driver, Engine};

/// A verb, as the retry loop sees it.
pub(crate) trait Work: Send {
    /// `Ok` means that the work committed.
    fn attempt<'a>(&'a mut self, attempt: Attempt<'a>) -> Step<'a, ()>;
}

/// How far an attempt has come. It outlives an attempt that is interrupted.
pub(crate) struct Progress {
    pub(crate) phase: Phase,
    pub(crate) node: Option<usize>,
    pub(crate) engine: Option<Engine>,
    pub(crate) waiting_for_turn: bool,
    pub(crate) held_key: bool,
    /// The transaction ended inside the closure, whose later statements each committed.
    pub(crate) ended_early: bool,
    /// Whom to ask if the reply to COMMIT leaves doubt.
    pub(crate) doubt: Option<Doubt>,
}

impl Progress {
    pub(super) fn new(engine: Option<Engine>) -> Self {
        Self {
            phase: Phase::Connect,
            node: None,
            engine,
            waiting_for_turn: false,
            held_key: false,
            ended_early: false,
            doubt: None,
        }
    }
}

pub(crate) struct Attempt<'a> {
    pub(crate) shared: &'a Arc<Shared>,
    pub(crate) spec: &'a Spec,
    pub(crate) terms: pgretry_core::Attempt,
    pub(crate) ends: Option<Instant>,
    pub(crate) progress: &'a mut Progress,
}

impl<'a> Attempt<'a> {
    pub(crate) async fn find_node(&mut self) -> Result<(&'a Node, Arc<Look>), Fault> {
        let node = self.shared.nodes.writer(self.shared, self.terms.probe).await?;
        self.progress.node = Some(node.index);
        let look = node.look(self.shared).await?;
        self.progress.engine = Some(look.engine);
        Ok((node, look))
    }

    pub(crate) async fn checkout<D: Driver>(
        &self,
        node: &Node,
        pools: &[D],
        for_transaction: bool,
    ) -> Result<Lease<D::Pooled>, Fault> {
        let checkout = pools[node.index].checkout(for_transaction);
        node.acquire(self.shared, checkout).await.map(Lease::new)
    }

    pub(crate) fn time_left(&self) -> Option<Duration> {
        self.ends.map(|ends| ends.saturating_duration_since(Instant::now()))
    }

    /// Crosses the commit point, unless the attempt's time is up: that would only make doubt.
    pub(crate) fn enter_commit(&mut self, doubt: Option<Doubt>) -> Result<(), Fault> {
        if self.time_left() == Some(Duration::ZERO) {
            return Err(Fault::new(What::TimedOut));
        }
        self.progress.phase = Phase::Commit;
        self.progress.doubt = doubt;
        Ok(())
    }

    pub(crate) async fn answers(&self, session: &mut impl Session) -> bool {
        within(self.shared.limits.step_timeout, session.ping()).await.is_ok()
    }

    pub(crate) fn spends_connection(&self, fault: &Fault) -> bool {
        let engine = self.progress.engine.unwrap_or_default();
        self.shared.policy.judge(fault.cause(), engine).spends_connection()
    }

    /// Releases the connection of a failed attempt, which is outside any transaction.
    pub(crate) async fn release<S: Session>(&self, mut lease: Lease<S>, mut fault: Fault) -> Fault {
        let writes = self.spec.effect() != Effect::ReadOnly;
        if writes && fault.sqlstate() == Some("25006") && !self.spends_connection(&fault) {
            let asked = nodes::accepts_writes(lease.soil().sql());
            match within(self.shared.limits.step_timeout, asked).await {
                Ok(true) => {}
                // A node that is being demoted may drop its connections too.
                Ok(false) | Err(_) => fault = fault.seen_as(What::NodeReadOnly),
            }
        }
        lease.clean = !self.spends_connection(&fault);
        fault
    }
}
