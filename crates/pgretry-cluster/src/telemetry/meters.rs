//! The metrics' names, which are frozen, and their help texts.

use metrics::{Unit, describe_counter, describe_gauge, describe_histogram};

/// Of logs and metrics alike.
pub(super) const TARGET: &str = "pgretry";

pub(super) const DURATION: &str = "db.client.operation.duration";
pub(super) const ATTEMPTS: &str = "pgretry_call_attempts";
pub(super) const RETRIES: &str = "pgretry_retries_total";
pub(super) const EXHAUSTED: &str = "pgretry_exhausted_total";
pub(super) const RESOLUTIONS: &str = "pgretry_resolutions_total";
pub(super) const UNKNOWN: &str = "pgretry_unknown_outcomes_total";
pub(super) const UNFAMILIAR: &str = "pgretry_unfamiliar_errors_total";
pub(super) const BREAKER_CHANGES: &str = "pgretry_breaker_transitions_total";
pub(super) const BREAKER_OPEN: &str = "pgretry_breaker_open";
pub(super) const TICKETS: &str = "pgretry_tickets_total";
pub(super) const TICKETS_HELD: &str = "pgretry_tickets_held";

pub(super) fn describe() {
    describe_histogram!(DURATION, Unit::Seconds, "Seconds that a call took, with its retries");
    describe_histogram!(ATTEMPTS, "Attempts that a call started");
    describe_counter!(RETRIES, "Attempts after the first, by the rule for the error before");
    describe_counter!(EXHAUSTED, "Calls that ran out of attempts or of their retry window");
    describe_counter!(RESOLUTIONS, "Final answers about commits in doubt");
    describe_counter!(UNKNOWN, "Calls that may have committed, and ended or were dropped");
    describe_counter!(UNFAMILIAR, "Attempts that failed with an error of which nothing is known");
    describe_counter!(BREAKER_CHANGES, "Changes of the circuit breaker, by its new state");
    describe_counter!(TICKETS, "Tickets that the settler is done with, by its answer");
    describe_gauge!(TICKETS_HELD, "Tickets that the settler is asking about");
    describe_gauge!(BREAKER_OPEN, "1 while the circuit breaker is open or half open");
}
