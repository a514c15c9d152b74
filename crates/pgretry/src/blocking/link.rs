//! A blocking connection, as the retry loop sees it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::future::BoxFuture;
use pgretry_cluster::error::Fault;
use pgretry_cluster::sql::{DbConnection, Sql, StepFuture};
use r2d2::{Pool, PooledConnection};
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::manager::Manager;
use super::threads::{DroppedOnHelper, on_helper};

/// Whoever uses the connection holds its lock, also after the step's future has been dropped. So
/// steps keep their order, and the connection returns to its pool only after the last.
pub struct Link<M: Manager> {
    held: Arc<Mutex<DroppedOnHelper<Held<M>>>>,
    must_discard: Arc<AtomicBool>,
}

pub(super) enum Origin<M: Manager> {
    Pool(PooledConnection<M>, Pool<M>),
    Direct(M::Connection),
}

struct Held<M: Manager> {
    origin: Option<Origin<M>>,
    must_discard: Arc<AtomicBool>,
}

impl<M: Manager> Drop for Held<M> {
    fn drop(&mut self) {
        if let Some(Origin::Pool(mut conn, pool)) = self.origin.take()
            && self.must_discard.load(SeqCst)
        {
            M::spoil(&mut conn);
            drop(conn);
            // With a `min_idle` of 0, r2d2 would open none in its place for those who already wait.
            if pool.state().idle_connections == 0 {
                drop(pool.get_timeout(Duration::ZERO));
            }
        }
    }
}

/// The use of the connection, on any thread.
pub(super) struct Loan<M: Manager>(OwnedMutexGuard<DroppedOnHelper<Held<M>>>);

impl<M: Manager> Loan<M> {
    pub(super) fn connection(&mut self) -> &mut M::Connection {
        match self.0.get_mut().origin.as_mut().expect("the connection is only taken on drop") {
            Origin::Pool(conn, _) => conn,
            Origin::Direct(conn) => conn,
        }
    }
}

impl<M: Manager> Link<M> {
    pub(super) fn new(origin: Origin<M>) -> Self {
        let must_discard = Arc::<AtomicBool>::default();
        let held =
            DroppedOnHelper::new(Held { origin: Some(origin), must_discard: must_discard.clone() });
        Self { held: Arc::new(Mutex::new(held)), must_discard }
    }

    pub(super) async fn lend(&self) -> Loan<M> {
        Loan(self.held.clone().lock_owned().await)
    }

    pub(super) fn step<T: Send + 'static>(
        &self,
        step: impl FnOnce(&mut M::Connection) -> Result<T, Fault> + Send + 'static,
    ) -> StepFuture<'_, T> {
        Box::pin(async move {
            let mut loan = self.lend().await;
            on_helper(move || step(loan.connection())).await
        })
    }

    /// Runs the driver suite's work, on a helper thread. It gives `None` if the work panics.
    #[doc(hidden)]
    pub fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut M::Connection) -> T + Send + 'static,
    ) -> BoxFuture<'_, Option<T>> {
        Box::pin(async move { self.step(|conn| Ok(work(conn))).await.ok() })
    }

    fn depth(&self) -> Option<u32> {
        M::depth(Loan(self.held.clone().try_lock_owned().ok()?).connection())
    }
}

impl<M: Manager> DbConnection for Link<M> {
    fn sql(&mut self) -> &mut dyn Sql {
        self
    }

    fn discard(self: Box<Self>) {
        self.must_discard.store(true, SeqCst);
    }
}

impl<M: Manager> Sql for Link<M> {
    fn batch<'a>(&'a mut self, sql: &'a str) -> StepFuture<'a, ()> {
        let sql = sql.to_owned();
        self.step(move |conn| M::batch(conn, &sql))
    }

    fn text<'a>(
        &'a mut self,
        sql: &'a str,
        params: &'a [&'a str],
    ) -> StepFuture<'a, Option<String>> {
        let sql = sql.to_owned();
        let params = Vec::from_iter(params.iter().map(|&p| p.to_owned()));
        self.step(move |conn| M::text(conn, &sql, &Vec::from_iter(params.iter().map(|p| &**p))))
    }

    fn in_transaction(&self) -> Option<bool> {
        self.depth().map(|depth| depth > 0)
    }

    fn left_nested_open(&mut self) -> bool {
        self.depth() > Some(1)
    }

    fn forget_statements(&mut self) -> StepFuture<'_, ()> {
        self.step(|conn| {
            M::forget_statements(conn);
            Ok(())
        })
    }
}

impl<M: Manager> fmt::Debug for Link<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link").finish_non_exhaustive()
    }
}
