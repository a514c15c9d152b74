//! A policy that makes no sense is refused by the name of the setting.

use std::time::Duration;

use pgretry_core::*;

use crate::support::{ms, secs};

const LONGEST: Duration = secs(3650 * 24 * 60 * 60);

macro_rules! assert_range {
    ($($setting:ident),*; takes $good:expr; refuses $bad:expr) => {$(
        for value in $good {
            // Wide enough that no first delay passes its longest.
            let wide = Policy::builder()
                .conflict_first_delay(ms(0))
                .conflict_max_delay(LONGEST)
                .transient_first_delay(ms(1))
                .transient_max_delay(LONGEST);
            wide.$setting(value).build().unwrap();
        }
        for value in $bad {
            let error = Policy::builder().$setting(value).build().unwrap_err().to_string();
            assert!(error.starts_with(concat!(stringify!($setting), ": must be ")), "{error}");
            assert!(error.ends_with(&format!(", not {value:?}")), "{error}");
        }
    )*};
}

#[test]
fn a_count_is_at_least_one() {
    assert_range!(conflict_attempts, transient_attempts, breaker_min_attempts;
        takes [1, u32::MAX]; refuses [0]);
}

#[test]
fn a_multiplier_is_finite_and_at_least_one() {
    assert_range!(conflict_multiplier, transient_multiplier;
        takes [1.0, f64::MAX]; refuses [0.99, 0.0, -2.0, f64::NAN, f64::INFINITY]);
}

#[test]
fn jitter_is_a_share() {
    assert_range!(conflict_jitter, transient_jitter;
        takes [0.0, 1.0]; refuses [-0.01, 1.01, 25.0, f64::NAN]);
}

#[test]
fn the_breakers_threshold_is_a_share_above_zero() {
    assert_range!(breaker_threshold; takes [0.001, 1.0]; refuses [0.0, -0.5, 50.0, f64::NAN]);
}

#[test]
fn a_delay_after_a_conflict_may_be_zero() {
    assert_range!(conflict_first_delay, conflict_max_delay;
        takes [ms(0), LONGEST]; refuses [LONGEST + ms(1), Duration::MAX]);
}

#[test]
fn other_times_run_from_a_millisecond_to_ten_years() {
    assert_range!(
        transient_first_delay, transient_max_delay, retry_window, attempt_timeout, deadline,
        checkout_timeout, step_timeout, commit_timeout, silence_timeout, resolution_timeout, breaker_window,
        breaker_open_for, key_wait, key_retention;
        takes [ms(1), LONGEST]; refuses [ms(0), Duration::from_micros(999), Duration::MAX]
    );
}

#[test]
fn a_first_delay_above_the_longest_names_both_settings() {
    let refusal = |builder: PolicyBuilder| builder.build().unwrap_err().to_string();
    assert_eq!(
        refusal(Policy::builder().conflict_first_delay(secs(2))),
        "conflict_max_delay: must be at least conflict_first_delay (2s), not 1s"
    );
    assert_eq!(
        refusal(Policy::builder().transient_max_delay(ms(10))),
        "transient_max_delay: must be at least transient_first_delay (50ms), not 10ms"
    );
}

#[test]
fn each_of_pgretrys_own_steps_has_a_limit_by_default() {
    let limits = Policy::default().limits();
    let steps = [limits.checkout_timeout, limits.step_timeout, limits.commit_timeout];
    assert_eq!(steps, [10, 5, 15].map(secs));
    assert_eq!(limits.work_commit_timeout, None);
    assert_eq!([limits.key_wait, limits.key_retention], [5, 86_400].map(secs));
}
