//! Watching a fixture's sessions on the server.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};
use pgretry_lab::wait_until;

use crate::{Fixture, Queries};

/// The most connections that pgretry opens beside a pool while no commit is in doubt.
pub const EXTRA_CONNECTIONS: i64 = 5;

/// A condition on `pg_stat_activity`.
pub const BLOCKED: &str = "wait_event_type = 'Lock'";

impl Fixture {
    /// How many of the sessions that came through the relay meet a condition.
    pub async fn sessions(&self, condition: &str) -> i64 {
        let ours = format!("application_name = '{}'", self.schema);
        self.number(&format!("SELECT count(*) FROM pg_stat_activity WHERE {ours} AND {condition}"))
            .await
    }

    /// The result of `work`, and the most sessions that the server had for us meanwhile.
    pub async fn most_sessions<T>(&self, work: impl Future<Output = T>) -> (T, i64) {
        let mut most = 0;
        let counting = async {
            loop {
                most = most.max(self.sessions("true").await);
                tokio::time::sleep(Duration::from_millis(40)).await;
            }
        };
        let result = match select(pin!(work), pin!(counting)).await {
            Either::Left((result, _)) | Either::Right((result, _)) => result,
        };
        (result, most)
    }

    /// Waits until this many of the pools' sessions meet a condition on `pg_stat_activity`.
    pub async fn wait_for_sessions(&self, count: i64, condition: &str) {
        let sql = format!(
            "SELECT count(*) FROM pg_stat_activity WHERE application_name = '{}' AND {condition}",
            self.schema
        );
        wait_until(&sql, async || self.number(&sql).await == count).await.unwrap();
    }

    /// Waits until some backend waits for a lock that `direct` holds.
    pub async fn wait_for_a_blocked_backend(&self) {
        let blocked =
            "pg_locks WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid))";
        wait_until("a backend is blocked", async || self.direct.count(blocked).await > 0)
            .await
            .unwrap();
    }
}
