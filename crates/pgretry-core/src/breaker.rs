use std::time::Duration;

use crate::policy::Policy;

/// The rolling window moves in this many steps.
const SLICES: usize = 10;
/// For this long after a writer is found, a failure is put down to the node that it has replaced.
const CHANGEOVER: Duration = Duration::from_secs(1);
/// The open period that follows a probe which fails in that time.
const CHANGEOVER_OPEN_FOR: Duration = Duration::from_millis(100);
/// Calls that have waited for the cluster return this far apart, and all within [`RETURN_SPREAD`].
const RETURN_GAP: Duration = Duration::from_millis(4);
const RETURN_SPREAD: Duration = Duration::from_millis(400);

/// Whether calls are reaching the database.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BreakerState {
    /// Calls go through.
    Closed,
    /// New calls fail at once.
    Open {
        /// How long until a probe is let through.
        retry_after: Duration,
    },
    /// The open period is over, and one call at a time may probe the database.
    HalfOpen,
}

impl BreakerState {
    /// The name used in logs and metrics: `closed`, `open` or `half_open`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Closed => "closed",
            Self::Open { .. } => "open",
            Self::HalfOpen => "half_open",
        }
    }
}

/// The circuit breaker that the calls to one cluster share. A [`Call`](crate::Call) drives it.
///
/// The calls that share it must count time from the same origin. Between threads, keep it in a
/// mutex and read the clock inside the lock, so that its time never runs backwards.
#[derive(Clone, Debug)]
pub struct Breaker {
    threshold: f64,
    min_attempts: u32,
    slice_length: Duration,
    open_for: Duration,
    slices: [Slice; SLICES],
    state: Circuit,
    /// Rises at each opening and closing, so that late news from an earlier period is ignored.
    period: u64,
    probes: u64,
    change: Option<BreakerState>,
    probes_early: bool,
    /// How often a writer has been found.
    writers: u64,
    changeover_ends: Duration,
    next_return: Duration,
}

#[derive(Clone, Copy, Debug, Default)]
struct Slice {
    number: u128,
    attempts: u64,
    failures: u64,
}

#[derive(Clone, Copy, Debug)]
enum Circuit {
    Closed,
    Open {
        until: Duration,
    },
    /// The slot is leased, so a probe that hangs cannot keep it.
    HalfOpen {
        leased_until: Duration,
    },
}

/// Leave to make one attempt.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pass {
    period: u64,
    pub(crate) probe: Option<u64>,
}

/// What an attempt showed about the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HealthSignal {
    Answering,
    Failing,
    NotShown,
}

impl Breaker {
    /// A closed breaker with the policy's settings.
    pub fn new(policy: &Policy) -> Self {
        let settings = &policy.settings;
        Self {
            threshold: settings.breaker_threshold,
            min_attempts: settings.breaker_min_attempts,
            slice_length: settings.breaker_window / SLICES as u32,
            open_for: settings.breaker_open_for,
            slices: Default::default(),
            state: Circuit::Closed,
            period: 0,
            probes: 0,
            change: None,
            probes_early: settings.breaker_early_probe,
            writers: 0,
            changeover_ends: Duration::ZERO,
            next_return: Duration::ZERO,
        }
    }

    /// Takes another policy's settings. It keeps its state, and counts anew.
    pub fn use_policy(&mut self, policy: &Policy) {
        let Self { threshold, min_attempts, slice_length, open_for, slices, probes_early, .. } =
            Self::new(policy);
        *self =
            Self { threshold, min_attempts, slice_length, open_for, slices, probes_early, ..*self };
    }

    /// Reports a writer that is new, or back. This ends the open period, if the policy allows, and
    /// the backoff of each call that is next asked for its step.
    pub fn writer_found(&mut self, now: Duration) {
        self.writers += 1;
        self.changeover_ends = now.saturating_add(CHANGEOVER);
        self.slices = Default::default();
        if let Circuit::Open { until } = &mut self.state
            && self.probes_early
        {
            *until = now.min(*until);
        }
    }

    /// Reports that the probe has logged in to the writer. If that was only just found, the login
    /// is proof enough, and nobody need wait for the probe's work, which may be slow.
    pub fn probe_connected(&mut self, now: Duration) {
        if matches!(self.state, Circuit::HalfOpen { .. }) && self.may_hurry(now) {
            self.enter(Circuit::Closed, now);
        }
    }

    /// Whether only time, and no news of a writer, lets a call through.
    pub fn sits_out(&self, now: Duration) -> bool {
        !self.probes_early && self.state(now) != BreakerState::Closed
    }

