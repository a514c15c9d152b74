//! What tokio-postgres and diesel-async share: deadpool, and tokio-postgres underneath.

use std::error::Error as StdError;

use deadpool::managed::{Manager, Object, Pool, PoolError, TimeoutType};
use futures_util::future::BoxFuture;
use pgretry_cluster::error::{Fault, FaultKind};
use pgretry_cluster::sql::{ConnectionSource, DbConnection, StepFuture, Usage};
use tokio_postgres::{CancelToken, NoTls};

/// A deadpool manager whose connections pgretry can use.
pub(super) trait Managed:
    Manager<Error: StdError + Sync + 'static> + Sized + 'static
{
    fn connect_fault(error: Self::Error) -> Fault;
    fn pooled(connection: Object<Self>) -> Box<dyn DbConnection>;
    fn direct(connection: Self::Type) -> Box<dyn DbConnection>;

    fn address(&self) -> Option<String> {
        None
    }
}

pub(super) async fn checkout<M: Managed>(pool: &Pool<M>) -> Result<Object<M>, Fault> {
    pool.get().await.map_err(|error| match error {
        PoolError::Backend(error) => M::connect_fault(error),
        PoolError::Timeout(TimeoutType::Wait) => Fault::new(FaultKind::PoolTimeout).because(error),
        PoolError::Timeout(_) => Fault::new(FaultKind::TimedOut).because(error),
        PoolError::PostCreateHook(_) => Fault::new(FaultKind::Lost).because(error),
        _ => Fault::setup("the pool is closed, or has timeouts but no runtime").because(error),
    })
}

pub(super) struct DeadpoolSource<M: Managed>(pub(super) Pool<M>);

impl<M: Managed> ConnectionSource for DeadpoolSource<M> {
    fn pooled(&self) -> StepFuture<'_, Box<dyn DbConnection>> {
        Box::pin(async move { checkout(&self.0).await.map(M::pooled) })
    }

    fn direct(&self) -> StepFuture<'_, Box<dyn DbConnection>> {
        Box::pin(async move {
            let mut connection = self.0.manager().create().await.map_err(M::connect_fault)?;
            // The manager would keep a reference to the connection for as long as the pool lives.
            self.0.manager().detach(&mut connection);
            Ok(M::direct(connection))
        })
    }

    fn address(&self) -> Option<String> {
        self.0.manager().address()
    }

    fn usage(&self) -> Usage {
        let status = self.0.status();
        Usage { open: status.size, idle: status.available, limit: status.max_size }
    }

    fn evict(&self) -> BoxFuture<'_, ()> {
        Box::pin(async move { drop(self.0.retain(|_, _| false)) })
    }
}

/// The pool keeps its TLS connector to itself, so this does nothing where the connection's settings
/// require TLS.
pub(super) fn cancel(token: CancelToken) -> Option<BoxFuture<'static, ()>> {
    Some(Box::pin(async move { drop(token.cancel_query(NoTls).await) }))
}
