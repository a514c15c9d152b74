//! The threads behind every blocking `Db`: one for timers and upkeep, and helpers for its I/O.

use std::future::pending;
use std::sync::LazyLock;
use std::thread;

use tokio::runtime::{Builder, Handle};

use crate::error::{Fault, FaultKind};

/// Helpers start on demand. Those that wait for a pool or a silent socket must leave room for a
/// COMMIT.
const MOST_HELPERS: usize = 10_000;

pub(super) fn runtime() -> &'static Handle {
    static RUNTIME: LazyLock<Handle> = LazyLock::new(|| {
        let mut builder = Builder::new_current_thread();
        builder.enable_time().max_blocking_threads(MOST_HELPERS).thread_name("pgretry-io");
        let runtime = builder.build().expect("a runtime with no I/O driver needs no resource");
        let handle = runtime.handle().clone();
        let keeper = thread::Builder::new().name("pgretry".to_owned());
        keeper.spawn(move || runtime.block_on(pending::<()>())).expect("failed to spawn a thread");
        handle
    });
    &RUNTIME
}

/// If the future is dropped, `step` still runs to its end.
pub(super) async fn on_helper<T: Send + 'static>(
    step: impl FnOnce() -> Result<T, Fault> + Send + 'static,
) -> Result<T, Fault> {
    let joined = runtime().spawn_blocking(step).await;
    joined.unwrap_or_else(|panic| Err(Fault::new(FaultKind::Lost).because(panic)))
}

/// Closing a connection can block, and with `postgres` it panics in an async task.
pub(super) struct DroppedOnHelper<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> DroppedOnHelper<T> {
    pub(super) fn new(value: T) -> Self {
        Self(Some(value))
    }

    pub(super) fn get(&self) -> &T {
        self.0.as_ref().expect("the value is only taken on drop")
    }

    pub(super) fn get_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("the value is only taken on drop")
    }
}

impl<T: Send + 'static> Drop for DroppedOnHelper<T> {
    fn drop(&mut self) {
        let value = self.0.take();
        runtime().spawn_blocking(move || drop(value));
    }
}
