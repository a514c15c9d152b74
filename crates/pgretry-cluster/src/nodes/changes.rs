//! Hearing that a writer has been found, or a node has been left.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use super::state::Cluster;

pub struct Changes(pub(super) watch::Receiver<()>);

impl Changes {
    /// Returns once there has been a change since it last returned, or since it was made.
    pub async fn next(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

/// A call's sleeps, which a change cuts short. The call then says how much longer to sleep.
#[derive(Default)]
pub struct Sleeper(Option<Changes>);

impl Sleeper {
    pub async fn sleep(&mut self, cluster: &Cluster, pause: Duration) {
        match &mut self.0 {
            Some(changes) => drop(timeout(pause, changes.next()).await),
            // A change may have come since the call chose its pause, so it must be asked again.
            None => self.0 = Some(cluster.changes()),
        }
    }
}
