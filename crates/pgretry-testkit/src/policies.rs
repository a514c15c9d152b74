//! Policies and time limits that keep tests short, and steady on a slow machine.

use std::time::Duration;

use pgretry::{Policy, PolicyBuilder};

/// No test waits this long.
pub const NEVER: Duration = Duration::from_secs(3600);

/// Longer than any step takes on a machine that is overloaded.
pub const LONG_TIMEOUT: Duration = Duration::from_secs(80);

/// Ends a call that is stuck, and no other.
pub const STUCK: Duration = Duration::from_secs(20);

/// Short sleeps, no breaker, and time limits that a slow machine does not reach.
pub fn fast() -> PolicyBuilder {
    Policy::builder()
        .conflict_max_delay(Duration::from_millis(10))
        .transient_first_delay(Duration::from_millis(1))
        .transient_max_delay(Duration::from_millis(50))
        .breaker_min_attempts(u32::MAX)
        .checkout_timeout(Duration::from_secs(40))
        .step_timeout(Duration::from_secs(40))
        .commit_timeout(Duration::from_secs(40))
        .silence_timeout(LONG_TIMEOUT)
}

/// As [`fast`], with enough attempts and time to outlast any outage or crowd of a test.
pub fn patient() -> PolicyBuilder {
    fast()
        .conflict_max_delay(Duration::from_secs(1))
        .transient_max_delay(Duration::from_millis(100))
        .transient_attempts(1000)
        .checkout_timeout(LONG_TIMEOUT)
        .step_timeout(LONG_TIMEOUT)
        .commit_timeout(LONG_TIMEOUT)
        .key_wait(LONG_TIMEOUT)
}

/// Gives up on a commit in doubt at once.
pub fn hasty() -> PolicyBuilder {
    fast().resolution_timeout(Duration::from_millis(1))
}

/// Time limits to try in turn, until one is long enough for a call to reach its fault.
pub fn widening() -> impl Iterator<Item = Duration> {
    (0..).map(|round| {
        assert!(round < 7, "no time limit was long enough");
        Duration::from_millis(100) * 3_u32.pow(round)
    })
}
