//! diesel-async, pooled by deadpool or bb8.

use std::error::Error as StdError;
use std::ops::DerefMut;

use diesel::connection::{CacheSize, TransactionManagerStatus};
use diesel::result::{ConnectionError, Error};
use diesel_async::pooled_connection::{AsyncDieselConnectionManager, PoolError, bb8};
use diesel_async::{
    AnsiTransactionManager, AsyncConnection, AsyncPgConnection, RunQueryDsl, SimpleAsyncConnection,
    TransactionManager,
};
use futures_util::future::{BoxFuture, join_all};
use pgretry_cluster::error::{Fault, FaultKind};
use pgretry_cluster::sql::{
    Begin, ConnectionSource, DbConnection, Prelude, Sql, StepFuture, Usage,
};
use pgretry_core::ServerError;

use super::deadpool::{self, DeadpoolSource, Managed};
use super::diesel_query::TextQuery;
use super::labels::kind_by_label;
use crate::call::{Driver, Reach, Sealed};

type Manager = AsyncDieselConnectionManager<AsyncPgConnection>;
type Open<'c> = DieselAsync<&'c mut AsyncPgConnection>;
type DeadpoolConnection = ::deadpool::managed::Object<Manager>;
type Bb8Connection = bb8::PooledConnection<'static, AsyncPgConnection>;

/// A connection, as pgretry's own SQL uses it.
#[derive(Debug)]
pub struct DieselAsync<C>(C);

macro_rules! driver {
    ($pool:ty, $pooled:ty, $checkout:path, $source:path) => {
        impl Sealed for $pool {}

        impl Driver for $pool {
            type Error = Error;
            type Connection = AsyncPgConnection;
            type Transaction<'c> = AsyncPgConnection;
            type Pooled = DieselAsync<$pooled>;
            type Open<'c> = Open<'c>;

            const HIDES_CONTEXT: bool = true;
            // `get_result` and `first` return at the first row, and drop any error after it.
            const STATEMENT_IN_TRANSACTION: Option<Reach<Self>> = Some(|open| &mut *open.0);

            fn source(&self) -> Box<dyn ConnectionSource> {
                Box::new($source(self.clone()))
            }

            fn checkout(&self, _: bool) -> StepFuture<'_, Box<Self::Pooled>> {
                Box::pin(async move { Ok(Box::new(DieselAsync($checkout(self).await?))) })
            }

            fn connection(pooled: &mut Self::Pooled) -> &mut AsyncPgConnection {
                &mut pooled.0
            }

            fn begin<'c>(
                pooled: &'c mut Self::Pooled,
                how: Begin,
            ) -> StepFuture<'c, Self::Open<'c>> {
                Box::pin(begin(DieselAsync(&mut pooled.0), how))
            }

            fn handle<'a, 'c>(open: &'a Self::Open<'c>) -> &'a Self::Transaction<'c> {
                open.0
            }

            fn handle_mut<'a, 'c>(open: &'a mut Self::Open<'c>) -> &'a mut Self::Transaction<'c> {
                open.0
            }

            fn sql<'a>(open: &'a mut Self::Open<'_>) -> &'a mut dyn Sql {
                open
            }

            fn commit<'c>(open: Self::Open<'c>, prelude: Option<Prelude>) -> StepFuture<'c, ()> {
                Box::pin(commit(open, prelude))
            }

            fn rollback<'c>(mut open: Self::Open<'c>) -> StepFuture<'c, ()> {
                Box::pin(async move { end(&mut open, "ROLLBACK").await })
            }

            fn recognise(error: &(dyn StdError + 'static)) -> Option<Fault> {
                error.downcast_ref().map(work_fault)
            }
        }
    };
}

driver!(::deadpool::managed::Pool<Manager>, DeadpoolConnection, deadpool::checkout, DeadpoolSource);
driver!(bb8::Pool<AsyncPgConnection>, Bb8Connection, bb8_checkout, Bb8Source);

