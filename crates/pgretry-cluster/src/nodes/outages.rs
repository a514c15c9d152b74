//! Whether one node can be reached, for the log and for errors. No decision rests on this.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use pgretry_core::notices::Outage;

use crate::error::Fault;
use crate::plumbing::lock;
use crate::settings::Reloadable;
use crate::telemetry::{Telemetry, connect_error};

pub(super) struct Outages {
    node: usize,
    /// `host:port`, if it is known.
    pub(super) address: Reloadable<Option<String>>,
    /// With the latest error, while it lasts.
    outage: Mutex<(Outage, Option<String>)>,
    /// Spares each call the lock.
    is_out: AtomicBool,
}

impl Outages {
    pub(super) fn new(node: usize, address: Option<String>) -> Self {
        Self {
            node,
            address: Reloadable::new(address),
            outage: Mutex::default(),
            is_out: AtomicBool::new(false),
        }
    }

    pub(super) fn assign(&self, address: String) {
        self.address.replace(Some(address));
        *lock(&self.outage) = Default::default();
    }

    pub(super) fn failed(&self, telemetry: &Telemetry, fault: &Fault, now: Duration) {
        let error = connect_error(fault);
        let mut outage = lock(&self.outage);
        self.is_out.store(true, Relaxed);
        outage.1 = Some(error.clone());
        let due = outage.0.failed(now);
        drop(outage);
        if let Some((failures, lasted)) = due {
            telemetry.node_is_away(self.node, self.address.as_deref(), &error, failures, lasted);
        }
    }

    pub(super) fn answered(&self, telemetry: &Telemetry, now: Duration) {
        if !self.is_out.load(Relaxed) {
            return;
        }
        let mut outage = lock(&self.outage);
        self.is_out.store(false, Relaxed);
        outage.1 = None;
        let due = outage.0.ended(now);
        drop(outage);
        if let Some(lasted) = due {
            telemetry.node_is_back(self.node, self.address.as_deref(), lasted);
        }
    }

    pub(super) fn latest_error(&self) -> Option<String> {
        lock(&self.outage).1.clone()
    }
}
