//! What a call is told, and what it says.

use std::time::Duration;

use crate::breaker::HealthSignal;
use crate::engine::Engine;
use crate::outcome::Outcome;
use crate::policy::Policy;
use crate::rules::{AtCommit, Cause, Class, Verdict};
use crate::sqlstate::TOO_MANY_CONNECTIONS;

/// What repeating the work would do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effect {
    /// Nothing: the work changes nothing.
    ReadOnly,
    /// No harm: applying it twice equals applying it once.
    Idempotent,
    /// Harm: it is re-run only when it surely did not commit.
    AtMostOnce,
    /// Harm, and the outcome speaks of an idempotency key that others may have committed.
    Keyed,
}

/// What is known of a call before it starts.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub(super) effect: Effect,
    pub(super) nested: bool,
    pub(super) attempt_timeout: Option<Duration>,
    pub(super) deadline: Option<Duration>,
}

impl Plan {
    /// A call with the policy's time limits.
    pub fn new(effect: Effect) -> Self {
        Self { effect, nested: false, attempt_timeout: None, deadline: None }
    }

    /// A call inside another's work gets one attempt, because the outer call repeats it.
    #[must_use]
    pub fn nested(self, nested: bool) -> Self {
        Self { nested, ..self }
    }

    /// Replaces the policy's attempt timeout, unless `None`.
    #[must_use]
    pub fn attempt_timeout(self, attempt_timeout: Option<Duration>) -> Self {
        Self { attempt_timeout, ..self }
    }

    /// Replaces the policy's deadline, counted from the start of the call, unless `None`.
    #[must_use]
    pub fn deadline(self, deadline: Option<Duration>) -> Self {
        Self { deadline, ..self }
    }
}

/// How far an attempt had come when it failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// Getting a connection: none of the work was sent.
    Connect,
    /// Inside a transaction, before COMMIT: nothing can have committed.
    Work,
    /// COMMIT or an autocommit statement may have been sent.
    Commit,
}

impl Phase {
    /// The name used in logs: `connect`, `work` or `commit`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Connect => "connect",
            Self::Work => "work",
            Self::Commit => "commit",
        }
    }
}

/// The report of a failed attempt.
#[derive(Clone, Copy, Debug)]
pub struct AttemptFailure {
    pub(super) class: Class,
    pub(super) at_commit: AtCommit,
    pub(super) must_discard: bool,
    pub(super) phase: Phase,
    pub(super) witnessed: bool,
    pub(super) held_key: bool,
    pub(super) witness_may_miss: bool,
    pub(super) stale_statement: bool,
    pub(super) shows_health: bool,
}

impl AttemptFailure {
    /// An attempt that met the judged error in `phase`.
    ///
    /// On PostgreSQL any function can raise XXA00, and the work then rolls back. So that code counts
    /// as a commit only from CockroachDB or in CockroachDB's words, and is otherwise in doubt.
    ///
    /// Before any of the work is sent, an unfamiliar error is transient: gateways report their
    /// trouble under codes of their own choice, and another try cannot do harm.
    pub fn new(verdict: &Verdict<'_>, phase: Phase) -> Self {
        Self {
            class: match (verdict.class(), phase) {
                (Class::Unfamiliar, Phase::Connect) => Class::Transient,
                (class, _) => class,
            },
            at_commit: if verdict.borrowed_code { AtCommit::InDoubt } else { verdict.at_commit() },
            must_discard: verdict.spends_connection(),
            phase,
            witnessed: false,
            held_key: false,
            witness_may_miss: false,
            stale_statement: verdict.is_stale_statement(),
            shows_health: verdict.shows_health,
        }
    }

    /// A failed login of one among several roles that share a breaker, as a proxy's clients do.
    /// 53300 may be one role's or one database's limit, which must not hold up the others.
    pub fn of_shared_login(policy: &Policy, cause: Cause<'_>) -> Self {
        let is_full = matches!(cause, Cause::Server(e) if e.sqlstate() == TOO_MANY_CONNECTIONS);
        // The engine matters only at a commit point.
        Self::new(&policy.judge(cause, Engine::Postgres), Phase::Connect).spares_breaker(is_full)
    }

    /// Whether a witness can be asked about this attempt.
    #[must_use]
    pub fn witnessed(self, witnessed: bool) -> Self {
        Self { witnessed, ..self }
    }

    /// Whether this attempt had won the claim on its idempotency key.
    #[must_use]
    pub fn held_key(self, held_key: bool) -> Self {
        Self { held_key, ..self }
    }

    /// Whether the witness can find nothing of a commit that is still to come. Its "not committed"
    /// then allows another attempt, which something else must make safe, but settles nothing.
    #[must_use]
    pub fn witness_may_miss(self, witness_may_miss: bool) -> Self {
        Self { witness_may_miss, ..self }
    }

    /// Whether the failure says nothing of the cluster, as when the caller's own time ran out on a
    /// server that answers.
    #[must_use]
    pub fn spares_breaker(self, spares: bool) -> Self {
        Self { shows_health: self.shows_health && !spares, ..self }
    }

    pub(super) fn health(&self) -> HealthSignal {
        match self.class {
            _ if !self.shows_health => HealthSignal::NotShown,
            Class::Transient => HealthSignal::Failing,
            _ => HealthSignal::Answering,
        }
    }
}

/// What to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Run the work, then report [`committed`](crate::Call::committed) or
    /// [`failed`](crate::Call::failed).
    Attempt(Attempt),
    /// Wait this long, holding no connection.
    Sleep(Duration),
    /// Ask the witness once about the last attempt, then report
    /// [`answered`](crate::Call::answered).
    Resolve {
        /// The most time that the question may take.
        limit: Duration,
    },
    /// The call is over.
    Finish(Ending),
}

/// The terms of one attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attempt {
    /// Counts from 1.
    pub number: u32,
    /// How many conflicts the call has lost so far.
    pub conflicts: u32,
    /// Whether this is the breaker's one probe.
    pub probe: bool,
    /// Interrupt the attempt after this long, and report [`TimedOut`](crate::Cause::TimedOut) in
    /// the phase that it had reached.
    pub limit: Option<Duration>,
    /// Wait no longer for a lock: an earlier attempt's backend may still hold it. It is at least
    /// 1 ms, and within the range of PostgreSQL's `lock_timeout`.
    pub lock_timeout: Option<Duration>,
    /// An earlier attempt met a stale prepared statement, so prepare each one anew.
    pub fresh_statements: bool,
}

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The last attempt committed.
    Committed,
    /// The call ends with an error.
    Failed {
        /// Why there is no further attempt.
        stop: Stop,
        /// What became of the work.
        outcome: Outcome,
    },
}

/// Why a call makes no further attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// The error is permanent or unfamiliar.
    NotRetryable,
    /// The error's class has used all its attempts.
    AttemptsExhausted,
    /// The next attempt would start after the retry window.
    WindowClosed,
    /// The deadline has passed, or would pass before the next attempt.
    DeadlineExceeded,
    /// The breaker is open.
    BreakerOpen {
        /// How long until a call may be let through.
        retry_after: Duration,
    },
    /// No witness could tell whether an attempt committed, or the call was
    /// [abandoned](crate::Call::abandon).
    Unresolved,
}
