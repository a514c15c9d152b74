//! The state machine of one call.

use std::time::Duration;

use super::messages::{Attempt, AttemptFailure, Effect, Ending, Phase, Plan, Step, Stop};
use crate::breaker::{Breaker, BreakerState, HealthSignal, Pass};
use crate::outcome::{Answer, Outcome};
use crate::policy::Policy;
use crate::rules::{AtCommit, Class};

/// How often a call that waits for another's probe looks at the breaker. This costs no I/O.
const PROBE_POLL: Duration = Duration::from_millis(50);

/// The range of PostgreSQL's `lock_timeout`, without the zero that turns it off.
const MIN_LOCK_TIMEOUT: Duration = Duration::from_millis(1);
const MAX_LOCK_TIMEOUT: Duration = Duration::from_millis(i32::MAX as u64);

/// One call as a state machine without I/O.
///
/// Ask for the [next step](Call::next), carry it out, and report what happened. A report that
/// does not answer the current step is ignored. Dropping a call tells the breaker nothing, so
/// [abandon](Call::abandon) one that has not finished.
///
/// ```
/// use std::time::Duration;
/// use pgretry_core::*;
///
/// let policy = Policy::default();
/// let mut breaker = Breaker::new(&policy);
/// let now = Duration::ZERO;
/// let mut call = Call::new(&policy, Plan::new(Effect::AtMostOnce), now, 7);
///
/// // The link breaks during COMMIT, so the witness is asked before anything is re-run.
/// assert!(matches!(call.next(now, &mut breaker), Step::Attempt(_)));
/// let lost = policy.judge(Cause::ConnectionLost, Engine::Postgres);
/// call.failed(AttemptFailure::new(&lost, Phase::Commit).witnessed(true), now, &mut breaker);
/// assert!(matches!(call.next(now, &mut breaker), Step::Resolve { .. }));
///
/// call.answered(Answer::Final(Outcome::Committed), now);
/// assert_eq!(call.next(now, &mut breaker), Step::Finish(Ending::Committed));
/// ```
#[derive(Debug)]
pub struct Call<'p> {
    policy: &'p Policy,
    plan: Plan,
    window_closes: Duration,
    deadline: Option<Duration>,
    random: fastrand::Rng,
    state: CallState,
    attempts: u32,
    conflicts: u32,
    transients: u32,
    /// An attempt may have committed, and no witness has said otherwise.
    unsettled: bool,
    /// The latest attempt held the idempotency key, so nobody had committed it.
    held_key: bool,
    /// A connection was given up in mid-transaction, so its backend may still hold locks.
    left_orphan: bool,
    /// An attempt was in doubt whose witness may have missed its commit.
    may_be_missed: bool,
    stale_statement: bool,
    /// How many of the writers that have been found it knows of.
    writers_known: Option<u64>,
    /// It has waited for the cluster, as many others may have.
    is_returning: bool,
}

#[derive(Clone, Copy, Debug)]
enum CallState {
    Due { at: Duration },
    Attempting { pass: Option<Pass> },
    Resolving(Resolution),
    Finished(Ending),
}

#[derive(Clone, Copy, Debug)]
struct Resolution {
    /// The class of the error that caused the doubt; `None` if there is no work to re-run.
    class: Option<Class>,
    ask_at: Duration,
    ends: Duration,
    asked: u32,
}

impl<'p> Call<'p> {
    /// A call that starts at `now`. `seed` decides its jitter.
    pub fn new(policy: &'p Policy, mut plan: Plan, now: Duration, seed: u64) -> Self {
        let settings = &policy.settings;
        plan.attempt_timeout = plan.attempt_timeout.or(settings.attempt_timeout);
        let deadline = plan.deadline.or(settings.deadline);
        Self {
            policy,
            plan,
            window_closes: now.saturating_add(settings.retry_window),
            deadline: deadline.map(|after| now.saturating_add(after)),
            random: fastrand::Rng::with_seed(seed),
            state: CallState::Due { at: now },
            attempts: 0,
            conflicts: 0,
            transients: 0,
            unsettled: false,
            held_key: false,
            left_orphan: false,
            may_be_missed: false,
            stale_statement: false,
            writers_known: None,
            is_returning: false,
        }
    }

