//! What is worth a line in the log, and how often.

use std::time::Duration;

const EVERY: Duration = Duration::from_secs(10);

/// Lets one line through in ten seconds.
#[derive(Debug, Default)]
pub struct Throttle {
    latest: Option<Duration>,
    held_back: u64,
}

impl Throttle {
    /// If a line is due, how many events it stands for.
    pub fn admit(&mut self, now: Duration) -> Option<u64> {
        self.held_back = self.held_back.saturating_add(1);
        if self.latest.is_some_and(|latest| now.saturating_sub(latest) < EVERY) {
            return None;
        }
        self.latest = Some(now);
        Some(std::mem::take(&mut self.held_back))
    }
}

/// Which of one node's failures and returns to log. However it flaps, a return is logged only
/// after a failure that was.
#[derive(Debug, Default)]
pub struct Outage {
    since: Option<Duration>,
    is_logged: bool,
    throttle: Throttle,
}

impl Outage {
    /// No connection could be made. If a line is due, gives the failures since the last line, and
    /// how long the outage has lasted.
    pub fn failed(&mut self, now: Duration) -> Option<(u64, Duration)> {
        let since = *self.since.get_or_insert(now);
        let failures = self.throttle.admit(now)?;
        self.is_logged = true;
        Some((failures, now.saturating_sub(since)))
    }

    /// The node has answered. If a line is due, gives how long the outage lasted.
    pub fn ended(&mut self, now: Duration) -> Option<Duration> {
        let since = self.since.take()?;
        std::mem::take(&mut self.is_logged).then(|| now.saturating_sub(since))
    }
}

/// Whether the text of an error, as drivers display or debug it, shows a conflict. It may be a
/// user's data, so this is good for a warning and never for a retry.
pub fn shows_a_conflict(text: &str) -> bool {
    const SIGNS: [&str; 11] = [
        "could not serialize access",
        "deadlock detected",
        "Restart read required",
        "restart transaction: ",
        "SQLSTATE 40001",
        "SQLSTATE 40P01",
        // sqlx
        "code: \"40001\"",
        "code: \"40P01\"",
        // tokio-postgres
        "SqlState(E40001)",
        "SqlState(E40P01)",
        // Diesel
        "DatabaseError(SerializationFailure",
    ];
    SIGNS.iter().any(|sign| text.contains(sign))
}
