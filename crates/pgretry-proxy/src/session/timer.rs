//! A session's timer.

use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use futures_util::FutureExt;
use pgretry_session::SessionEnv;
use tokio::time::{Sleep, sleep};

/// Each request is timed, and setting a timer can take a system call. So one that expires early
/// enough is left as it is, and most requests set none.
#[derive(Default)]
pub(crate) struct Timer(Option<(Duration, Pin<Box<Sleep>>)>);

impl Timer {
    /// Whether to look at the clock again, in order not to miss `at`.
    pub(crate) fn poll_expired(
        &mut self,
        cx: &mut Context<'_>,
        at: Duration,
        env: &dyn SessionEnv,
    ) -> bool {
        self.0.take_if(|(set_for, _)| at < *set_for);
        let set = || (at, Box::pin(sleep(at.saturating_sub(env.now()))));
        self.0.get_or_insert_with(set);
        self.0.take_if(|(_, timer)| timer.poll_unpin(cx).is_ready()).is_some()
    }
}