    /// A call that only settles an earlier commit. It never makes an attempt.
    ///
    /// A commit that did not happen ends it with [`Stop::NotRetryable`].
    pub fn settling(policy: &'p Policy, plan: Plan, now: Duration, seed: u64) -> Self {
        let mut call = Self::new(policy, plan, now, seed);
        call.unsettled = true;
        call.start_resolving(None, now);
        call
    }

    /// How many attempts have been started.
    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    /// When the retry window closes.
    pub fn window_closes(&self) -> Duration {
        self.window_closes
    }

    /// Counts work that was sent without asking as a new call's first attempt, as a proxy must for a
    /// session that has a connection. Only a closed breaker hears how that attempt ends.
    pub fn start_unasked(&mut self, now: Duration, breaker: &mut Breaker) {
        let is_closed = breaker.state(now) == BreakerState::Closed;
        let pass = is_closed.then(|| breaker.admit(now).ok()).flatten();
        self.attempts = 1;
        // The work may have been sent before the latest writer was found.
        self.writers_known =
            Some(breaker.writers_found().saturating_sub(breaker.is_changing_over(now).into()));
        self.state = CallState::Attempting { pass };
    }

    /// What to do at `now`.
    ///
    /// An attempt that was never reported may have committed, so asking again before reporting it
    /// ends the call with an unknown outcome. Ask again during a sleep if
    /// [a writer is found](Breaker::writer_found).
    pub fn next(&mut self, now: Duration, breaker: &mut Breaker) -> Step {
        self.hear_of_writer(now, breaker);
        match self.state {
            CallState::Finished(ending) => Step::Finish(ending),
            CallState::Due { at } if now < at => Step::Sleep(at - now),
            CallState::Due { .. } => self.start_attempt(now, breaker),
            CallState::Resolving(resolution) if now >= resolution.ends => {
                self.finish(Stop::Unresolved)
            }
            CallState::Resolving(Resolution { ask_at, .. }) if now < ask_at => {
                Step::Sleep(ask_at - now)
            }
            CallState::Resolving(resolution) => Step::Resolve { limit: resolution.ends - now },
            CallState::Attempting { .. } => {
                self.abandon(now, breaker);
                self.next(now, breaker)
            }
        }
    }

    /// Reports that the attempt committed.
    pub fn committed(&mut self, now: Duration, breaker: &mut Breaker) {
        if self.end_attempt(HealthSignal::Answering, now, breaker) {
            self.state = CallState::Finished(Ending::Committed);
        }
    }

    /// Reports that the attempt failed.
    pub fn failed(&mut self, failure: AttemptFailure, now: Duration, breaker: &mut Breaker) {
        let broke_in_work = failure.must_discard && failure.phase != Phase::Connect;
        // Work that breaks each connection that it gets says more of itself than of the cluster.
        let is_probe =
            matches!(self.state, CallState::Attempting { pass: Some(Pass { probe: Some(_), .. }) });
        let failure = failure.spares_breaker(broke_in_work && self.left_orphan && !is_probe);
        if !self.end_attempt(failure.health(), now, breaker) {
            return;
        }
        self.held_key = failure.held_key;
        self.left_orphan |= broke_in_work;
        let writes = self.plan.effect != Effect::ReadOnly;
        match (failure.phase, failure.at_commit) {
            (Phase::Commit, AtCommit::Committed) if writes => {
                let stop = Stop::NotRetryable;
                let outcome = Outcome::Committed;
                self.state = CallState::Finished(Ending::Failed { stop, outcome });
            }
            // The server says that it committed, though only a part of the work may have run.
            (Phase::Work, AtCommit::Committed) if writes => {
                self.unsettled = true;
                self.finish(Stop::Unresolved);
            }
            (Phase::Commit, AtCommit::InDoubt) if writes => {
                self.unsettled = true;
                if self.plan.effect == Effect::Idempotent {
                    self.retry(failure.class, now);
                } else if failure.witnessed {
                    self.may_be_missed |= failure.witness_may_miss;
                    self.start_resolving(Some(failure.class), now);
                } else {
                    self.finish(Stop::Unresolved);
                }
            }
            // Preparing it anew has not helped, and will not.
            _ if failure.stale_statement && self.stale_statement && failure.class.is_retried() => {
                self.finish(Stop::AttemptsExhausted);
            }
            _ => self.retry(failure.class, now),
        }
        self.stale_statement |= failure.stale_statement;
    }

