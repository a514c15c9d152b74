//! Hands out the payments, and keeps what was reported for each.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use indicatif::ProgressBar;
use pgretry::Outcome;
use tokio::sync::watch;

pub(super) struct Queue {
    payments: u32,
    next: AtomicU32,
    finished: watch::Sender<u32>,
    /// Payments from this one on wait, so that a fast loop cannot outrun its kills.
    limit: watch::Sender<u32>,
    outage: watch::Sender<bool>,
    reports: Mutex<Vec<Outcome>>,
    bar: ProgressBar,
}

impl Queue {
    pub(super) fn new(payments: u32, bar: ProgressBar) -> Self {
        Self {
            payments,
            next: AtomicU32::new(0),
            finished: watch::Sender::new(0),
            limit: watch::Sender::new(0),
            outage: watch::Sender::new(false),
            reports: Mutex::new(vec![Outcome::Unknown; payments as usize]),
            bar,
        }
    }

    pub(super) async fn take(&self) -> Option<u32> {
        let payment = Some(self.next.fetch_add(1, Relaxed)).filter(|next| *next < self.payments)?;
        until(&self.limit, |limit| payment < *limit).await;
        Some(payment)
    }

    /// After a failure this waits for the end of an outage. A loop that does not retry would
    /// otherwise fail all its remaining payments in the first one.
    pub(super) async fn report(&self, payment: u32, outcome: Outcome) {
        self.reports.lock().unwrap_or_else(PoisonError::into_inner)[payment as usize] = outcome;
        self.finished.send_modify(|finished| *finished += 1);
        self.bar.inc(1);
        if outcome != Outcome::Committed {
            until(&self.outage, |outage| !outage).await;
        }
    }

    pub(super) fn allow(&self, payments: u32) {
        self.limit.send_replace(payments);
    }

    pub(super) fn set_outage(&self, outage: bool) {
        self.outage.send_replace(outage);
    }

    pub(super) async fn until_finished(&self, payments: u32) {
        until(&self.finished, |finished| *finished >= payments).await;
    }

    /// Returns once no more than `held` of the allowed payments are unfinished.
    pub(super) async fn until_dry(&self, held: u32) {
        let limit = *self.limit.borrow();
        self.until_finished(limit.saturating_sub(held)).await;
    }

    pub(super) fn take_reports(&self) -> Vec<Outcome> {
        std::mem::take(&mut self.reports.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

async fn until<T>(value: &watch::Sender<T>, condition: impl FnMut(&T) -> bool) {
    // This fails only without a sender, and we hold one.
    drop(value.subscribe().wait_for(condition).await);
}
