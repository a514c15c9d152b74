//! What a call does with one error, in every place where it can meet it.

use pgretry_core::Outcome::{Committed, NotCommitted, Unknown};
use pgretry_core::*;

use crate::support::{Bench, failure, ms};

/// The class of an error, and what it proves at a commit point.
pub(crate) type Handling = (Class, AtCommit);

pub(crate) const CONFLICT: Handling = (Class::Conflict, AtCommit::RolledBack);
pub(crate) const CONFLICT_IN_DOUBT: Handling = (Class::Conflict, AtCommit::InDoubt);
pub(crate) const TRANSIENT: Handling = (Class::Transient, AtCommit::InDoubt);
pub(crate) const TRANSIENT_ROLLED_BACK: Handling = (Class::Transient, AtCommit::RolledBack);
pub(crate) const PERMANENT: Handling = (Class::Permanent, AtCommit::RolledBack);
pub(crate) const PERMANENT_IN_DOUBT: Handling = (Class::Permanent, AtCommit::InDoubt);
pub(crate) const UNFAMILIAR: Handling = (Class::Unfamiliar, AtCommit::InDoubt);

/// Makes a test of each row: `name: code, message => rule, handling;`.
macro_rules! handled {
    ($engine:ident; $($name:ident: $code:literal, $message:literal => $rule:literal, $handling:ident;)*) => {
        $(#[test]
        fn $name() {
            use pgretry_core::{Cause, Engine, Policy, ServerError};
            let (policy, error) = (Policy::default(), ServerError::new($code, $message));
            let verdict = policy.judge(Cause::Server(&error), Engine::$engine);
            assert_eq!(verdict.rule().id(), $rule);
            crate::handling::assert_handled(&verdict, crate::handling::$handling);
        })*
    };
}
pub(crate) use handled;

/// Drives calls that meet the error before COMMIT, at COMMIT and in autocommit.
#[track_caller]
pub(crate) fn assert_handled(verdict: &Verdict<'_>, (class, at_commit): Handling) {
    assert_eq!((verdict.class(), verdict.at_commit()), (class, at_commit), "{verdict:?}");
    let policy = crate::support::no_jitter().build().unwrap();
    let in_doubt = at_commit == AtCommit::InDoubt;
    let rerun_or = |outcome| match class {
        Class::Conflict => Step::Sleep(ms(2)),
        Class::Transient => Step::Sleep(ms(50)),
        Class::Permanent | Class::Unfamiliar => failure(Stop::NotRetryable, outcome),
    };
    let meet = |effect, failed_attempt, answer: Option<Outcome>| {
        let mut bench = Bench::new(&policy);
        let mut call = bench.call(effect);
        let mut step = bench.fail(&mut call, failed_attempt);
        if let Some(outcome) = answer {
            assert!(matches!(step, Step::Resolve { .. }), "the witness is not asked: {step:?}");
            call.answered(Answer::Final(outcome), bench.now);
            step = bench.next(&mut call);
        }
        if matches!(step, Step::Sleep(_)) {
            assert_eq!(bench.attempt(&mut call).number, 2);
        }
        step
    };
    let (rolled_back, unknown) = (rerun_or(NotCommitted), failure(Stop::Unresolved, Unknown));

    let early = AttemptFailure::new(verdict, Phase::Work).witnessed(true);
    assert_eq!(meet(Effect::AtMostOnce, early, None), rolled_back, "before COMMIT");

    let commit = AttemptFailure::new(verdict, Phase::Commit).witnessed(true);
    if in_doubt {
        let resolved = |outcome| meet(Effect::AtMostOnce, commit, Some(outcome));
        assert_eq!(resolved(Committed), Step::Finish(Ending::Committed), "at COMMIT");
        assert_eq!(resolved(NotCommitted), rolled_back, "at COMMIT");
        assert_eq!(resolved(Unknown), unknown, "at COMMIT");
    } else {
        assert_eq!(meet(Effect::AtMostOnce, commit, None), rolled_back, "at COMMIT");
    }

    let autocommit = AttemptFailure::new(verdict, Phase::Commit);
    let (write, idempotent) =
        if in_doubt { (unknown, rerun_or(Unknown)) } else { (rolled_back, rolled_back) };
    assert_eq!(meet(Effect::AtMostOnce, autocommit, None), write, "autocommit write");
    assert_eq!(meet(Effect::Idempotent, autocommit, None), idempotent, "idempotent write");
    assert_eq!(meet(Effect::ReadOnly, autocommit, None), rolled_back, "autocommit read");
}
