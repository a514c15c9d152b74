//! What tokio-postgres and diesel-async share: deadpool, and tokio-postgres underneath.

use std::error::Error as StdError;

use deadpool::managed::{Manager, Object, Pool, PoolError, TimeoutType};
use futures_util::future::BoxFuture;
use tokio_postgres::{CancelToken, NoTls};

use crate::error::{Fault, FaultKind};
use crate::sql::{Session, Source, Sql, Step, Usage};

/// A deadpool manager whose connections pgretry can use.
pub trait Managed: Manager<Type: Session, Error: StdError + Sync + 'static> + 'static {
    fn connect_fault(error: Self::Error) -> Fault;

    fn address(&self) -> Option<String> {
        None
    }
}

pub(super) async fn checkout<M: Managed>(pool: &Pool<M>) -> Result<Box<Object<M>>, Fault> {
    pool.get().await.map(Box::new).map_err(|error| match error {
        PoolError::Backend(error) => M::connect_fault(error),
        PoolError::Timeout(TimeoutType::Wait) => Fault::new(FaultKind::PoolTimeout).because(error),
        PoolError::Timeout(_) => Fault::new(FaultKind::TimedOut).because(error),
        PoolError::PostCreateHook(_) => Fault::new(FaultKind::Lost).because(error),
        _ => Fault::setup("the pool is closed, or has timeouts but no runtime").because(error),
    })
}

impl<M: Managed> Source for Pool<M> {
    fn pooled(&self) -> Step<'_, Box<dyn Session>> {
        Box::pin(async move { Ok(checkout(self).await? as _) })
    }

    fn direct(&self) -> Step<'_, Box<dyn Session>> {
        Box::pin(async move {
            let mut connection = self.manager().create().await.map_err(M::connect_fault)?;
            // The manager would keep a reference to the connection for as long as the pool lives.
            self.manager().detach(&mut connection);
            Ok(Box::new(connection) as _)
        })
    }

    fn address(&self) -> Option<String> {
        self.manager().address()
    }

    fn usage(&self) -> Usage {
        let status = self.status();
        Usage { open: status.size, idle: status.available, limit: status.max_size }
    }

    fn evict(&self) -> BoxFuture<'_, ()> {
        Box::pin(async move { drop(self.retain(|_, _| false)) })
    }
}

impl<M: Managed> Session for Object<M> {
    fn sql(&mut self) -> &mut dyn Sql {
        (**self).sql()
    }

    fn discard(self: Box<Self>) {
        drop(Object::take(*self));
    }
}

/// The pool keeps its TLS connector to itself, so this does nothing where the connection's settings
/// require TLS.
pub(super) fn cancel(token: CancelToken) -> Option<BoxFuture<'static, ()>> {
    Some(Box::pin(async move { drop(token.cancel_query(NoTls).await) }))
}
