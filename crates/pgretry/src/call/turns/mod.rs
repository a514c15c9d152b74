//! Calls that share a name take turns while they conflict.

mod gate;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, timeout};

use self::gate::{Gate, Place};
use crate::lock;

/// A gate that has admitted nobody for this long admits one more. Its holders may be waiting for a
/// lock that a waiter holds elsewhere, so this rules out a deadlock.
const STALL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Turns(Mutex<HashMap<&'static str, Arc<Mutex<Gate>>>>);

/// A place at a gate, waiting or running. Dropping it gives the place up.
pub(crate) struct Turn {
    gate: Arc<Mutex<Gate>>,
    place: Place,
    conflicted: Option<bool>,
}

impl Turns {
    /// Waits for a turn, but no longer than `patience`.
    pub(crate) async fn take(
        &self,
        name: &'static str,
        call_started: Instant,
        conflicts: u32,
        patience: Duration,
    ) -> Turn {
        let gate = lock(&self.0).entry(name).or_default().clone();
        let (place, mut woken) = lock(&gate).join(call_started, conflicts);
        let turn = Turn { gate, place, conflicted: None };
        let joined = Instant::now();
        let left = || patience.saturating_sub(joined.elapsed());
        while timeout(STALL.min(left()), &mut woken).await.is_err() {
            let mut gate = lock(&turn.gate);
            if left().is_zero() {
                gate.start(place);
            } else if gate.moved.elapsed() >= STALL
                && let Some(first) = gate.first_waiting()
            {
                gate.start(first);
            }
        }
        turn
    }
}

impl Turn {
    pub(crate) fn end(mut self, conflicted: bool) {
        self.conflicted = Some(conflicted);
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        lock(&self.gate).leave(self.place, self.conflicted);
    }
}