    /// Reports what came of a [`Step::Resolve`].
    pub fn answered(&mut self, answer: Answer, now: Duration) {
        let CallState::Resolving(mut resolution) = self.state else {
            return;
        };
        match answer {
            Answer::Final(Outcome::Committed) => {
                self.state = CallState::Finished(Ending::Committed)
            }
            Answer::Final(Outcome::NotCommitted) => {
                self.unsettled = self.may_be_missed;
                self.retry(resolution.class.unwrap_or(Class::Permanent), now);
            }
            Answer::Final(Outcome::Unknown) => {
                self.finish(Stop::Unresolved);
            }
            Answer::Pending => {
                resolution.asked = resolution.asked.saturating_add(1);
                let pause = self.policy.transients().delay(resolution.asked, self.random.f64());
                resolution.ask_at = now.saturating_add(pause).min(resolution.ends);
                self.state = CallState::Resolving(resolution);
            }
        }
    }

    /// Reports that the caller has gone. This frees the breaker's probe slot if the call held it.
    pub fn abandon(&mut self, now: Duration, breaker: &mut Breaker) {
        self.stop(false, now, breaker);
    }

    /// Ends a call whose driver has its own answer. If an attempt is running, the breaker hears
    /// whether the cluster `has_answered` it.
    pub fn stop(&mut self, has_answered: bool, now: Duration, breaker: &mut Breaker) {
        let health = if has_answered { HealthSignal::Answering } else { HealthSignal::NotShown };
        if self.end_attempt(health, now, breaker) {
            self.unsettled |= self.plan.effect != Effect::ReadOnly;
        }
        if !matches!(self.state, CallState::Finished(_)) {
            self.finish(Stop::Unresolved);
        }
    }

    fn hear_of_writer(&mut self, now: Duration, breaker: &Breaker) {
        let found = breaker.writers_found();
        if self.writers_known.replace(found).is_none_or(|known| known == found) {
            return;
        }
        match &mut self.state {
            CallState::Due { at } => *at = now,
            CallState::Resolving(resolution) => resolution.ask_at = now,
            CallState::Attempting { .. } | CallState::Finished(_) => {}
        }
        self.is_returning = true;
    }

    fn start_attempt(&mut self, now: Duration, breaker: &mut Breaker) -> Step {
        if let Some(stop) = self.too_late(now) {
            // A sleep behind the breaker may overrun the window by a moment.
            let retry_after = match breaker.state(now) {
                _ if stop != Stop::WindowClosed || !self.is_returning => None,
                BreakerState::Closed => None,
                BreakerState::Open { retry_after } => Some(retry_after),
                BreakerState::HalfOpen => Some(PROBE_POLL),
            };
            return self
                .finish(retry_after.map_or(stop, |retry_after| Stop::BreakerOpen { retry_after }));
        }
        if std::mem::take(&mut self.is_returning) && breaker.state(now) == BreakerState::Closed {
            let pause = breaker.book_return(now, self.random.f64());
            let at = now.saturating_add(pause);
            if !pause.is_zero() && self.too_late(at).is_none() {
                self.state = CallState::Due { at };
                return Step::Sleep(pause);
            }
        }
        // The enclosing call has been admitted, and may be the probe.
        let pass = match (!self.plan.nested).then(|| breaker.admit(now)).transpose() {
            Ok(pass) => pass,
            Err(retry_after) => return self.wait_for_breaker(retry_after, now, breaker),
        };
        self.attempts = self.attempts.saturating_add(1);
        self.held_key = false;
        self.state = CallState::Attempting { pass };
        let until_deadline = self.deadline.map(|deadline| deadline - now);
        let lock_timeout = (self.window_closes - now).clamp(MIN_LOCK_TIMEOUT, MAX_LOCK_TIMEOUT);
        Step::Attempt(Attempt {
            number: self.attempts,
            conflicts: self.conflicts,
            probe: pass.is_some_and(|pass| pass.probe.is_some()),
            limit: [self.plan.attempt_timeout, until_deadline].into_iter().flatten().min(),
            lock_timeout: self.left_orphan.then_some(lock_timeout),
            fresh_statements: self.stale_statement,
        })
    }

