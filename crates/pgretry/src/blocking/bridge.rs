//! An r2d2 pool as a driver of the retry loop.

use std::error::Error as StdError;
use std::sync::Arc;
use std::time::Instant;
use std::{fmt, iter};

use futures_util::future::BoxFuture;
use pgretry_cluster::error::{Fault, FaultKind};
use pgretry_cluster::sql::{
    Begin, ConnectionSource, DbConnection, Prelude, Sql, StepFuture, Usage,
};
use r2d2::{Pool, PooledConnection};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::link::{Link, Origin};
use super::manager::Manager;
use super::threads::{DroppedOnHelper, on_helper};
use crate::call::{Driver, Reach, Sealed, commit_by_text, roll_back_after_error};

/// A pool, and a manager that connects beside it.
pub struct Bridge<M: Manager> {
    parts: Arc<DroppedOnHelper<(Pool<M>, M)>>,
    /// A wait in r2d2 takes a thread, and goes on after its call has given up. So only as many wait
    /// there as the pool has connections, and the rest wait here.
    waiting: Arc<Semaphore>,
}

impl<M: Manager> Bridge<M> {
    /// [`Db::new`](crate::blocking::Db::new) describes both.
    pub fn new(pool: Pool<M>, manager: M) -> Self {
        let waiting = Semaphore::new(Semaphore::MAX_PERMITS.min(pool.max_size() as usize)).into();
        Self { parts: Arc::new(DroppedOnHelper::new((pool, manager))), waiting }
    }

    pub(super) fn pool(&self) -> &Pool<M> {
        &self.parts.get().0
    }

    fn link(&self, conn: PooledConnection<M>) -> Box<Link<M>> {
        Box::new(Link::new(Origin::Pool(conn, self.pool().clone())))
    }
}

impl<M: Manager> Driver for Bridge<M> {
    type Error = M::QueryError;
    type Connection = Link<M>;
    type Transaction<'c> = Link<M>;
    type Pooled = Link<M>;
    type Open<'c> = &'c mut Link<M>;

    const CONNECTION_IN_TRANSACTION: Option<Reach<Self>> = Some(|open| &mut **open);
    const STATEMENT_IN_TRANSACTION: Option<Reach<Self>> =
        if M::STATEMENT_IN_TRANSACTION { Self::CONNECTION_IN_TRANSACTION } else { None };
    const HIDES_CONTEXT: bool = M::HIDES_CONTEXT;
    const LOOKS_UP_TYPES_LATE: bool = M::LOOKS_UP_TYPES_LATE;

    fn source(&self) -> Box<dyn ConnectionSource> {
        Box::new(self.clone())
    }

    fn checkout(&self, _: bool) -> StepFuture<'_, Box<Link<M>>> {
        let bridge = self.clone();
        let limit = self.pool().connection_timeout();
        Box::pin(async move {
            let timed_out = Fault::new(FaultKind::PoolTimeout);
            let started = Instant::now();
            let Ok(place) = timeout(limit, self.waiting.clone().acquire_owned()).await else {
                return Err(timed_out);
            };
            on_helper(move || {
                let conn = bridge.pool().get_timeout(limit.saturating_sub(started.elapsed()));
                drop(place);
                conn.map(|conn| bridge.link(conn)).map_err(|error| timed_out.because(error))
            })
            .await
        })
    }

    fn connection(pooled: &mut Link<M>) -> &mut Link<M> {
        pooled
    }

    fn begin<'c>(pooled: &'c mut Link<M>, begin: Begin) -> StepFuture<'c, Self::Open<'c>> {
        Box::pin(async move {
            let begun = pooled.step(move |conn| M::begin(conn, &begin.sql())).await;
            roll_back_after_error(pooled, begun).await.map(|()| pooled)
        })
    }

    fn handle<'a, 'c>(open: &'a Self::Open<'c>) -> &'a Self::Transaction<'c> {
        open
    }

    fn handle_mut<'a, 'c>(open: &'a mut Self::Open<'c>) -> &'a mut Self::Transaction<'c> {
        open
    }

    fn sql<'a>(open: &'a mut Self::Open<'_>) -> &'a mut dyn Sql {
        &mut **open
    }

    fn commit<'c>(open: Self::Open<'c>, prelude: Option<Prelude>) -> StepFuture<'c, ()> {
        Box::pin(commit_by_text(open, prelude))
    }

    fn rollback<'c>(open: Self::Open<'c>) -> StepFuture<'c, ()> {
        open.batch("ROLLBACK")
    }

    fn recognise(error: &(dyn StdError + 'static)) -> Option<Fault> {
        M::recognise(error)
    }
}

impl<M: Manager> Sealed for Bridge<M> {}

impl<M: Manager> ConnectionSource for Bridge<M> {
    fn pooled(&self) -> StepFuture<'_, Box<dyn DbConnection>> {
        Box::pin(async move { Ok(self.checkout(false).await? as _) })
    }

    fn direct(&self) -> StepFuture<'_, Box<dyn DbConnection>> {
        let bridge = self.clone();
        Box::pin(on_helper(move || {
            let conn = bridge.parts.get().1.connect().map_err(M::connect_fault)?;
            Ok(Box::new(Link::<M>::new(Origin::Direct(conn))) as _)
        }))
    }

    // It keeps its thread until the server or the system ends it.
    fn can_abandon_login(&self) -> bool {
        false
    }

    fn usage(&self) -> Usage {
        let state = self.pool().state();
        let limit = self.pool().max_size() as usize;
        Usage { open: state.connections as usize, idle: state.idle_connections as usize, limit }
    }

    fn evict(&self) -> BoxFuture<'_, ()> {
        let bridge = self.clone();
        let evicting = on_helper(move || {
            let pool = bridge.pool();
            let idle = iter::from_fn(|| pool.try_get()).take(bridge.usage().idle);
            // All are taken first, or the pool's new connections would be taken in their place.
            for conn in Vec::from_iter(idle) {
                bridge.link(conn).discard();
            }
            Ok(())
        });
        Box::pin(async move { drop(evicting.await) })
    }
}

impl<M: Manager> Clone for Bridge<M> {
    fn clone(&self) -> Self {
        Self { parts: self.parts.clone(), waiting: self.waiting.clone() }
    }
}

impl<M: Manager> fmt::Debug for Bridge<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bridge").finish_non_exhaustive()
    }
}