// Through Diesel, so that the closure's own `transaction()` makes a savepoint.
async fn begin(mut conn: Open<'_>, how: Begin) -> Result<Open<'_>, Fault> {
    let result = AnsiTransactionManager::begin_transaction_sql(&mut *conn.0, &how.sql()).await;
    roll_back_after_error(&mut conn, result.map_err(fault)).await?;
    Ok(conn)
}

async fn commit(mut conn: Open<'_>, prelude: Option<Prelude>) -> Result<(), Fault> {
    let result = Prelude::commit(prelude, &mut conn).await.and_then(|()| conn.rolled_back());
    roll_back_after_error(&mut conn, result).await
}

async fn roll_back_after_error(
    conn: &mut Open<'_>,
    result: Result<(), Fault>,
) -> Result<(), Fault> {
    if result.as_ref().is_err_and(|fault| fault.kind == FaultKind::Server) {
        // If this fails too, so does the ping that follows.
        let _ = end(conn, "ROLLBACK").await;
    }
    result
}

async fn end(conn: &mut Open<'_>, sql: &str) -> Result<(), Fault> {
    conn.batch(sql).await?;
    conn.rolled_back()
}

fn status(conn: &mut AsyncPgConnection) -> &mut TransactionManagerStatus {
    AnsiTransactionManager::transaction_manager_status_mut(conn)
}

impl Managed for Manager {
    fn connect_fault(error: PoolError) -> Fault {
        let found = match &error {
            PoolError::ConnectionError(ConnectionError::CouldntSetupConfiguration(inner))
            | PoolError::QueryError(inner) => work_fault(inner),
            // What a custom set-up, as TLS needs, usually makes of any error.
            PoolError::ConnectionError(ConnectionError::BadConnection(_)) => {
                Fault::new(FaultKind::Lost)
            }
            PoolError::ConnectionError(_) => Fault::new(FaultKind::Refused),
        };
        match found.kind {
            FaultKind::Application => found.seen_as(FaultKind::Refused),
            _ => found,
        }
        .because(error)
    }

    fn pooled(connection: DeadpoolConnection) -> Box<dyn DbConnection> {
        Box::new(DieselAsync(connection))
    }

    fn direct(connection: AsyncPgConnection) -> Box<dyn DbConnection> {
        Box::new(DieselAsync(Box::new(connection)))
    }
}

async fn bb8_checkout(pool: &bb8::Pool<AsyncPgConnection>) -> Result<Bb8Connection, Fault> {
    pool.get_owned().await.map_err(|error| match error {
        bb8::RunError::User(error) => Manager::connect_fault(error),
        bb8::RunError::TimedOut => Fault::new(FaultKind::PoolTimeout).because(error),
    })
}

struct Bb8Source(bb8::Pool<AsyncPgConnection>);

impl ConnectionSource for Bb8Source {
    fn pooled(&self) -> StepFuture<'_, Box<dyn DbConnection>> {
        Box::pin(async move { Ok(Box::new(DieselAsync(bb8_checkout(&self.0).await?)) as _) })
    }

    fn direct(&self) -> StepFuture<'_, Box<dyn DbConnection>> {
        Box::pin(async move {
            self.0.dedicated_connection().await.map(Manager::direct).map_err(Manager::connect_fault)
        })
    }

    fn usage(&self) -> Usage {
        let state = self.0.state();
        let limit = self.0.config().max_size as usize;
        Usage { open: state.connections as usize, idle: state.idle_connections as usize, limit }
    }

    fn evict(&self) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            // bb8 tests a connection as it lends it, and puts a silent one back if that is given up.
            let evict_one = |_| {
                let pool = self.0.clone();
                tokio::spawn(async move {
                    if let Ok(connection) = bb8_checkout(&pool).await {
                        Box::new(DieselAsync(connection)).discard();
                    }
                })
            };
            join_all((0..self.0.state().idle_connections).map(evict_one)).await;
        })
    }
}

impl DbConnection for DieselAsync<DeadpoolConnection> {
    fn sql(&mut self) -> &mut dyn Sql {
        self
    }

    fn discard(self: Box<Self>) {
        drop(DeadpoolConnection::take(self.0));
    }
}

impl DbConnection for DieselAsync<Bb8Connection> {
    fn sql(&mut self) -> &mut dyn Sql {
        self
    }

    fn discard(mut self: Box<Self>) {
        status(&mut self.0).set_in_error();
    }
}

impl DbConnection for DieselAsync<Box<AsyncPgConnection>> {
    fn sql(&mut self) -> &mut dyn Sql {
        self
    }
}

impl<C: DerefMut<Target = AsyncPgConnection> + Send> Sql for DieselAsync<C> {
    fn batch<'a>(&'a mut self, sql: &'a str) -> StepFuture<'a, ()> {
        Box::pin(async move { self.0.batch_execute(sql).await.map_err(fault) })
    }

    fn text<'a>(
        &'a mut self,
        sql: &'a str,
        params: &'a [&'a str],
    ) -> StepFuture<'a, Option<String>> {
        let query = TextQuery::new(sql, params);
        Box::pin(async move {
            let rows: Vec<Option<String>> = query.load(&mut *self.0).await.map_err(fault)?;
            Ok(rows.into_iter().next().flatten())
        })
    }

    fn cancel(&mut self) -> Option<BoxFuture<'static, ()>> {
        deadpool::cancel(self.0.cancel_token())
    }

    fn rolled_back(&mut self) -> Result<(), Fault> {
        *status(&mut self.0) = TransactionManagerStatus::default();
        Ok(())
    }

    fn forget_statements(&mut self) -> StepFuture<'_, ()> {
        self.0.set_prepared_statement_cache_size(CacheSize::Disabled);
        Box::pin(async { Ok(()) })
    }

    fn left_nested_open(&mut self) -> bool {
        !matches!(status(&mut self.0).transaction_depth(), Ok(Some(depth)) if depth.get() == 1)
    }
}

fn fault(error: Error) -> Fault {
    let found = work_fault(&error);
    if found.kind == FaultKind::Server { found } else { Fault::new(FaultKind::Lost) }.because(error)
}

fn work_fault(error: &Error) -> Fault {
    match error {
        Error::DatabaseError(_, info) => match info.sqlstate() {
            Some(code) => Fault::server(
                ServerError::new(code.to_string(), info.message()).with_detail(info.details()),
            ),
            None => Fault::new(kind_by_label(info.message())),
        },
        Error::RollbackErrorOnCommit { commit_error, .. } => work_fault(commit_error),
        _ => Fault::new(FaultKind::Application),
    }
}
