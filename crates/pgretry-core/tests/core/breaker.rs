//! The circuit breaker, as calls drive it.

use pgretry_core::BreakerState::{Closed, HalfOpen, Open};
use pgretry_core::*;

use crate::support::*;

const JUST_OPENED: BreakerState = Open { retry_after: secs(5) };

fn start<'p>(bench: &mut Bench<'p>) -> (Call<'p>, Attempt) {
    let mut call = bench.call(Effect::AtMostOnce);
    let attempt = bench.attempt(&mut call);
    (call, attempt)
}

fn succeed(bench: &mut Bench<'_>, calls: u32) {
    for _ in 0..calls {
        start(bench).0.committed(bench.now, &mut bench.breaker);
    }
}

fn meet(bench: &mut Bench<'_>, calls: u32, failed_attempt: AttemptFailure) {
    for _ in 0..calls {
        let (mut call, _) = start(bench);
        bench.report(&mut call, failed_attempt);
    }
}

fn outage(bench: &mut Bench<'_>, calls: u32) {
    meet(bench, calls, lost(Phase::Connect));
}

fn opened(policy: &Policy) -> Bench<'_> {
    let mut bench = Bench::new(policy);
    outage(&mut bench, 10);
    assert_eq!(bench.state(), JUST_OPENED);
    bench
}

fn probing(policy: &Policy) -> (Bench<'_>, Call<'_>) {
    let mut bench = opened(policy);
    bench.now += secs(5);
    let probe = next_probe(&mut bench);
    (bench, probe)
}

#[track_caller]
fn next_probe<'p>(bench: &mut Bench<'p>) -> Call<'p> {
    let (call, attempt) = start(bench);
    assert!(attempt.probe);
    call
}

#[track_caller]
fn assert_refused(bench: &mut Bench<'_>, retry_after: std::time::Duration) {
    let mut call = bench.call(Effect::AtMostOnce);
    let refusal = failure(Stop::BreakerOpen { retry_after }, Outcome::NotCommitted);
    assert_eq!((bench.next(&mut call), call.attempts()), (refusal, 0));
}

#[test]
fn it_opens_at_half_of_at_least_ten_attempts() {
    let policy = Policy::default();
    for (successes, failures) in [(0, 10), (5, 5), (20, 20)] {
        let mut bench = Bench::new(&policy);
        succeed(&mut bench, successes);
        outage(&mut bench, failures - 1);
        assert_eq!(bench.state(), Closed);
        outage(&mut bench, 1);
        assert_eq!(bench.state(), JUST_OPENED);
    }
}

#[test]
fn its_settings_apply() {
    let policy = Policy::builder().breaker_threshold(0.25).breaker_min_attempts(4);
    let policy = policy.breaker_window(secs(100)).breaker_open_for(secs(30)).build().unwrap();
    let mut bench = Bench::new(&policy);
    succeed(&mut bench, 3);
    bench.now += secs(80);
    outage(&mut bench, 1);
    assert_eq!(bench.state(), Open { retry_after: secs(30) });
}

#[test]
fn it_counts_the_last_ten_seconds_only() {
    let policy = Policy::default();
    for (gap, state) in [(9_999, JUST_OPENED), (10_000, Closed), (11_000, Closed)] {
        let mut bench = Bench::new(&policy);
        outage(&mut bench, 9);
        bench.now += ms(gap);
        outage(&mut bench, 1);
        assert_eq!(bench.state(), state, "after {gap} ms");
    }
}

#[test]
fn the_window_rolls_so_that_old_successes_do_not_hide_an_outage() {
    let policy = Policy::default();
    let mut bench = Bench::new(&policy);
    succeed(&mut bench, 100);
    for _ in 0..10 {
        assert_eq!(bench.state(), Closed);
        bench.now += secs(1);
        outage(&mut bench, 1);
    }
    assert_eq!(bench.state(), JUST_OPENED);
}

#[test]
fn conflicts_and_other_answers_count_for_the_cluster() {
    let policy = Policy::default();
    for code in ["40001", "23505", "XX000"] {
        let mut bench = Bench::new(&policy);
        meet(&mut bench, 20, server_error(code, Phase::Work));
        outage(&mut bench, 19);
        assert_eq!(bench.state(), Closed, "{code}");
    }
}

