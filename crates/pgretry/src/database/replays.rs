//! How many replays have lately left an error in the server's log.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::plumbing::lock;

const MOST: u32 = 10;
const PERIOD: Duration = Duration::from_secs(60);

/// No driver shows the rows that BEGIN's message returns, so a claim that is sent with it can only
/// be refused by an error. While replays are frequent, claims take a round trip of their own.
#[derive(Default)]
pub(crate) struct LoggedReplays(Mutex<Option<(Instant, u32)>>);

impl LoggedReplays {
    pub(crate) fn are_few(&self) -> bool {
        lock(&self.0).is_none_or(|(since, count)| count < MOST || since.elapsed() >= PERIOD)
    }

    pub(crate) fn add_one(&self) {
        let mut period = lock(&self.0);
        *period = match *period {
            Some((since, count)) if since.elapsed() < PERIOD => Some((since, count + 1)),
            _ => Some((Instant::now(), 1)),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::{LoggedReplays, MOST, PERIOD};

    #[tokio::test(start_paused = true)]
    async fn each_period_has_its_own_allowance() {
        let replays = LoggedReplays::default();
        for _ in 0..2 {
            for _ in 0..MOST {
                assert!(replays.are_few());
                replays.add_one();
            }
            assert!(!replays.are_few());
            tokio::time::advance(PERIOD).await;
        }
    }
}
