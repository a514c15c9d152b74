//! Asking a witness about a commit in doubt.

use pgretry_core::Outcome::{Committed, NotCommitted, Unknown};
use pgretry_core::*;

use crate::support::*;

fn in_doubt<'p>(bench: &mut Bench<'p>) -> (Call<'p>, Step) {
    let mut call = bench.call(Effect::AtMostOnce);
    let step = bench.fail(&mut call, lost(Phase::Commit).witnessed(true));
    (call, step)
}

#[test]
fn a_pending_answer_is_asked_again_ever_more_slowly_and_nothing_is_rerun() {
    let policy = no_jitter().build().unwrap();
    let mut bench = Bench::new(&policy);
    let (mut call, _) = in_doubt(&mut bench);
    for (pause, left) in [(50, 59_950), (100, 59_850), (200, 59_650)] {
        call.answered(Answer::Pending, bench.now);
        assert_eq!(bench.next(&mut call), Step::Sleep(ms(pause)));
        assert_eq!(bench.after_sleep(&mut call), Step::Resolve { limit: ms(left) });
    }
    call.answered(Answer::Final(Committed), bench.now);
    assert_eq!((bench.next(&mut call), call.attempts()), (Step::Finish(Ending::Committed), 1));
}

#[test]
fn it_ends_unknown_at_its_own_limit_or_the_deadline_but_not_at_the_window() {
    for (builder, limit) in [
        (Policy::builder().resolution_timeout(secs(7)).deadline(secs(9)), secs(7)),
        (Policy::builder().deadline(secs(9)), secs(9)),
        (Policy::builder().retry_window(secs(1)), secs(60)),
    ] {
        let policy = builder.build().unwrap();
        let mut bench = Bench::new(&policy);
        let started = bench.now;
        let (mut call, mut step) = in_doubt(&mut bench);
        assert_eq!(step, Step::Resolve { limit });
        for _ in 0..100 {
            call.answered(Answer::Pending, bench.now);
            step = bench.after_sleep(&mut call);
        }
        assert_eq!((step, bench.now - started), (failure(Stop::Unresolved, Unknown), limit));
    }
}

#[test]
fn an_attempt_settled_as_not_committed_leaves_no_doubt() {
    let policy = Policy::builder().transient_attempts(1).build().unwrap();
    let mut bench = Bench::new(&policy);
    let (mut call, _) = in_doubt(&mut bench);
    call.answered(Answer::Final(NotCommitted), bench.now);
    assert_eq!(bench.next(&mut call), failure(Stop::AttemptsExhausted, NotCommitted));
}

#[test]
fn a_call_abandoned_while_it_asks_is_unknown() {
    let policy = Policy::default();
    let mut bench = Bench::new(&policy);
    let (mut call, _) = in_doubt(&mut bench);
    call.abandon(bench.now, &mut bench.breaker);
    assert_eq!(bench.next(&mut call), failure(Stop::Unresolved, Unknown));
}

#[test]
fn settling_an_earlier_commit_never_makes_an_attempt() {
    let policy = Policy::default();
    for (answer, ending) in [
        (Committed, Step::Finish(Ending::Committed)),
        (NotCommitted, failure(Stop::NotRetryable, NotCommitted)),
        (Unknown, failure(Stop::Unresolved, Unknown)),
    ] {
        let mut bench = Bench::new(&policy);
        let mut call = Call::settling(&policy, Plan::new(Effect::AtMostOnce), bench.now, 0);
        assert_eq!(bench.next(&mut call), Step::Resolve { limit: secs(60) });
        call.answered(Answer::Final(answer), bench.now);
        assert_eq!((bench.next(&mut call), call.attempts()), (ending, 0));
    }
}
