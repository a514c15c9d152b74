//! The threads that serve clients. A session stays on one, which is about a tenth faster than
//! threads that wake each other to share out every message.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

/// The running threads. Dropping this ends all their tasks, and waits for that.
pub(super) struct Threads(Vec<(oneshot::Sender<()>, JoinHandle<()>)>);

/// The threads' runtimes. Each session holds a clone of its runtime's `Arc`, which so counts the load.
pub(super) struct Runtimes(Vec<Arc<Handle>>);

impl Threads {
    /// With a `count` of 0, sessions run on the caller's runtime.
    pub(super) fn start(count: usize) -> io::Result<(Self, Runtimes)> {
        let mut threads = Self(Vec::new());
        let mut runtimes = Vec::new();
        for _ in 0..count {
            let (end, ended) = oneshot::channel();
            let (started, handle) = std::sync::mpsc::channel();
            // A runtime must not be dropped in async code, as one that found no thread would be.
            let serve = move || match Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    drop(started.send(Ok(runtime.handle().clone())));
                    let _ = runtime.block_on(ended);
                    // To drop it would be to wait for a host's look-up that hangs.
                    runtime.shutdown_background();
                }
                Err(error) => drop(started.send(Err(error))),
            };
            threads.0.push((end, thread::Builder::new().name("sessions".into()).spawn(serve)?));
            runtimes.push(Arc::new(handle.recv().map_err(io::Error::other)??));
        }
        Ok((threads, Runtimes(runtimes)))
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        // A session that is dropped logs its ticket, which must come before the process exits.
        let (ends, threads): (Vec<_>, Vec<_>) = self.0.drain(..).unzip();
        drop(ends);
        for thread in threads {
            drop(thread.join());
        }
    }
}

impl Runtimes {
    /// Runs the session on the thread that has the fewest.
    pub(super) fn spawn(
        &self,
        sessions: &mut JoinSet<()>,
        session: impl Future<Output = ()> + Send + 'static,
    ) {
        let Some(runtime) = self.0.iter().min_by_key(|runtime| Arc::strong_count(runtime)) else {
            sessions.spawn(session);
            return;
        };
        // Boxed, or the block would hold the future twice.
        let place = runtime.clone();
        let session = Box::pin(session);
        let counted = async move {
            session.await;
            drop(place);
        };
        sessions.spawn_on(counted, runtime);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::future::pending;

    use tokio::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn sessions_are_spread_over_the_threads_and_end_with_them() {
        let (threads, runtimes) = Threads::start(3).unwrap();
        let mut sessions = JoinSet::new();
        let (tell, mut told) = mpsc::unbounded_channel();
        let mut used = HashSet::new();
        for tell in [tell.clone(), tell.clone(), tell] {
            runtimes.spawn(&mut sessions, async move {
                tell.send(thread::current().id()).unwrap();
                pending::<()>().await;
            });
            used.insert(told.recv().await.unwrap());
        }
        assert_eq!(used.len(), 3);

        drop(threads);
        assert!(told.is_closed());
    }
}