#[test]
fn a_busy_pool_counts_neither_way() {
    let policy = Policy::default();
    for cause in [Cause::Queued, Cause::Refused, Cause::TokenExpired] {
        let mut bench = Bench::new(&policy);
        meet(&mut bench, 50, failed_attempt(cause, Phase::Connect));
        outage(&mut bench, 9);
        assert_eq!(bench.state(), Closed);
        outage(&mut bench, 1);
        assert_eq!(bench.state(), JUST_OPENED);
    }
}

#[test]
fn while_it_is_open_a_new_call_fails_at_once_with_the_time_left() {
    let policy = Policy::default();
    let mut bench = opened(&policy);
    bench.now += secs(2);
    assert_eq!(bench.state(), Open { retry_after: secs(3) });
    assert_refused(&mut bench, secs(3));
    bench.now += secs(3);
    assert_eq!(bench.state(), HalfOpen);
}

#[test]
fn an_admitted_call_waits_without_spending_attempts() {
    let policy = no_jitter().transient_attempts(2).build().unwrap();
    let mut bench = Bench::new(&policy);
    let mut call = bench.call(Effect::AtMostOnce);
    bench.fail(&mut call, lost(Phase::Work));
    outage(&mut bench, 9);
    bench.now += ms(50);
    assert_eq!(bench.next(&mut call), Step::Sleep(ms(4950)));
    let attempt = bench.attempt(&mut call);
    assert_eq!((attempt.number, attempt.probe), (2, true));
}

#[test]
fn an_admitted_call_gives_up_at_once_if_the_breaker_outlasts_its_window() {
    let policy = no_jitter().retry_window(secs(4)).build().unwrap();
    let mut bench = Bench::new(&policy);
    let mut call = bench.call(Effect::Idempotent);
    bench.fail(&mut call, lost(Phase::Commit));
    outage(&mut bench, 9);
    let stop = Stop::BreakerOpen { retry_after: ms(4950) };
    assert_eq!(bench.after_sleep(&mut call), failure(stop, Outcome::Unknown));
}

#[test]
fn a_waiting_call_follows_soon_after_anothers_probe_succeeds() {
    let policy = Policy::default();
    let mut bench = Bench::new(&policy);
    let mut waiting = bench.call(Effect::AtMostOnce);
    bench.fail(&mut waiting, lost(Phase::Work));
    outage(&mut bench, 9);
    bench.now += secs(5);
    let mut probe = next_probe(&mut bench);
    for _ in 0..10 {
        let Step::Sleep(pause) = bench.next(&mut waiting) else { panic!("a second probe") };
        assert!(ms(50) < pause && pause <= ms(100), "{pause:?}");
        bench.now += pause;
    }
    probe.committed(bench.now, &mut bench.breaker);
    assert!(matches!(bench.next(&mut waiting), Step::Attempt(Attempt { probe: false, .. })));
}

#[test]
fn a_waiting_call_keeps_its_pause_and_wakes_when_a_hung_probe_loses_its_slot() {
    let policy = Policy::default();
    let mut bench = Bench::new(&policy);
    let mut waiting = bench.call(Effect::AtMostOnce);
    bench.fail(&mut waiting, lost(Phase::Work));
    outage(&mut bench, 9);
    bench.now += secs(5);
    let _hung = next_probe(&mut bench);
    let pause = bench.next(&mut waiting);
    assert_eq!(bench.next(&mut waiting), pause);
    bench.now += ms(4990);
    assert_eq!(bench.next(&mut waiting), Step::Sleep(ms(10)));
    assert!(bench.attempt(&mut waiting).probe);
}

#[test]
fn there_is_exactly_one_probe() {
    let policy = Policy::default();
    let (mut bench, _probe) = probing(&policy);
    bench.now += secs(1);
    assert_eq!(bench.state(), HalfOpen);
    assert_refused(&mut bench, secs(4));
}

