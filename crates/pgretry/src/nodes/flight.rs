//! One check on behalf of everyone who waits for it.

use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::drivers::Step;
use crate::fault::Fault;

#[derive(Default)]
pub(super) struct Flight(Mutex<Option<(Instant, Result<(), Fault>)>>);

impl Flight {
    /// Runs `check`, or takes the result of one that ended while this caller waited. If the caller
    /// that runs it is dropped, the next one runs its own.
    pub(super) async fn join(&self, check: Step<'_, ()>) -> Result<(), Fault> {
        self.join_since(Instant::now(), check).await
    }

    /// As [`join`](Self::join), but any result from after `since` will do.
    pub(super) async fn join_since(
        &self,
        since: Instant,
        check: Step<'_, ()>,
    ) -> Result<(), Fault> {
        let mut latest = self.0.lock().await;
        if let Some((_, result)) = latest.as_ref().filter(|(ended, _)| *ended > since) {
            return result.clone();
        }
        let result = check.await;
        *latest = Some((Instant::now(), result.clone()));
        result
    }
}
