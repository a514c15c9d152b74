//! Replays after a conflict take turns, so that they do not all defeat each other again.

use std::time::Duration;

use pgretry_cluster::nodes::Turns;
use pgretry_cluster::plumbing::spawn;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

/// The client goes on with its transaction after the replay, and may take any time over that.
const MAX_TURN: Duration = Duration::from_millis(250);

/// Dropping it gives the turn up.
pub(crate) struct ReplayTurn(oneshot::Sender<bool>);

impl ReplayTurn {
    /// The transaction that first failed longest ago goes first. It waits no longer than `max_wait`.
    pub(crate) async fn take(
        turns: &Turns,
        first_failed: Instant,
        conflicts: u32,
        max_wait: Duration,
    ) -> Self {
        let turn = turns.take("replay", first_failed, conflicts, max_wait).await;
        let (end, ended) = oneshot::channel();
        spawn(async move {
            if let Ok(conflicted) = timeout(MAX_TURN, ended).await.unwrap_or(Ok(false)) {
                turn.end(conflicted);
            }
        });
        Self(end)
    }

    pub(crate) fn end(self, conflicted: bool) {
        // It may have run out already.
        let _ = self.0.send(conflicted);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_client_that_lingers_holds_nobody_up_for_long() {
        let turns = Turns::default();
        let start = Instant::now();
        let alone = 9;
        turns.take("replay", start, 0, Duration::MAX).await.end(true);
        let take = || ReplayTurn::take(&turns, start, alone, Duration::MAX);
        let mut lingering = take().await;
        assert!(take().now_or_never().is_none());

        timeout(Duration::from_secs(60), lingering.0.closed()).await.unwrap();
        assert!(take().now_or_never().is_some());
    }
}
