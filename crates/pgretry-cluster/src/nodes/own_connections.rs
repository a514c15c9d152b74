//! The connections that pgretry opens beside the pool.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, OwnedMutexGuard, OwnedSemaphorePermit};
use tokio::time::{Instant, sleep};

use crate::error::Fault;
use crate::plumbing::spawn;
use crate::sql::{DbConnection, Sql};

/// Long enough to serve a run of questions, and too short to be cut as idle.
const KEPT_FOR: Duration = Duration::from_secs(2);

/// A connection that counts against a limit until it is closed.
pub(super) struct Counted {
    pub(super) session: Box<dyn DbConnection>,
    pub(super) _permit: Option<OwnedSemaphorePermit>,
}

impl DbConnection for Counted {
    fn sql(&mut self) -> &mut dyn Sql {
        self.session.sql()
    }
}

type Idle = Option<(Box<dyn DbConnection>, Instant)>;

/// One connection that is opened when needed, lent to one user at a time, and closed when idle.
#[derive(Default)]
pub(super) struct Kept(Arc<Mutex<Idle>>);

pub(super) struct Borrowed {
    session: Box<dyn DbConnection>,
    place: OwnedMutexGuard<Idle>,
}

impl Kept {
    pub(super) async fn borrow(
        &self,
        log_in: impl Future<Output = Result<Box<dyn DbConnection>, Fault>>,
    ) -> Result<Borrowed, Fault> {
        let mut place = self.0.clone().lock_owned().await;
        let session = match place.take() {
            Some((session, _)) => session,
            None => log_in.await?,
        };
        Ok(Borrowed { session, place })
    }

    /// Closes it, unless it is in use.
    pub(super) fn close(&self) {
        if let Ok(mut place) = self.0.try_lock() {
            *place = None;
        }
    }
}

impl DbConnection for Borrowed {
    fn sql(&mut self) -> &mut dyn Sql {
        self.session.sql()
    }

    // Recovery asks its questions on this connection, so it would wait for itself.
    fn is_worth_recovering(&self) -> bool {
        false
    }

    fn release(mut self: Box<Self>, _: Duration) {
        let place = Arc::downgrade(OwnedMutexGuard::mutex(&self.place));
        *self.place = Some((self.session, Instant::now()));
        spawn(async move {
            sleep(KEPT_FOR).await;
            if let Some(place) = place.upgrade() {
                place.lock().await.take_if(|(_, since)| since.elapsed() >= KEPT_FOR);
            }
        });
    }
}
