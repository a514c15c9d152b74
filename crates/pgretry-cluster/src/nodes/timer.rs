//! Keeping time limits free of system calls.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::plumbing::spawn;

/// Shorter than the usual limit of any step.
const PERIOD_MILLIS: u64 = 200;

/// Tokio wakes its I/O driver for each timer that is due before all others, which with few callers
/// is the limit of every step. This timer is due before those, and only runs while calls are made.
#[derive(Default)]
pub(super) struct EarlyTimer {
    due_millis: AtomicU64,
}

impl EarlyTimer {
    pub(super) fn keep_running(&self, now: Duration) {
        let now = u64::try_from(now.as_millis()).unwrap_or_default();
        if now >= self.due_millis.load(Relaxed) {
            self.due_millis.store(now.saturating_add(PERIOD_MILLIS), Relaxed);
            spawn(tokio::time::sleep(Duration::from_millis(PERIOD_MILLIS)));
        }
    }
}
