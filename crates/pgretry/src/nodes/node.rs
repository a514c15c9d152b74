//! One node: getting a connection, and telling a busy pool from a dead server.

use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::{Either, select};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use super::flight::Flight;
use super::{Look, Side};
use crate::drivers::{Session, Source, Step};
use crate::fault::{Fault, What, within};
use crate::shared::Shared;
use crate::{FailureKind, lock};

/// A checkout that takes longer is checked with a direct connection, since sqlx and bb8 report a
/// dead server only as a timeout.
const SLOW_CHECKOUT: Duration = Duration::from_millis(250);
const RECHECK_EVERY: Duration = Duration::from_secs(1);
/// How many connections resolvers may open beside the pool.
const RESOLVERS: usize = 8;

pub(crate) struct Node {
    pub(crate) index: usize,
    source: Box<dyn Source>,
    reaching: Flight,
    /// The latest direct connection failed, so the pool is left alone until one works.
    down: AtomicBool,
    /// The latest direct connection has not been answered.
    unanswered: AtomicBool,
    /// The idle connections are suspect.
    stale: AtomicBool,
    resolvers: Semaphore,
    looking: Flight,
    refreshing: tokio::sync::Mutex<()>,
    look: Mutex<Option<Arc<Look>>>,
}

impl Node {
    pub(super) fn new(index: usize, source: Box<dyn Source>) -> Self {
        Self {
            index,
            source,
            reaching: Flight::default(),
            down: AtomicBool::new(false),
            unanswered: AtomicBool::new(false),
            stale: AtomicBool::new(false),
            resolvers: Semaphore::new(RESOLVERS),
            looking: Flight::default(),
            refreshing: tokio::sync::Mutex::default(),
            look: Mutex::default(),
        }
    }

    /// Waits for `checkout` within the time limit.
    pub(crate) async fn acquire<T>(
        &self,
        shared: &Shared,
        mut checkout: Step<'_, T>,
    ) -> Result<T, Fault> {
        if self.down.load(Relaxed) {
            self.reach(shared).await?;
        }
        if self.stale.load(Relaxed) && self.stale.swap(false, Relaxed) {
            self.close_idle().await;
        }
        let limit = shared.limits.checkout_timeout;
        let result = match timeout(SLOW_CHECKOUT.min(limit), &mut checkout).await {
            Ok(result) => result,
            Err(_) => {
                let left = limit.saturating_sub(SLOW_CHECKOUT);
                Box::pin(self.keep_waiting(shared, checkout, left)).await
            }
        };
        match result {
            Err(fault) if fault.what == What::PoolTimeout => {
                Err(Box::pin(self.explain_wait(shared, fault)).await)
            }
            other => other,
        }
    }

    async fn keep_waiting<T>(
        &self,
        shared: &Shared,
        checkout: Step<'_, T>,
        limit: Duration,
    ) -> Result<T, Fault> {
        let dies = pin!(async {
            loop {
                if let Err(fault) = self.reach_lately(shared).await {
                    return fault;
                }
                sleep(RECHECK_EVERY).await;
            }
        });
        match timeout(limit, select(checkout, dies)).await {
            Ok(Either::Left((result, _))) => result,
            Ok(Either::Right((fault, _))) => Err(fault),
            Err(_) => Err(Fault::new(What::PoolTimeout)),
        }
    }

    /// Finds out why a checkout timed out.
    pub(crate) async fn explain_wait(&self, shared: &Shared, timed_out: Fault) -> Fault {
        match self.reach_lately(shared).await {
            Err(fault) => fault,
            Ok(()) if self.source.is_saturated() => timed_out.seen_as(What::Refused).blaming(
                FailureKind::PoolBusy,
                "the server is up, but every pooled connection stayed in use",
            ),
            Ok(()) => {
                self.stale.store(true, Relaxed);
                timed_out.seen_as(What::TimedOut)
            }
        }
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.source.is_saturated() && !self.unanswered.load(Relaxed)
    }

