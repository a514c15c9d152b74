//! How many replays have lately left an error in the server's log.

use std::sync::Mutex;
use std::time::Duration;

use crate::plumbing::lock;

const MOST: u32 = 10;
const PERIOD: Duration = Duration::from_secs(60);

/// No driver shows the rows that BEGIN's message returns, so a claim that is sent with it can only
/// be refused by an error. While replays are frequent, claims take a round trip of their own.
#[derive(Default)]
pub(crate) struct LoggedReplays(Mutex<Option<(Duration, u32)>>);

impl LoggedReplays {
    pub(crate) fn are_few(&self, now: Duration) -> bool {
        lock(&self.0)
            .is_none_or(|(since, count)| count < MOST || now.saturating_sub(since) >= PERIOD)
    }

    pub(crate) fn add_one(&self, now: Duration) {
        let mut period = lock(&self.0);
        *period = match *period {
            Some((since, count)) if now.saturating_sub(since) < PERIOD => Some((since, count + 1)),
            _ => Some((now, 1)),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::{LoggedReplays, MOST, PERIOD};

    #[test]
    fn each_period_has_its_own_allowance() {
        let replays = LoggedReplays::default();
        for now in [PERIOD, 2 * PERIOD] {
            for _ in 0..MOST {
                assert!(replays.are_few(now));
                replays.add_one(now);
            }
            assert!(!replays.are_few(now));
        }
    }
}
