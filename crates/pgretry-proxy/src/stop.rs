//! How far a proxy has come in stopping.

use tokio::sync::watch;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Serving,
    /// Each session ends once it is between transactions.
    Draining,
    /// Each session ends where it stands.
    CuttingOff,
}

#[derive(Clone)]
pub(crate) struct Stop(watch::Receiver<Stage>);

impl Stop {
    pub(crate) fn of(proxy: &watch::Sender<Stage>) -> Self {
        Self(proxy.subscribe())
    }

    pub(crate) fn stage(&self) -> Stage {
        *self.0.borrow()
    }

    /// Returns `stage` once the proxy has come that far, or is gone.
    pub(crate) async fn reached(&self, stage: Stage) -> Stage {
        drop(self.0.clone().wait_for(|now| *now >= stage).await);
        stage
    }

    /// `None` if the proxy comes to `stage` before the work is done.
    pub(crate) async fn before<T>(&self, stage: Stage, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            done = work => Some(done),
            _ = self.reached(stage) => None,
        }
    }
}
