//! When to prune: while calls are coming in, and rows may have expired.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use super::DatabaseInfo;
use crate::plumbing::lock;

const EVERY: Duration = Duration::from_secs(5);
/// Where the ledger's key is random, finding the expired rows takes a scan.
const EVERY_IF_SCANNING: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct PruneSchedule(Mutex<Schedule>);

#[derive(Default)]
struct Schedule {
    first_call: Option<Instant>,
    latest_round: Option<Instant>,
    round: Option<tokio::task::JoinHandle<()>>,
}

impl PruneSchedule {
    pub(super) fn start_if_due<F>(&self, info: &DatabaseInfo, round: impl FnOnce() -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let Some(installation) = info.installed.installation() else {
            return;
        };
        let now = Instant::now();
        let lifetime = installation.token_seconds.saturating_add(installation.grace_seconds);
        let every = if info.node.can().has_own_storage { EVERY_IF_SCANNING } else { EVERY };
        let mut schedule = lock(&self.0);
        let in_use_for = now - *schedule.first_call.get_or_insert(now);
        let due = (info.backlog || in_use_for.as_secs() > lifetime)
            && schedule.latest_round.is_none_or(|latest| now - latest >= every)
            && schedule.round.as_ref().is_none_or(|round| round.is_finished());
        if due {
            schedule.latest_round = Some(now);
            schedule.round = Some(tokio::spawn(round()));
        }
    }
}
