//! The sleeps between attempts.

use std::time::Duration;

use pgretry_core::*;

use crate::support::*;

fn sleeps(builder: PolicyBuilder, failed_attempt: AttemptFailure, seed: u64) -> Vec<Duration> {
    let policy = builder.build().unwrap();
    let mut bench = Bench::new(&policy);
    bench.seed = seed;
    let (sleeps, last) = bench.fail_always(Plan::new(Effect::AtMostOnce), failed_attempt);
    assert_eq!(last, failure(Stop::AttemptsExhausted, Outcome::NotCommitted));
    sleeps
}

#[test]
fn ten_conflicts_are_spaced_from_2_ms_doubling() {
    assert_eq!(sleeps(no_jitter(), conflict(), 0), [2, 4, 8, 16, 32, 64, 128, 256, 512].map(ms));
}

#[test]
fn a_sleep_after_a_conflict_stops_growing_at_a_second() {
    let sleeps = sleeps(no_jitter().conflict_attempts(12), conflict(), 0);
    assert_eq!(sleeps[8..], [512, 1000, 1000].map(ms));
}

#[test]
fn twenty_transient_errors_outlast_a_failover_of_30_seconds() {
    let sleeps = sleeps(no_jitter(), lost(Phase::Connect), 0);
    assert_eq!(sleeps[..6], [50, 100, 200, 400, 800, 1600].map(ms));
    assert_eq!(sleeps[6..], [secs(3); 13]);
    assert!(sleeps.iter().sum::<Duration>() > secs(30));
}

#[test]
fn jitter_adds_up_to_a_quarter_also_at_the_longest_delay() {
    for failed_attempt in [conflict(), lost(Phase::Connect)] {
        let exact = sleeps(no_jitter(), failed_attempt, 0);
        let runs: Vec<_> =
            (0..100).map(|seed| sleeps(Policy::builder(), failed_attempt, seed)).collect();
        for index in [0, exact.len() - 1] {
            let shares = || runs.iter().map(|run| run[index].div_duration_f64(exact[index]));
            assert!(shares().all(|share| (1.0..=1.25).contains(&share)));
            assert!(shares().any(|share| share < 1.03) && shares().any(|share| share > 1.22));
        }
    }
}

#[test]
fn the_seed_decides_the_jitter() {
    let run = |seed| sleeps(Policy::builder(), conflict(), seed);
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}

#[test]
fn no_attempt_count_overflows_a_delay() {
    const LONGEST: Duration = secs(3650 * 24 * 60 * 60);
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let longest = random.choice([ms(1), secs(1), secs(86_400)]).unwrap();
        let first = random.choice([ms(0), Duration::from_nanos(1), longest / 7, longest]).unwrap();
        let multiplier = random.choice([1.0, 1.001, 2.0, 10.0, 1e100, f64::MAX]).unwrap();
        let jitter = random.f64();
        let policy = Policy::builder()
            .conflict_attempts(u32::MAX)
            .conflict_first_delay(first)
            .conflict_max_delay(longest)
            .conflict_multiplier(multiplier)
            .conflict_jitter(jitter)
            .retry_window(LONGEST)
            .build()
            .unwrap();
        let mut bench = Bench::new(&policy);
        let mut call = bench.call(Effect::AtMostOnce);
        let (conflict, mut floor) = (conflict(), first.as_secs_f64());
        // Doubling leaves the range of f64 after 1,024 failures.
        for failures in 1..1100 {
            bench.attempt(&mut call);
            bench.report(&mut call, conflict);
            if first.is_zero() {
                continue;
            }
            let Step::Sleep(pause) = bench.next(&mut call) else { panic!("seed {seed}") };
            let allowed = floor - 1e-6..=floor * (1.0 + jitter) + 1e-6;
            assert!(allowed.contains(&pause.as_secs_f64()), "seed {seed}, {failures}: {pause:?}");
            floor = (floor * multiplier).min(longest.as_secs_f64());
        }
        assert_eq!(first.is_zero(), bench.now == Bench::new(&policy).now, "seed {seed}");
    }
}

#[test]
fn a_clock_at_its_end_overflows_nothing() {
    let policy = Policy::default();
    let mut bench = Bench::new(&policy);
    bench.now = Duration::MAX - ms(1);
    let mut call = bench.plan(Plan::new(Effect::AtMostOnce).deadline(Some(Duration::MAX)));
    let step = bench.fail(&mut call, conflict());
    assert_eq!(step, failure(Stop::DeadlineExceeded, Outcome::NotCommitted));
}
