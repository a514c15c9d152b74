//! One role's ways to one database, and which of them leads to the node that takes the calls.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use pgretry_core::{Class, Engine};
use tokio::time::{Instant, timeout};

use super::admin_conn::AdminConn;
use super::node_info::accepts_writes;
use super::route::Route;
use super::single_flight::SingleFlight;
use super::state::{Cluster, Writer};
use crate::error::{Fault, FaultKind};
use crate::plumbing::lock;
use crate::sql::ConnectionSource;

/// How long a node may stay silent before the next is tried beside it.
const HEAD_START: Duration = Duration::from_secs(1);
const FAIL_BACK_EVERY: Duration = Duration::from_secs(5);

/// How sure a caller must be that a node accepts writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Certainty {
    /// Another call's trouble is checked in the background.
    Likely,
    /// Any trouble since the last check is checked first.
    Checked,
    /// For the breaker's probe, which costs one connection to a node.
    Fresh,
}

pub struct Routes {
    cluster: Arc<Cluster>,
    all: Vec<Arc<Route>>,
    /// Not the cluster's, since one role's refused login must not fail another's call.
    search: SingleFlight<()>,
}

impl Routes {
    /// `sources` has one for each of the cluster's nodes, in their order.
    pub fn new(cluster: Arc<Cluster>, sources: Vec<Box<dyn ConnectionSource>>) -> Self {
        let route = |(node, source)| Arc::new(Route::new(cluster.clone(), node, source));
        let all = sources.into_iter().enumerate().map(route).collect();
        Self { cluster, all, search: SingleFlight::default() }
    }

    pub fn all(&self) -> &[Arc<Route>] {
        &self.all
    }

    pub fn to(&self, node: usize) -> &Arc<Route> {
        &self.all[node]
    }

    /// To the node that accepts writes, or to the only node.
    pub async fn to_writer(self: &Arc<Self>, certainty: Certainty) -> Result<&Arc<Route>, Fault> {
        if let [only] = &self.all[..] {
            if certainty == Certainty::Fresh {
                Box::pin(only.reach()).await?;
            }
            return Ok(only);
        }
        let Writer { node, found, failed } = *lock(&self.cluster.writer);
        let must_wait = found.is_none()
            || certainty == Certainty::Fresh
            || (failed && (certainty == Certainty::Checked || self.to(node).is_suspect()));
        let may_go_back = node != 0
            && found.is_some_and(|found| found.elapsed() > FAIL_BACK_EVERY)
            && self.prefers_first();
        if must_wait || failed || may_go_back {
            let routes = self.clone();
            let found = self.search.join(async move { routes.find_writer().await });
            if must_wait {
                found.await?;
            }
        }
        Ok(self.to(lock(&self.cluster.writer).node))
    }

    /// Every PGD node accepts writes, so only a fixed order keeps processes on the same one.
    fn prefers_first(&self) -> bool {
        self.all.iter().any(|route| *lock(&route.engine) == Some(Engine::Pgd))
    }

    /// Draws the consequences of a failed attempt or question.
    pub async fn note_fault(&self, node: usize, fault: &Fault) {
        let class = self.cluster.class_of(fault);
        let read_only = fault.kind == FaultKind::NodeReadOnly;
        let of_server =
            matches!(fault.kind, FaultKind::Server | FaultKind::Lost | FaultKind::TimedOut);
        if read_only || (of_server && class != Class::Permanent) {
            let mut writer = lock(&self.cluster.writer);
            writer.failed |= node == writer.node && class != Class::Conflict;
        }
        if fault.kind == FaultKind::Lost {
            self.cluster.health(node).connection_broke();
        }
        if read_only {
            self.to(node).evict().await;
        }
    }

    async fn find_writer(&self) -> Result<(), Fault> {
        let before = lock(&self.cluster.writer).node;
        let first = if self.prefers_first() { 0 } else { before };
        let mut untried = self.all.iter().cycle().skip(first).take(self.all.len());
        let mut trying = FuturesUnordered::new();
        let mut worst = None;
        let found = loop {
            trying.extend(untried.next().map(check_writable));
            match timeout(HEAD_START, trying.next()).await {
                Ok(Some(Ok(node))) => break node,
                // One node that may come back is a reason to retry, whatever the others say.
                Ok(Some(Err(fault))) => {
                    worst = worst.filter(|f| self.cluster.class_of(f).is_retried()).or(Some(fault));
                }
                Ok(None) => return Err(worst.unwrap_or(Fault::new(FaultKind::Lost))),
                Err(_) => {}
            }
        };
        *lock(&self.cluster.writer) =
            Writer { node: found, found: Some(Instant::now()), failed: false };
        if found != before {
            self.cluster.telemetry.moved_to(found, self.cluster.address(found));
            self.to(before).evict().await;
        }
        Ok(())
    }
}

async fn check_writable(route: &Arc<Route>) -> Result<usize, Fault> {
    if accepts_writes(&mut AdminConn::separate(route).await?).await? {
        Ok(route.node)
    } else {
        Err(Fault::new(FaultKind::NodeReadOnly))
    }
}
