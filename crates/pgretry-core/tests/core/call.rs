//! The limits on a call's attempts and time, and the outcome that it states.

use std::time::Duration;

use pgretry_core::Outcome::{NotCommitted, Unknown};
use pgretry_core::*;

use crate::support::*;

fn write() -> Plan {
    Plan::new(Effect::AtMostOnce)
}

#[test]
fn the_first_attempt_starts_at_once_without_limits() {
    let policy = Policy::default();
    let mut bench = Bench::new(&policy);
    let mut call = bench.plan(write());
    let Step::Attempt(attempt) = bench.next(&mut call) else { panic!("no attempt") };
    assert_eq!((attempt.number, attempt.conflicts, attempt.probe), (1, 0, false));
    assert_eq!((attempt.limit, attempt.lock_timeout), (None, None));
    call.committed(bench.now, &mut bench.breaker);
    assert_eq!(bench.next(&mut call), Step::Finish(Ending::Committed));
}

#[test]
fn each_class_has_its_own_attempts_and_delays() {
    let policy = no_jitter().conflict_attempts(3).transient_attempts(3).build().unwrap();
    let mut bench = Bench::new(&policy);
    let mut call = bench.plan(write());
    let down = lost(Phase::Connect);
    for (failed_attempt, pause) in [(conflict(), 2), (down, 50), (conflict(), 4), (down, 100)] {
        assert_eq!(bench.fail(&mut call, failed_attempt), Step::Sleep(ms(pause)));
    }
    let last = bench.attempt(&mut call);
    assert_eq!((last.number, last.conflicts, call.attempts()), (5, 2, 5));
    bench.report(&mut call, conflict());
    assert_eq!(bench.next(&mut call), failure(Stop::AttemptsExhausted, NotCommitted));
}

#[test]
fn a_call_that_wakes_early_sleeps_the_rest() {
    let policy = no_jitter().build().unwrap();
    let mut bench = Bench::new(&policy);
    let mut call = bench.plan(write());
    bench.fail(&mut call, lost(Phase::Work));
    bench.now += ms(20);
    assert_eq!(bench.next(&mut call), Step::Sleep(ms(30)));
}

#[test]
fn no_sleep_leads_past_the_window_or_up_to_the_deadline() {
    for (builder, sleeps, stop) in [
        (no_jitter().retry_window(ms(6)), 2, Stop::WindowClosed),
        (no_jitter().retry_window(ms(5)), 1, Stop::WindowClosed),
        (no_jitter().deadline(ms(7)), 2, Stop::DeadlineExceeded),
        (no_jitter().deadline(ms(6)), 1, Stop::DeadlineExceeded),
    ] {
        let policy = builder.build().unwrap();
        let (slept, last) = Bench::new(&policy).fail_always(write(), conflict());
        assert_eq!((slept.len(), last), (sleeps, failure(stop, NotCommitted)));
    }
}

#[test]
fn a_call_that_oversleeps_the_window_starts_no_attempt() {
    let policy = Policy::default();
    let mut bench = Bench::new(&policy);
    let mut call = bench.plan(write());
    bench.fail(&mut call, conflict());
    bench.now += secs(60) + ms(1);
    assert_eq!(bench.next(&mut call), failure(Stop::WindowClosed, NotCommitted));
}

#[test]
fn work_that_outlasts_the_window_still_commits() {
    let policy = Policy::default();
    let mut bench = Bench::new(&policy);
    let mut call = bench.plan(write());
    bench.attempt(&mut call);
    bench.now += secs(3600);
    call.committed(bench.now, &mut bench.breaker);
    assert_eq!(bench.next(&mut call), Step::Finish(Ending::Committed));
}

#[test]
fn an_attempt_is_limited_by_its_timeout_or_the_deadline_whichever_is_nearer() {
    let policy = no_jitter().attempt_timeout(secs(4)).deadline(secs(10)).build().unwrap();
    for (plan, wait, limit) in [
        (write(), 0, 4),
        (write(), 7, 3),
        (write().attempt_timeout(Some(secs(6))), 0, 6),
        (write().deadline(Some(secs(20))), 18, 2),
    ] {
        let mut bench = Bench::new(&policy);
        let mut call = bench.plan(plan);
        bench.now += secs(wait);
        assert_eq!(bench.attempt(&mut call).limit, Some(secs(limit)));
    }
}

fn lock_timeout(window: Duration, failed_attempts: &[AttemptFailure]) -> Option<Duration> {
    let policy = no_jitter().retry_window(window).build().unwrap();
    let mut bench = Bench::new(&policy);
    let mut call = bench.plan(write());
    for failed_attempt in failed_attempts {
        bench.fail(&mut call, *failed_attempt);
    }
    bench.attempt(&mut call).lock_timeout
}

