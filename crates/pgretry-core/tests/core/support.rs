//! A clock and a breaker, and short ways to take a call through its steps.

use std::time::Duration;

use pgretry_core::*;

pub(crate) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(crate) const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub(crate) fn failure(stop: Stop, outcome: Outcome) -> Step {
    Step::Finish(Ending::Failed { stop, outcome })
}

/// The defaults with exact delays.
pub(crate) fn no_jitter() -> PolicyBuilder {
    Policy::builder().conflict_jitter(0.0).transient_jitter(0.0)
}

pub(crate) fn judge<'p>(policy: &'p Policy, error: &ServerError) -> Verdict<'p> {
    policy.judge(Cause::Server(error), Engine::Postgres)
}

pub(crate) fn failed_attempt(cause: Cause<'_>, phase: Phase) -> AttemptFailure {
    AttemptFailure::new(&Policy::default().judge(cause, Engine::Postgres), phase)
}

pub(crate) fn server_error(sqlstate: &str, phase: Phase) -> AttemptFailure {
    failed_attempt(Cause::Server(&ServerError::new(sqlstate, "any text")), phase)
}

pub(crate) fn conflict() -> AttemptFailure {
    server_error("40001", Phase::Work)
}

pub(crate) fn lost(phase: Phase) -> AttemptFailure {
    failed_attempt(Cause::ConnectionLost, phase)
}

pub(crate) struct Bench<'p> {
    policy: &'p Policy,
    pub(crate) breaker: Breaker,
    pub(crate) now: Duration,
    pub(crate) seed: u64,
}

impl<'p> Bench<'p> {
    /// The clock does not start at zero, so that a time is never mistaken for a length of time.
    pub(crate) fn new(policy: &'p Policy) -> Self {
        Self { policy, breaker: Breaker::new(policy), now: secs(1000), seed: 0 }
    }

    pub(crate) fn plan(&mut self, plan: Plan) -> Call<'p> {
        self.seed += 1;
        Call::new(self.policy, plan, self.now, self.seed)
    }

    pub(crate) fn call(&mut self, effect: Effect) -> Call<'p> {
        self.plan(Plan::new(effect))
    }

    pub(crate) fn next(&mut self, call: &mut Call<'_>) -> Step {
        call.next(self.now, &mut self.breaker)
    }

    /// The next step that is not a sleep.
    pub(crate) fn after_sleep(&mut self, call: &mut Call<'_>) -> Step {
        for _ in 0..1000 {
            match self.next(call) {
                Step::Sleep(pause) => self.now += pause,
                step => return step,
            }
        }
        panic!("the call sleeps for ever");
    }

    #[track_caller]
    pub(crate) fn attempt(&mut self, call: &mut Call<'_>) -> Attempt {
        match self.after_sleep(call) {
            Step::Attempt(attempt) => attempt,
            other => panic!("expected an attempt, not {other:?}"),
        }
    }

    pub(crate) fn report(&mut self, call: &mut Call<'_>, failed_attempt: AttemptFailure) {
        call.failed(failed_attempt, self.now, &mut self.breaker);
    }

    /// Makes the next attempt fail, and returns the step after it.
    #[track_caller]
    pub(crate) fn fail(&mut self, call: &mut Call<'_>, failed_attempt: AttemptFailure) -> Step {
        self.attempt(call);
        self.report(call, failed_attempt);
        self.next(call)
    }

    /// Fails every attempt. Returns the sleeps and the last step.
    pub(crate) fn fail_always(
        &mut self,
        plan: Plan,
        failed_attempt: AttemptFailure,
    ) -> (Vec<Duration>, Step) {
        let mut call = self.plan(plan);
        let mut sleeps = Vec::new();
        while sleeps.len() < 10_000 {
            match self.fail(&mut call, failed_attempt) {
                Step::Sleep(pause) => sleeps.push(pause),
                last => return (sleeps, last),
            }
        }
        panic!("the call never ends");
    }

    pub(crate) fn state(&self) -> BreakerState {
        self.breaker.state(self.now)
    }
}