    /// An idle connection that has gone silent is seldom the only one.
    pub(crate) fn note_silence(&self, fault: &Fault) {
        self.stale.fetch_or(fault.what == What::TimedOut, Relaxed);
    }

    /// Closes the idle connections now, and again before the next checkout, for those in transit.
    pub(super) async fn evict(&self) {
        self.stale.store(true, Relaxed);
        self.close_idle().await;
    }

    async fn close_idle(&self) {
        // Only bb8 does I/O here, and what it leaves is discarded when it fails.
        let _ = timeout(SLOW_CHECKOUT, self.source.evict()).await;
    }

    /// Whether the server is up.
    pub(super) async fn reach(&self, shared: &Shared) -> Result<(), Fault> {
        self.reaching.join(Box::pin(self.knock(shared))).await
    }

    async fn reach_lately(&self, shared: &Shared) -> Result<(), Fault> {
        let now = Instant::now();
        let lately = now.checked_sub(RECHECK_EVERY).filter(|_| !self.down.load(Relaxed));
        self.reaching.join_since(lately.unwrap_or(now), Box::pin(self.knock(shared))).await
    }

    async fn knock(&self, shared: &Shared) -> Result<(), Fault> {
        match self.connect(shared).await {
            Err(fault) if is_full(&fault) => Ok(()),
            other => other.map(drop),
        }
    }

    async fn connect(&self, shared: &Shared) -> Result<Box<dyn Session>, Fault> {
        self.unanswered.store(true, Relaxed);
        let result = within(shared.limits.step_timeout, self.source.direct()).await;
        let down = result.as_ref().is_err_and(|fault| !is_full(fault));
        self.unanswered.store(down, Relaxed);
        self.down.store(down, Relaxed);
        self.stale.fetch_or(down, Relaxed);
        result
    }

    /// A pooled connection for pgretry's own SQL.
    pub(crate) async fn side<'a>(&'a self, shared: &'a Shared) -> Result<Side<'a>, Fault> {
        let session = self.acquire(shared, self.source.pooled()).await?;
        Ok(Side::new(shared, session, None))
    }

    /// A connection outside the pool, all of which may be blocked behind a transaction in doubt.
    pub(crate) async fn side_of_its_own<'a>(
        &'a self,
        shared: &'a Shared,
    ) -> Result<Side<'a>, Fault> {
        let permit = self.resolvers.acquire().await.ok();
        match self.connect(shared).await {
            Ok(session) => Ok(Side::new(shared, session, permit)),
            Err(fault) if is_full(&fault) => self.side(shared).await,
            Err(fault) => Err(fault),
        }
    }

    /// What is known of the node, taken afresh when it is missing or old.
    pub(crate) async fn look(&self, shared: &Shared) -> Result<Arc<Look>, Fault> {
        loop {
            let known = lock(&self.look).clone();
            let Some(look) = known else {
                self.looking.join(Box::pin(self.take_look(shared))).await?;
                continue;
            };
            // The old look serves everyone else meanwhile, and this caller too if the new one fails.
            if look.is_old()
                && let Ok(_alone) = self.refreshing.try_lock()
                && Box::pin(self.take_look(shared)).await.is_ok()
            {
                continue;
            }
            return Ok(look);
        }
    }

    pub(crate) fn forget_look(&self) {
        *lock(&self.look) = None;
    }

    async fn take_look(&self, shared: &Shared) -> Result<(), Fault> {
        let look = Arc::new(Look::take(&mut self.side(shared).await?, shared).await?);
        let choice = crate::witness::choose(shared, &look, None).map(|chosen| chosen.witness());
        shared.telemetry.looked_at(self.index, look.engine, choice);
        *lock(&self.look) = Some(look);
        Ok(())
    }
}

/// The server is up, but has no room for one more connection.
fn is_full(fault: &Fault) -> bool {
    fault.sqlstate() == Some("53300")
        || fault.mentions("no more connections allowed")
        || fault.mentions("client connections exceeded")
}
