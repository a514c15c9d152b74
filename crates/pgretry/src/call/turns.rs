//! Calls that share a name take turns while they conflict.
//!
//! A gate admits attempts oldest call first. Its width shrinks with each conflict and grows with
//! each success, so without conflicts nobody waits. A call that keeps losing shares the gate with
//! fewer and fewer others, until it runs alone.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

use crate::lock;

/// These settle where about one attempt in eight conflicts.
const SHRINK: f64 = 0.87;
const GROW: f64 = 1.02;
const WIDEST: f64 = 65_536.0;
/// Conflicts that a call may lose before each further one halves the width it accepts.
const TOLERATED: u32 = 1;
/// A gate that nobody leaves for this long admits one more. Its holders may be waiting for a lock
/// that a waiter holds elsewhere, so this rules out a deadlock.
const STALL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Turns(Mutex<HashMap<&'static str, Arc<Mutex<Gate>>>>);

/// Orders waiters by the start of their calls.
type Place = (Instant, u64);

struct Gate {
    width: f64,
    /// Each running attempt, and the most attempts that may run beside it, itself included.
    running: HashMap<Place, usize>,
    waiting: BTreeMap<Place, Waiter>,
    moved: Instant,
    issued: u64,
}

struct Waiter {
    conflicts: u32,
    wake: oneshot::Sender<()>,
}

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
        let (wake, mut woken) = oneshot::channel();
        let place = lock(&gate).join(call_started, Waiter { conflicts, wake });
        let turn = Turn { gate, place, conflicted: None };
        let joined = Instant::now();
        while timeout(STALL.min(patience), &mut woken).await.is_err() {
            let mut gate = lock(&turn.gate);
            if gate.moved.elapsed() >= STALL {
                let first = gate.waiting.keys().next().copied();
                gate.start(first.unwrap_or(place));
            }
            if joined.elapsed() >= patience {
                gate.start(place);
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
        let mut gate = lock(&self.gate);
        match self.conflicted {
            Some(true) => {
                gate.width = (gate.width.min(gate.running.len() as f64) * SHRINK).max(1.0)
            }
            Some(false) => gate.width = (gate.width * GROW).min(WIDEST),
            None => {}
        }
        gate.waiting.remove(&self.place);
        gate.running.remove(&self.place);
        gate.admit();
    }
}

impl Default for Gate {
    fn default() -> Self {
        Self {
            width: WIDEST,
            running: HashMap::new(),
            waiting: BTreeMap::new(),
            moved: Instant::now(),
            issued: 0,
        }
    }
}

impl Gate {
    fn join(&mut self, call_started: Instant, waiter: Waiter) -> Place {
        self.issued += 1;
        let place = (call_started, self.issued);
        self.waiting.insert(place, waiter);
        self.admit();
        place
    }

    fn admit(&mut self) {
        while let Some((&place, waiter)) = self.waiting.first_key_value() {
            let room = self.room_for(waiter.conflicts).min(self.width as usize);
            if self.running.len() >= self.running.values().copied().fold(room, usize::min) {
                return;
            }
            self.start(place);
        }
    }

    fn room_for(&self, conflicts: u32) -> usize {
        match conflicts.saturating_sub(TOLERATED) {
            0 => usize::MAX,
            halvings => (self.width.min(64.0) as usize).checked_shr(halvings).unwrap_or(0).max(1),
        }
    }

    fn start(&mut self, place: Place) {
        if let Some(waiter) = self.waiting.remove(&place) {
            self.running.insert(place, self.room_for(waiter.conflicts));
            self.moved = Instant::now();
            // A waiter that has gone gives the place up when its turn is dropped.
            let _ = waiter.wake.send(());
        }
    }
}
