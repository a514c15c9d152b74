//! What all calls to one cluster share, whatever their database and role.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use pgretry_core::settling::MAX_TICKETS;
use pgretry_core::{Breaker, BreakerState, Class, Engine, Health, Limits, Policy, Verdict};
use tokio::time::Instant;

use super::outages::Outages;
use super::settler::Settler;
use super::turns::Turns;
use crate::error::Fault;
use crate::plumbing::lock;
use crate::settings::ClusterConfig;
use crate::telemetry::Telemetry;

pub struct Cluster {
    pub policy: Policy,
    pub limits: Limits,
    pub config: ClusterConfig,
    pub telemetry: Arc<Telemetry>,
    pub settler: Arc<Settler>,
    /// For each node.
    pub outages: Vec<Outages>,
    pub turns: Turns,
    pub(super) writer: Mutex<Writer>,
    nodes: Vec<Mutex<Health>>,
    breaker: Mutex<Breaker>,
    origin: Instant,
}

/// The node that takes the calls.
#[derive(Clone, Copy, Default)]
pub(super) struct Writer {
    pub(super) node: usize,
    /// When a search last found one.
    pub(super) found: Option<Instant>,
    /// It has failed since.
    pub(super) failed: bool,
}

impl Cluster {
    pub fn new(nodes: usize, policy: Policy, config: ClusterConfig, telemetry: Telemetry) -> Self {
        let telemetry = Arc::new(telemetry);
        let max_tickets = config.max_tickets;
        let outages = |node| Outages::new(node, config.addresses.get(&node).cloned());
        Self {
            settler: Settler::new(telemetry.clone(), max_tickets.unwrap_or(MAX_TICKETS)).into(),
            outages: (0..nodes).map(outages).collect(),
            limits: policy.limits(),
            breaker: Mutex::new(Breaker::new(&policy)),
            policy,
            config,
            telemetry,
            turns: Turns::default(),
            writer: Mutex::default(),
            nodes: (0..nodes).map(|_| Mutex::default()).collect(),
            origin: Instant::now(),
        }
    }

    pub(super) fn health(&self, node: usize) -> MutexGuard<'_, Health> {
        lock(&self.nodes[node])
    }

    pub fn address(&self, node: usize) -> Option<&str> {
        self.outages[node].address.as_deref()
    }

    /// Each node's address and latest error, or else `otherwise`.
    pub fn describe_nodes(&self, otherwise: &str) -> String {
        let nodes = self.outages.iter().map(|node| {
            let why = node.latest_error().unwrap_or_else(|| otherwise.to_owned());
            format!("{}: {why}", node.address.as_deref().unwrap_or_default())
        });
        nodes.collect::<Vec<_>>().join("; ")
    }

    /// The time as the core counts it.
    pub fn now(&self) -> Duration {
        self.origin.elapsed()
    }

    pub fn breaker_state(&self) -> BreakerState {
        lock(&self.breaker).state(self.now())
    }

    /// Takes a step that may change the breaker, and reports the change.
    pub fn with_breaker<T>(&self, step: impl FnOnce(Duration, &mut Breaker) -> T) -> T {
        let (result, change) = {
            let mut breaker = lock(&self.breaker);
            (step(self.now(), &mut breaker), breaker.take_change())
        };
        if let Some(state) = change {
            self.telemetry.breaker_changed(state);
        }
        result
    }

    /// Judges a fault for its rule, its class and its connection, none of which depends on the engine.
    pub fn judge(&self, fault: &Fault) -> Verdict<'_> {
        self.policy.judge(fault.cause(), Engine::Postgres)
    }

    pub fn class_of(&self, fault: &Fault) -> Class {
        self.judge(fault).class()
    }
}
