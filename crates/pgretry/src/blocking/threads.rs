//! The threads behind every blocking `Db`: one for timers and upkeep, and helpers for its I/O.

use std::cell::Cell;
use std::sync::LazyLock;

use pgretry_cluster::error::{Fault, FaultKind};
use tokio::runtime::{Builder, Handle, Runtime};

/// Helpers start on demand. Those that wait for a pool or a silent socket must leave room for a
/// COMMIT.
const MAX_HELPERS: usize = 10_000;

thread_local! {
    static IS_OURS: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn runtime() -> &'static Handle {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        // Only this kind of runtime can move its tasks away from a thread that blocks.
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(1).enable_time().max_blocking_threads(MAX_HELPERS);
        builder.thread_name("pgretry").on_thread_start(|| IS_OURS.set(true));
        builder.build().expect("a runtime with no I/O driver needs no resource")
    });
    RUNTIME.handle()
}

/// Runs the application's code. While it blocks, another thread keeps the timers that every call
/// in the process depends on.
pub(super) fn let_block(work: impl FnOnce()) {
    if IS_OURS.get() { tokio::task::block_in_place(work) } else { work() }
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
