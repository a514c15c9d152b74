//! The ranges in which settings make sense.

use std::fmt::Debug;
use std::time::Duration;

/// Far above any use, and far below where clocks and timestamps overflow.
const MAX_DURATION: Duration = Duration::from_secs(3650 * 24 * 60 * 60);

fn require(holds: bool, wanted: &str, found: impl Debug) -> Result<(), String> {
    if holds { Ok(()) } else { Err(format!("must be {wanted}, not {found:?}")) }
}

pub(super) fn count(value: u32) -> Result<(), String> {
    require(value >= 1, "at least 1", value)
}

pub(super) fn multiplier(value: f64) -> Result<(), String> {
    require(value.is_finite() && value >= 1.0, "a finite number of at least 1", value)
}

pub(super) fn jitter(value: f64) -> Result<(), String> {
    require((0.0..=1.0).contains(&value), "from 0 to 1", value)
}

pub(super) fn threshold(value: f64) -> Result<(), String> {
    require(value > 0.0 && value <= 1.0, "above 0 and at most 1", value)
}

pub(super) fn delay(value: Duration) -> Result<(), String> {
    require(value <= MAX_DURATION, "at most 3650 days", value)
}

pub(super) fn limit(value: Duration) -> Result<(), String> {
    require(value >= Duration::from_millis(1), "at least 1ms", value).and(delay(value))
}

pub(super) fn switch(_: bool) -> Result<(), String> {
    Ok(())
}