#[test]
fn only_a_rerun_behind_a_possible_orphan_gets_a_lock_timeout() {
    assert_eq!(lock_timeout(secs(1), &[conflict(), lost(Phase::Connect)]), None);
    assert_eq!(lock_timeout(secs(1), &[lost(Phase::Work)]), Some(ms(950)));
    assert_eq!(lock_timeout(secs(1), &[lost(Phase::Work), conflict()]), Some(ms(948)));
    assert_eq!(lock_timeout(secs(1), &[lost(Phase::Work); 2]), Some(ms(850)));
}

#[test]
fn a_lock_timeout_is_one_that_the_server_takes_and_never_zero_which_means_none() {
    assert_eq!(lock_timeout(ms(50), &[lost(Phase::Work)]), Some(ms(1)));
    assert_eq!(lock_timeout(secs(365 * 86_400), &[lost(Phase::Work)]), Some(ms(2_147_483_647)));
}

#[test]
fn a_nested_call_gets_one_attempt() {
    let policy = Policy::default();
    let nested = Plan::new(Effect::Idempotent).nested(true);
    for (failed_attempt, outcome) in [(conflict(), NotCommitted), (lost(Phase::Commit), Unknown)] {
        let ending = Bench::new(&policy).fail_always(nested, failed_attempt);
        assert_eq!(ending, (vec![], failure(Stop::AttemptsExhausted, outcome)));
    }
}

#[test]
fn an_unsettled_attempt_keeps_the_outcome_unknown_whatever_comes_later() {
    let policy = Policy::default();
    let mut bench = Bench::new(&policy);
    let mut call = bench.call(Effect::Idempotent);
    bench.fail(&mut call, lost(Phase::Commit).witnessed(true));
    bench.fail(&mut call, conflict());
    let step = bench.fail(&mut call, server_error("23505", Phase::Work));
    assert_eq!(step, failure(Stop::NotRetryable, Unknown));
}

#[test]
fn a_keyed_call_knows_its_outcome_only_if_its_last_attempt_held_the_key() {
    let policy = Policy::default();
    for (held, outcome) in [(true, NotCommitted), (false, Unknown)] {
        let mut bench = Bench::new(&policy);
        let mut call = bench.call(Effect::Keyed);
        bench.fail(&mut call, conflict().held_key(!held));
        let step = bench.fail(&mut call, server_error("23505", Phase::Work).held_key(held));
        assert_eq!(step, failure(Stop::NotRetryable, outcome));
    }
}

#[test]
fn a_write_that_is_abandoned_or_never_reported_is_unknown() {
    let policy = Policy::default();
    for (effect, outcome) in [(Effect::AtMostOnce, Unknown), (Effect::ReadOnly, NotCommitted)] {
        for says_so in [true, false] {
            let mut bench = Bench::new(&policy);
            let mut call = bench.call(effect);
            bench.attempt(&mut call);
            if says_so {
                call.abandon(bench.now, &mut bench.breaker);
            }
            assert_eq!(bench.next(&mut call), failure(Stop::Unresolved, outcome));
        }
    }
}

#[test]
fn a_call_abandoned_between_attempts_makes_no_more() {
    let policy = Policy::default();
    let mut bench = Bench::new(&policy);
    let mut call = bench.plan(write());
    bench.fail(&mut call, conflict());
    call.abandon(bench.now, &mut bench.breaker);
    assert_eq!(bench.after_sleep(&mut call), failure(Stop::Unresolved, NotCommitted));
}

#[test]
fn reports_out_of_turn_do_not_change_an_ending() {
    let policy = Policy::default();
    let mut bench = Bench::new(&policy);
    let mut call = bench.plan(write());
    let ending = bench.fail(&mut call, server_error("23505", Phase::Commit));
    call.committed(bench.now, &mut bench.breaker);
    bench.report(&mut call, conflict());
    call.answered(Answer::Final(Outcome::Committed), bench.now);
    call.abandon(bench.now, &mut bench.breaker);
    assert_eq!(bench.next(&mut call), ending);
}

#[test]
fn an_attempt_that_ended_in_doubt_cannot_be_reported_again_as_rolled_back() {
    let policy = Policy::default();
    let committed_early = ServerError::new("XXA00", "transaction committed but");
    for doubt in [lost(Phase::Commit), failed_attempt(Cause::Server(&committed_early), Phase::Work)]
    {
        let mut bench = Bench::new(&policy);
        let mut call = bench.plan(write());
        bench.attempt(&mut call);
        bench.report(&mut call, doubt);
        bench.report(&mut call, conflict());
        assert_eq!(bench.next(&mut call), failure(Stop::Unresolved, Unknown));
    }
}

#[test]
fn a_last_attempt_that_the_deadline_cuts_short_blames_the_deadline() {
    let policy = Policy::builder().transient_attempts(1).deadline(secs(2)).build().unwrap();
    let mut bench = Bench::new(&policy);
    let mut call = bench.plan(write());
    bench.attempt(&mut call);
    bench.now += secs(2);
    bench.report(&mut call, failed_attempt(Cause::TimedOut, Phase::Work));
    assert_eq!(bench.next(&mut call), failure(Stop::DeadlineExceeded, NotCommitted));
}
