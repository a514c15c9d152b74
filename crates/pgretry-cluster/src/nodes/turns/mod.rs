//! Calls that share a name take turns while they conflict.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pgretry_core::gate::{Gate, Place, STALL};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

use crate::plumbing::lock;

type SharedGate = Arc<Mutex<Gate<oneshot::Sender<()>>>>;

pub struct Turns {
    gates: Mutex<HashMap<&'static str, SharedGate>>,
    origin: Instant,
}

/// A place at a gate, waiting or running. Dropping it gives the place up.
pub struct Turn {
    gate: SharedGate,
    origin: Instant,
    place: Place,
    conflicted: Option<bool>,
}

impl Default for Turns {
    fn default() -> Self {
        Self { gates: Mutex::default(), origin: Instant::now() }
    }
}

impl Turns {
    /// Waits for a turn, but no longer than `max_wait`.
    pub async fn take(
        &self,
        name: &'static str,
        call_started: Instant,
        conflicts: u32,
        max_wait: Duration,
    ) -> Turn {
        let gate = lock(&self.gates).entry(name).or_default().clone();
        let origin = self.origin;
        let (signal, mut woken) = oneshot::channel();
        let place = lock(&gate).join(call_started - origin, conflicts, signal, origin.elapsed());
        let turn = Turn { gate, origin, place, conflicted: None };
        let joined = Instant::now();
        let left = || max_wait.saturating_sub(joined.elapsed());
        while timeout(STALL.min(left()), &mut woken).await.is_err() {
            if left().is_zero() {
                lock(&turn.gate).start(place, origin.elapsed())
            } else {
                lock(&turn.gate).end_stall(origin.elapsed())
            }
        }
        turn
    }
}

impl Turn {
    pub fn end(mut self, conflicted: bool) {
        self.conflicted = Some(conflicted);
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        lock(&self.gate).leave(self.place, self.conflicted, self.origin.elapsed());
    }
}

#[cfg(test)]
mod tests;
