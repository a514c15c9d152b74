//! How waiting calls come back once a writer has been found.

use std::time::Duration;

use pgretry_core::*;

use crate::support::{Bench, lost, ms, no_jitter, secs};

/// Calls that have each lost a connection, and now sleep.
fn sleepers<'p>(bench: &mut Bench<'p>, count: usize) -> Vec<Call<'p>> {
    let mut calls = Vec::from_iter((0..count).map(|_| bench.call(Effect::AtMostOnce)));
    for call in &mut calls {
        assert!(matches!(bench.next(call), Step::Attempt(_)));
    }
    for call in &mut calls {
        call.failed(lost(Phase::Work), bench.now, &mut bench.breaker);
        assert!(matches!(bench.next(call), Step::Sleep(_)));
    }
    calls
}

#[test]
fn one_probe_goes_at_once_and_the_others_follow_spread_out() {
    let policy = no_jitter().build().unwrap();
    let mut bench = Bench::new(&policy);
    let mut calls = sleepers(&mut bench, 400);
    assert!(matches!(bench.breaker.state(bench.now), BreakerState::Open { .. }));

    bench.breaker.writer_found(bench.now);

    let steps = Vec::from_iter(calls.iter_mut().map(|call| bench.next(call)));
    assert!(matches!(steps[0], Step::Attempt(Attempt { probe: true, .. })));
    assert!(steps[1..].iter().all(|step| matches!(step, Step::Sleep(_))));
    calls[0].committed(bench.now, &mut bench.breaker);
    bench.now += ms(100);
    let pauses = Vec::from_iter(calls[1..].iter_mut().map(|call| match bench.next(call) {
        Step::Sleep(pause) => pause,
        _ => Duration::ZERO,
    }));
    for tenth in 0..10 {
        let count = pauses.iter().filter(|pause| pause.as_millis() / 40 == tenth).count();
        assert!((20..=60).contains(&count), "{count} in tenth {tenth}");
    }
    assert!(pauses.iter().all(|pause| *pause <= ms(400)));
}

#[test]
fn a_writer_ends_a_backoff() {
    let policy = no_jitter().transient_first_delay(secs(3)).build().unwrap();
    let mut bench = Bench::new(&policy);
    let mut call = sleepers(&mut bench, 1).remove(0);
    bench.breaker.writer_found(bench.now);
    assert!(matches!(bench.next(&mut call), Step::Attempt(_)));
}

#[test]
fn work_that_leaves_the_old_primary_does_not_open_the_breaker() {
    let policy = Policy::default();
    let mut bench = Bench::new(&policy);
    bench.breaker.writer_found(bench.now);
    sleepers(&mut bench, 50);
    assert_eq!(bench.breaker.state(bench.now), BreakerState::Closed);
    bench.now += secs(1);
    sleepers(&mut bench, 50);
    assert_eq!(bench.breaker.state(bench.now), BreakerState::Open { retry_after: secs(5) });
}

#[test]
fn the_policy_can_keep_the_full_open_time() {
    let policy = Policy::builder().breaker_early_probe(false).build().unwrap();
    let mut bench = Bench::new(&policy);
    sleepers(&mut bench, 10);
    bench.breaker.writer_found(bench.now);
    assert_eq!(bench.breaker.state(bench.now), BreakerState::Open { retry_after: secs(5) });
    assert!(bench.breaker.sits_out(bench.now));
}
