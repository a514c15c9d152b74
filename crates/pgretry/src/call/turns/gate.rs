//! Which of one name's attempts may run.
//!
//! The gate admits the oldest call first. Its width shrinks with each conflict and grows with each
//! success, so without conflicts nobody waits. A call that keeps losing shares the gate with fewer
//! and fewer others, until it runs alone.

use std::collections::{BTreeMap, BTreeSet};

use tokio::sync::oneshot;
use tokio::time::Instant;

/// These settle where about two attempts in five conflict. A stricter gate leaves the server idle.
const SHRINK: f64 = 0.95;
const GROW: f64 = 1.04;
const WIDEST: f64 = 65_536.0;
/// Conflicts that a call may lose before each further one halves the width it accepts.
const TOLERATED: u32 = 3;
/// Halving starts from here at most, so that a call runs alone after seven conflicts.
const WIDEST_FOR_A_LOSER: f64 = 16.0;

/// Orders waiters by the start of their calls.
pub(super) type Place = (Instant, u64);

pub(super) struct Gate {
    width: f64,
    running: BTreeSet<Place>,
    /// The repeat losers among those, and how many may run while each does, itself included.
    losers: BTreeMap<Place, usize>,
    waiting: BTreeMap<Place, Waiter>,
    /// When an attempt last started.
    pub(super) moved: Instant,
    issued: u64,
}

struct Waiter {
    conflicts: u32,
    wake: oneshot::Sender<()>,
}

impl Default for Gate {
    fn default() -> Self {
        Self {
            width: WIDEST,
            running: BTreeSet::new(),
            losers: BTreeMap::new(),
            waiting: BTreeMap::new(),
            moved: Instant::now(),
            issued: 0,
        }
    }
}

impl Gate {
    /// The receiver is woken when the attempt may start.
    pub(super) fn join(
        &mut self,
        called: Instant,
        conflicts: u32,
    ) -> (Place, oneshot::Receiver<()>) {
        let (wake, woken) = oneshot::channel();
        self.issued += 1;
        let place = (called, self.issued);
        self.waiting.insert(place, Waiter { conflicts, wake });
        self.admit();
        (place, woken)
    }

    /// `conflicted` is `None` if the attempt was given up.
    pub(super) fn leave(&mut self, place: Place, conflicted: Option<bool>) {
        self.width = match conflicted {
            Some(true) => (self.width.min(self.running.len() as f64) * SHRINK).max(1.0),
            Some(false) => (self.width * GROW).min(WIDEST),
            None => self.width,
        };
        self.waiting.remove(&place);
        self.running.remove(&place);
        self.losers.remove(&place);
        self.admit();
    }

    pub(super) fn first_waiting(&self) -> Option<Place> {
        self.waiting.keys().next().copied()
    }

    /// Lets a waiter in, whatever the width.
    pub(super) fn start(&mut self, place: Place) {
        if let Some(waiter) = self.waiting.remove(&place) {
            self.running.insert(place);
            self.losers.extend(self.room_for_loser(waiter.conflicts).map(|room| (place, room)));
            self.moved = Instant::now();
            // A waiter that has gone gives the place up when its turn is dropped.
            let _ = waiter.wake.send(());
        }
    }

    fn admit(&mut self) {
        while let Some((&place, waiter)) = self.waiting.first_key_value() {
            let limits = self.losers.values().copied().chain(self.room_for_loser(waiter.conflicts));
            if self.running.len() >= limits.fold(self.width as usize, usize::min) {
                return;
            }
            self.start(place);
        }
    }

    fn room_for_loser(&self, conflicts: u32) -> Option<usize> {
        let halvings = conflicts.checked_sub(TOLERATED).filter(|&halvings| halvings > 0)?;
        let width = self.width.min(WIDEST_FOR_A_LOSER) as usize;
        Some(width.checked_shr(halvings).unwrap_or(0).max(1))
    }
}