#[test]
fn any_answer_to_the_probe_closes_it_with_a_clean_count() {
    let policy = Policy::default();
    for error in [None, Some("23505"), Some("40001")] {
        let (mut bench, mut probe) = probing(&policy);
        match error {
            None => probe.committed(bench.now, &mut bench.breaker),
            Some(code) => bench.report(&mut probe, server_error(code, Phase::Work)),
        }
        outage(&mut bench, 9);
        assert_eq!(bench.state(), Closed);
    }
}

#[test]
fn a_failed_probe_opens_it_again() {
    let policy = Policy::default();
    let (mut bench, mut probe) = probing(&policy);
    bench.now += secs(1);
    bench.report(&mut probe, lost(Phase::Connect));
    assert_eq!(bench.state(), JUST_OPENED);
}

#[test]
fn a_probe_that_is_dropped_or_never_leaves_the_pool_frees_its_slot_at_once() {
    let policy = Policy::default();
    let (mut bench, mut probe) = probing(&policy);
    probe.abandon(bench.now, &mut bench.breaker);
    let mut second = next_probe(&mut bench);
    bench.report(&mut second, failed_attempt(Cause::Queued, Phase::Connect));
    next_probe(&mut bench);
}

#[test]
fn a_probe_that_hangs_loses_its_slot_and_cannot_disturb_the_next() {
    let policy = Policy::default();
    for late_news in [lost(Phase::Work), failed_attempt(Cause::Queued, Phase::Connect)] {
        let (mut bench, mut hung) = probing(&policy);
        bench.now += secs(5);
        let _second = next_probe(&mut bench);
        bench.report(&mut hung, late_news);
        assert_eq!(bench.state(), HalfOpen);
        assert_refused(&mut bench, secs(5));
    }
}

#[test]
fn a_slow_probe_still_closes_it() {
    let policy = Policy::default();
    let (mut bench, mut slow) = probing(&policy);
    bench.now += secs(5);
    let mut second = next_probe(&mut bench);
    slow.committed(bench.now, &mut bench.breaker);
    bench.report(&mut second, lost(Phase::Work));
    assert_eq!(bench.state(), Closed);
}

#[test]
fn attempts_from_before_it_opened_do_not_count_after_it_has_closed() {
    let policy = Policy::default();
    let mut bench = Bench::new(&policy);
    let stragglers: Vec<_> = (0..10).map(|_| start(&mut bench).0).collect();
    outage(&mut bench, 10);
    bench.now += secs(5);
    succeed(&mut bench, 1);
    for mut call in stragglers {
        bench.report(&mut call, lost(Phase::Work));
    }
    assert_eq!(bench.state(), Closed);
}

#[test]
fn resolution_ignores_it() {
    let policy = Policy::default();
    let mut bench = Bench::new(&policy);
    outage(&mut bench, 9);
    let mut call = bench.call(Effect::AtMostOnce);
    let step = bench.fail(&mut call, lost(Phase::Commit).witnessed(true));
    assert_eq!((step, bench.state()), (Step::Resolve { limit: secs(60) }, JUST_OPENED));
}

#[test]
fn a_call_nested_in_the_probe_is_let_through_and_is_not_counted() {
    let policy = Policy::default();
    let (mut bench, _probe) = probing(&policy);
    let mut nested = bench.plan(Plan::new(Effect::ReadOnly).nested(true));
    assert!(!bench.attempt(&mut nested).probe);
    nested.committed(bench.now, &mut bench.breaker);
    assert_eq!(bench.state(), HalfOpen);
}

#[test]
fn each_change_is_reported_once() {
    let policy = Policy::default();
    let mut bench = opened(&policy);
    let changes = |bench: &mut Bench<'_>| [(); 2].map(|()| bench.breaker.take_change());
    assert_eq!(changes(&mut bench), [Some(JUST_OPENED), None]);
    bench.now += secs(5);
    let mut probe = next_probe(&mut bench);
    assert_eq!(changes(&mut bench), [Some(HalfOpen), None]);
    probe.committed(bench.now, &mut bench.breaker);
    assert_eq!(changes(&mut bench), [Some(Closed), None]);
}