    fn wait_for_breaker(
        &mut self,
        retry_after: Duration,
        now: Duration,
        breaker: &Breaker,
    ) -> Step {
        let pause = match breaker.state(now) {
            BreakerState::Open { .. } => retry_after,
            // The jitter keeps the waiting calls from returning all at once.
            _ => PROBE_POLL.mul_f64(1.0 + self.random.f64()).min(retry_after),
        };
        let at = now.saturating_add(pause);
        if self.attempts == 0 || self.too_late(at).is_some() {
            return self.finish(Stop::BreakerOpen { retry_after });
        }
        self.state = CallState::Due { at };
        self.is_returning = true;
        Step::Sleep(pause)
    }

    /// Returns whether an attempt was running.
    fn end_attempt(&mut self, health: HealthSignal, now: Duration, breaker: &mut Breaker) -> bool {
        let CallState::Attempting { pass } = self.state else {
            return false;
        };
        if let Some(pass) = pass {
            breaker.record(pass, health, now);
        }
        true
    }

    fn start_resolving(&mut self, class: Option<Class>, now: Duration) {
        let own_limit = now.saturating_add(self.policy.settings.resolution_timeout);
        let ends = self.deadline.map_or(own_limit, |deadline| deadline.min(own_limit));
        self.state = CallState::Resolving(Resolution { class, ask_at: now, ends, asked: 0 });
    }

    fn retry(&mut self, class: Class, now: Duration) {
        match self.next_attempt_at(class, now) {
            Ok(at) => self.state = CallState::Due { at },
            Err(stop) => {
                self.finish(stop);
            }
        }
    }

    fn next_attempt_at(&mut self, class: Class, now: Duration) -> Result<Duration, Stop> {
        let (failures, backoff) = match class {
            Class::Conflict => (&mut self.conflicts, self.policy.conflicts()),
            Class::Transient => (&mut self.transients, self.policy.transients()),
            Class::Permanent | Class::Unfamiliar => return Err(Stop::NotRetryable),
        };
        *failures += 1;
        let failures = *failures;
        let at = now.saturating_add(backoff.delay(failures, self.random.f64()));
        if self.plan.nested || failures >= backoff.attempts {
            return Err(self.too_late(now).unwrap_or(Stop::AttemptsExhausted));
        }
        self.too_late(at).map_or(Ok(at), Err)
    }

    /// Why no attempt may start at `at`.
    fn too_late(&self, at: Duration) -> Option<Stop> {
        if self.deadline.is_some_and(|deadline| at >= deadline) {
            Some(Stop::DeadlineExceeded)
        } else {
            (at > self.window_closes).then_some(Stop::WindowClosed)
        }
    }

    fn finish(&mut self, stop: Stop) -> Step {
        let key_in_doubt = self.plan.effect == Effect::Keyed && !self.held_key;
        let outcome =
            if self.unsettled || key_in_doubt { Outcome::Unknown } else { Outcome::NotCommitted };
        let ending = Ending::Failed { stop, outcome };
        self.state = CallState::Finished(ending);
        Step::Finish(ending)
    }
}
