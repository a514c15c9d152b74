//! The nodes of a cluster, and which of them takes the calls.

mod flight;
mod look;
mod node;
mod pgd;
mod side;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::timeout;

use flight::Flight;
pub(crate) use look::Look;
pub(crate) use node::Node;
pub(crate) use pgd::ScopeRule;
pub(crate) use side::Side;

use crate::drivers::{Source, Sql};
use crate::fault::{Fault, What};
use crate::shared::Shared;
use crate::{Class, FailureKind};

/// How long a node may stay silent before the next is tried beside it.
const HEAD_START: Duration = Duration::from_secs(1);

const ACCEPTS_WRITES: &str =
    "(NOT pg_is_in_recovery() AND current_setting('transaction_read_only') = 'off')";

pub(crate) struct Nodes {
    all: Vec<Node>,
    current: AtomicUsize,
    /// The current node has failed, or has not been checked yet.
    unsure: AtomicBool,
    search: Flight,
}

impl Nodes {
    pub(crate) fn new(sources: impl Iterator<Item = Box<dyn Source>>) -> Self {
        Self {
            all: sources.enumerate().map(|(index, source)| Node::new(index, source)).collect(),
            current: AtomicUsize::new(0),
            unsure: AtomicBool::new(true),
            search: Flight::default(),
        }
    }

    pub(crate) fn all(&self) -> &[Node] {
        &self.all
    }

    pub(crate) fn get(&self, index: usize) -> &Node {
        &self.all[index]
    }

    /// The node that accepts writes, or the only node. A probe costs one connection to a node.
    pub(crate) async fn writer(&self, shared: &Shared, probe: bool) -> Result<&Node, Fault> {
        if let [only] = &self.all[..] {
            if probe {
                only.reach(shared).await?;
            }
        } else if probe || self.unsure.load(Relaxed) {
            self.search.join(Box::pin(self.find_writer(shared))).await?;
        }
        Ok(self.get(self.current.load(Relaxed)))
    }

    /// Draws the consequences of a failed attempt or question.
    pub(crate) async fn note_fault(&self, shared: &Shared, index: usize, fault: &Fault) {
        let node = self.get(index);
        let read_only = fault.what == What::NodeReadOnly;
        if read_only || (fault.what != What::Queued && shared.class_of(fault) == Class::Transient) {
            self.unsure.fetch_or(index == self.current.load(Relaxed), Relaxed);
        }
        let setup = matches!(fault.blame, Some((FailureKind::Setup, _)));
        if setup || read_only || fault.what == What::TokenExpired {
            node.forget_look();
        }
        if read_only {
            node.evict().await;
        }
    }

    async fn find_writer(&self, shared: &Shared) -> Result<(), Fault> {
        let before = self.current.load(Relaxed);
        let mut untried = self.all.iter().cycle().skip(before).take(self.all.len());
        let mut trying = FuturesUnordered::new();
        let mut worst = None;
        let found = loop {
            trying.extend(untried.next().map(|node| node.check_writable(shared)));
            match timeout(HEAD_START, trying.next()).await {
                Ok(Some(Ok(index))) => break index,
                // One node that may come back is a reason to retry, whatever the others say.
                Ok(Some(Err(fault))) => {
                    worst = worst.filter(|f| shared.class_of(f).is_retried()).or(Some(fault));
                }
                Ok(None) => return Err(worst.unwrap_or(Fault::new(What::Lost))),
                Err(_) => {}
            }
        };
        self.current.store(found, Relaxed);
        self.unsure.store(false, Relaxed);
        if found != before {
            shared.telemetry.moved_to(found);
            self.get(before).evict().await;
        }
        Ok(())
    }
}

impl Node {
    async fn check_writable(&self, shared: &Shared) -> Result<usize, Fault> {
        match self.side_of_its_own(shared).await?.accepts_writes().await? {
            true => Ok(self.index),
            false => Err(Fault::new(What::NodeReadOnly)),
        }
    }
}

/// Ask outside a transaction.
pub(crate) async fn accepts_writes(sql: &mut dyn Sql) -> Result<bool, Fault> {
    let answer = sql.text(&format!("SELECT {ACCEPTS_WRITES}::text"), &[]).await?;
    Ok(answer.as_deref() == Some("true"))
}
