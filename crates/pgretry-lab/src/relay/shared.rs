//! What a relay and its connections have in common.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;

use super::disguise::Disguise;
use super::fault::FaultEvent;
use super::plan::{Firing, Injection};
use super::request::Request;
use crate::support::lock;

type Callback = Arc<dyn Fn(&FaultEvent) + Send + Sync>;

/// A server, and the way to it.
#[derive(Default)]
pub(super) struct Target {
    pub(super) address: (String, u16),
    pub(super) is_silent: watch::Sender<bool>,
}

impl Target {
    pub(super) fn at(address: (String, u16)) -> Arc<Self> {
        Arc::new(Self { address, ..Self::default() })
    }

    /// Runs `connection`, except while the way is silent.
    pub(super) async fn carry(&self, connection: impl Future) {
        let mut connection = std::pin::pin!(connection);
        let mut silence = self.is_silent.subscribe();
        loop {
            let is_silent = *silence.borrow_and_update();
            tokio::select! {
                biased;
                _ = silence.changed() => {}
                _ = &mut connection, if !is_silent => return,
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Shared {
    /// For new connections.
    pub(super) target: Mutex<Arc<Target>>,
    pub(super) disguise: Disguise,
    pub(super) injections: Mutex<Vec<Injection>>,
    pub(super) on_fault: Mutex<Option<Callback>>,
    pub(super) statements: Mutex<Option<Vec<String>>>,
    pub(super) latency: Mutex<Duration>,
    pub(super) down: AtomicBool,
    pub(super) connections: AtomicU64,
    pub(super) round_trips: AtomicU64,
    /// Each open connection has a receiver, and ends when it hears from this.
    pub(super) cut: watch::Sender<()>,
}

impl Shared {
    pub(super) fn latency(&self) -> Duration {
        *lock(&self.latency)
    }

    pub(super) fn count_connection(&self) -> u64 {
        self.connections.fetch_add(1, Relaxed) + 1
    }

    pub(super) fn record(&self, request: &Request) {
        if let Some(statements) = &mut *lock(&self.statements) {
            statements.extend(request.sql.iter().map(|sql| sql.to_string()));
        }
    }

    /// The fault of the oldest plan that fires at this request.
    pub(super) fn fault_for(&self, request: &Request, connection: u64) -> Option<Firing> {
        let mut firing = None;
        lock(&self.injections).retain(|injection| {
            let offered = injection.offer(|point| request.matches(point), firing.is_some());
            firing = firing.take().or(offered);
            !injection.is_spent()
        });
        let firing = firing?;
        let callback = lock(&self.on_fault).clone();
        if let Some(callback) = callback {
            let (point, fault) = (firing.point.clone(), firing.fault.clone());
            callback(&FaultEvent { connection, point, fault, sql: request.sql.join("; ") });
        }
        Some(firing)
    }
}
