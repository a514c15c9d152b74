use std::time::Duration;

use crate::policy::Policy;

/// The rolling window moves in this many steps.
const SLICES: usize = 10;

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
        }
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
        self.enter(Circuit::Open { until: now.saturating_add(self.open_for) }, now);
    }

    fn enter(&mut self, state: Circuit, now: Duration) {
        self.state = state;
        self.period += 1;
        self.slices = Default::default();
        self.change = Some(self.state(now));
    }
}