    pub(crate) fn writers_found(&self) -> u64 {
        self.writers
    }

    pub(crate) fn is_changing_over(&self, now: Duration) -> bool {
        now < self.changeover_ends
    }

    fn may_hurry(&self, now: Duration) -> bool {
        self.probes_early && self.is_changing_over(now)
    }

    /// How much longer a call that has waited for the cluster stays away, for a `random` in `0..1`.
    pub(crate) fn book_return(&mut self, now: Duration, random: f64) -> Duration {
        let pause = self.next_return.saturating_sub(now);
        if pause >= RETURN_SPREAD {
            return RETURN_SPREAD.mul_f64(random);
        }
        self.next_return = now.saturating_add(pause + RETURN_GAP);
        pause
    }

    /// The state at `now`.
    pub fn state(&self, now: Duration) -> BreakerState {
        match self.state {
            Circuit::Closed => BreakerState::Closed,
            Circuit::Open { until } if now < until => {
                BreakerState::Open { retry_after: until - now }
            }
            Circuit::Open { .. } | Circuit::HalfOpen { .. } => BreakerState::HalfOpen,
        }
    }

    /// The latest change of state, once. Ask after each step of a call to report every change.
    pub fn take_change(&mut self) -> Option<BreakerState> {
        self.change.take()
    }

    /// Counts work that has succeeded with no [`Call`](crate::Call), as most of a proxy's does. Only a
    /// closed breaker hears of it.
    pub fn record_success(&mut self, now: Duration) {
        if let Circuit::Closed = self.state {
            self.count(false, now);
        }
    }

    /// A pass, or how long it may take until there is one.
    pub(crate) fn admit(&mut self, now: Duration) -> Result<Pass, Duration> {
        let probe = match self.state {
            Circuit::Closed => None,
            Circuit::Open { until } | Circuit::HalfOpen { leased_until: until } if now < until => {
                return Err(until - now);
            }
            Circuit::Open { .. } => {
                self.change = Some(BreakerState::HalfOpen);
                Some(self.lease(now))
            }
            Circuit::HalfOpen { .. } => Some(self.lease(now)),
        };
        Ok(Pass { period: self.period, probe })
    }

    pub(crate) fn record(&mut self, pass: Pass, health: HealthSignal, now: Duration) {
        if pass.period != self.period {
            return;
        }
        let holds_the_slot = pass.probe == Some(self.probes);
        match (pass.probe, health) {
            (None, HealthSignal::NotShown) => {}
            (None, HealthSignal::Failing) if self.is_changing_over(now) => {}
            (None, _) => self.count(health == HealthSignal::Failing, now),
            // Also past its lease: work that takes longer than the lease must be able to close it.
            (Some(_), HealthSignal::Answering) => self.enter(Circuit::Closed, now),
            (Some(_), HealthSignal::Failing) if holds_the_slot => self.open(now),
            (Some(_), HealthSignal::NotShown) if holds_the_slot => {
                self.state = Circuit::HalfOpen { leased_until: now };
            }
            (Some(_), _) => {}
        }
    }

    fn lease(&mut self, now: Duration) -> u64 {
        self.state = Circuit::HalfOpen { leased_until: now.saturating_add(self.open_for) };
        self.probes += 1;
        self.probes
    }

    fn count(&mut self, failed: bool, now: Duration) {
        let number = now.as_nanos() / self.slice_length.as_nanos();
        let slice = &mut self.slices[(number % SLICES as u128) as usize];
        if slice.number != number {
            *slice = Slice { number, ..Slice::default() };
        }
        slice.attempts += 1;
        if !failed {
            return;
        }
        slice.failures += 1;
        let recent = self.slices.iter().filter(|s| s.number + SLICES as u128 > number);
        let (attempts, failures) =
            recent.fold((0, 0), |(a, f), s| (a + s.attempts, f + s.failures));
        if attempts >= self.min_attempts.into()
            && failures as f64 / attempts as f64 >= self.threshold
        {
            self.open(now);
        }
    }

    fn open(&mut self, now: Duration) {
        let longest = if self.may_hurry(now) { CHANGEOVER_OPEN_FOR } else { Duration::MAX };
        self.enter(Circuit::Open { until: now.saturating_add(self.open_for.min(longest)) }, now);
    }

    fn enter(&mut self, state: Circuit, now: Duration) {
        self.state = state;
        self.period += 1;
        self.slices = Default::default();
        self.change = Some(self.state(now));
    }
}
