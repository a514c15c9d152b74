//! When a fault fires, and the handle to follow it by.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use tokio::sync::watch;

use super::fault::{Fault, Point, ServerError};
use crate::support::lock;

/// A fault and when to inject it. By default it fires once, at the first match.
///
/// ```
/// use std::time::Duration;
/// use pgretry_lab::{Fault, Plan, Point};
///
/// let third_commit = Plan::new(Point::Commit, Fault::CutAfter).skip(2);
/// let one_in_twenty = Plan::mix(Point::Commit, [Fault::CutAfter, Fault::DeliverLate], 7)
///     .chance(0.05, 7)
///     .hold(Duration::from_millis(50));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Plan {
    pub(super) point: Point,
    faults: Vec<Fault>,
    choice: Rng,
    skip: u64,
    times: Option<u64>,
    chance: Option<(f64, Rng)>,
    hold: Option<Duration>,
}

impl Plan {
    /// Injects `fault` at `point`.
    pub fn new(point: Point, fault: Fault) -> Self {
        Self::mix(point, [fault], 0)
    }

    /// Each time it fires, injects one of `faults`, drawn evenly. List one twice to double its
    /// share. An empty mix never fires.
    pub fn mix(point: Point, faults: impl IntoIterator<Item = Fault>, seed: u64) -> Self {
        // Forked, so that giving `chance` the same seed does not tie the two draws together.
        let choice = Rng::with_seed(seed).fork();
        let faults = faults.into_iter().collect();
        Self { point, faults, choice, skip: 0, times: None, chance: None, hold: None }
    }

    /// Lets the first `n` matches pass.
    pub fn skip(mut self, n: u64) -> Self {
        self.skip = n;
        self
    }

    /// Fires at most `n` times.
    pub fn times(mut self, n: u64) -> Self {
        self.times = Some(n);
        self
    }

    /// Fires until it is cancelled.
    pub fn always(self) -> Self {
        self.times(u64::MAX)
    }

    /// Fires at each match with this probability, without end unless [`times`](Self::times) is set.
    /// The same seed picks the same matches, counted in order of arrival.
    pub fn chance(mut self, probability: f64, seed: u64) -> Self {
        self.chance = Some((probability, Rng::with_seed(seed)));
        self
    }

    /// Ends each strand or silence, and delivers each late request, after this long.
    pub fn hold(mut self, time: Duration) -> Self {
        self.hold = Some(time);
        self
    }

    fn limit(&self) -> u64 {
        self.times.unwrap_or(if self.chance.is_some() { u64::MAX } else { 1 })
    }
}

/// A plan at work in a relay. Dropping the handle changes nothing.
#[derive(Clone, Debug)]
pub struct Injection(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    state: Mutex<State>,
    took_effect: watch::Sender<bool>,
}

#[derive(Debug)]
struct State {
    plan: Plan,
    fired: u64,
    late_errors: Vec<String>,
    /// Each held connection has a receiver, and drops it when it has ended.
    release: watch::Sender<()>,
}

impl Injection {
    pub(super) fn new(plan: Plan) -> Self {
        let state =
            State { plan, fired: 0, late_errors: Vec::new(), release: watch::Sender::new(()) };
        Self(Arc::new(Inner { state: Mutex::new(state), took_effect: watch::Sender::new(false) }))
    }

    /// How many requests it has hit.
    pub fn fired(&self) -> u64 {
        lock(&self.0.state).fired
    }

    /// Waits, without a time limit, until it has fired once; for the `After` faults, until the
    /// server has also answered or closed.
    pub async fn wait(&self) {
        let _ = self.0.took_effect.subscribe().wait_for(|&done| done).await;
    }

    /// Ends the present strands and silences, and delivers the late requests. Returns once the
    /// server has answered these and closed the sessions.
    pub async fn release(&self) {
        let held = std::mem::replace(&mut lock(&self.0.state).release, watch::Sender::new(()));
        held.send_replace(());
        held.closed().await;
    }

    /// The SQLSTATEs of the errors that the server gave to late requests.
    pub fn late_errors(&self) -> Vec<String> {
        lock(&self.0.state).late_errors.clone()
    }

    /// Stops it from firing again. What it holds stays held.
    pub fn cancel(&self) {
        lock(&self.0.state).plan.times = Some(0);
    }

    pub(super) fn is_spent(&self) -> bool {
        let state = lock(&self.0.state);
        state.fired >= state.plan.limit()
    }

    /// Shows it a request. One that another plan has `taken` still counts towards `skip`.
    pub(super) fn offer(&self, matches: impl Fn(&Point) -> bool, taken: bool) -> Option<Firing> {
        let State { plan, fired, release, .. } = &mut *lock(&self.0.state);
        if *fired >= plan.limit() || !matches(&plan.point) {
            return None;
        }
        if plan.skip > 0 {
            plan.skip -= 1;
            return None;
        }
        let drawn = plan.chance.as_mut().is_none_or(|(chance, rng)| rng.f64() < *chance);
        if taken || !drawn {
            return None;
        }
        let fault = plan.choice.choice(&plan.faults)?.clone();
        *fired += 1;
        let holds = matches!(
            fault,
            Fault::Strand | Fault::DeliverLate | Fault::Silence | Fault::SilenceAfter
        );
        Some(Firing {
            point: plan.point.clone(),
            fault,
            hold: plan.hold,
            release: holds.then(|| release.subscribe()),
            injection: self.clone(),
        })
    }
}

/// One fault on one connection.
pub(super) struct Firing {
    pub(super) point: Point,
    pub(super) fault: Fault,
    hold: Option<Duration>,
    release: Option<watch::Receiver<()>>,
    injection: Injection,
}

impl Firing {
    pub(super) fn took_effect(&self) {
        self.injection.0.took_effect.send_replace(true);
    }

    pub(super) fn late_error(&self, error: Option<ServerError>) {
        lock(&self.injection.0.state)
            .late_errors
            .extend(error.map(|error| error.code().to_owned()));
    }

    /// Ends when the test releases the connection, or the hold time is over.
    pub(super) fn released(&self) -> impl Future<Output = ()> + use<> {
        let (release, hold) = (self.release.clone(), self.hold.unwrap_or(Duration::MAX));
        async move {
            if let Some(mut release) = release {
                let _ = tokio::time::timeout(hold, release.changed()).await;
            }
        }
    }
}

impl Drop for Firing {
    fn drop(&mut self) {
        // The connection may have been cut in the middle of the fault.
        self.took_effect();
    }
}
