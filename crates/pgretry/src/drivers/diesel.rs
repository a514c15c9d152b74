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
use futures_util::future::BoxFuture;
use pgretry_core::ServerError;

use super::deadpool::{self, Managed};
use super::diesel_query::TextQuery;
use super::labels::kind_by_label;
use crate::call::{Driver, Reach};
use crate::error::{Fault, FaultKind};
use crate::sql::{Begin, Prelude, Session, Source, Sql, Step, Usage};

type Manager = AsyncDieselConnectionManager<AsyncPgConnection>;
type Bb8Connection = bb8::PooledConnection<'static, AsyncPgConnection>;

macro_rules! driver {
    ($pool:ty, $pooled:ty, $checkout:path) => {
        impl Driver for $pool {
            type Error = Error;
            type Connection = AsyncPgConnection;
            type Transaction<'c> = AsyncPgConnection;
            type Pooled = $pooled;
            type Open<'c> = &'c mut AsyncPgConnection;

            // `get_result` and `first` return at the first row, and drop any error after it.
            const STATEMENT_IN_TRANSACTION: Option<Reach<Self>> = Some(|open| &mut **open);

            fn checkout(&self, _: bool) -> Step<'_, Box<$pooled>> {
                Box::pin($checkout(self))
            }

            fn connection(pooled: &mut $pooled) -> &mut AsyncPgConnection {
                pooled
            }

            fn begin<'c>(pooled: &'c mut $pooled, how: Begin) -> Step<'c, Self::Open<'c>> {
                Box::pin(begin(pooled, how))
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

            fn commit<'c>(open: Self::Open<'c>, prelude: Option<Prelude>) -> Step<'c, ()> {
                Box::pin(commit(open, prelude))
            }

            fn rollback<'c>(open: Self::Open<'c>) -> Step<'c, ()> {
                Box::pin(end(open, "ROLLBACK"))
            }

            fn recognise(error: &(dyn StdError + 'static)) -> Option<Fault> {
                error.downcast_ref().map(work_fault)
            }
        }
    };
}

driver!(
    ::deadpool::managed::Pool<Manager>,
    ::deadpool::managed::Object<Manager>,
    deadpool::checkout
);
driver!(bb8::Pool<AsyncPgConnection>, Bb8Connection, bb8_checkout);

// Through Diesel, so that the closure's own `transaction()` makes a savepoint.
async fn begin(conn: &mut AsyncPgConnection, how: Begin) -> Result<&mut AsyncPgConnection, Fault> {
    let result = AnsiTransactionManager::begin_transaction_sql(conn, &how.sql()).await;
    roll_back_after_error(conn, result.map_err(fault)).await?;
    Ok(conn)
}

async fn commit(conn: &mut AsyncPgConnection, prelude: Option<Prelude>) -> Result<(), Fault> {
    let result = Prelude::commit(prelude, conn).await.and_then(|()| conn.rolled_back());
    roll_back_after_error(conn, result).await
}

async fn roll_back_after_error(
    conn: &mut AsyncPgConnection,
    result: Result<(), Fault>,
) -> Result<(), Fault> {
    if result.as_ref().is_err_and(|fault| fault.kind == FaultKind::Server) {
        // If this fails too, so does the ping that follows.
        let _ = end(conn, "ROLLBACK").await;
    }
    result
}

async fn end(conn: &mut AsyncPgConnection, sql: &str) -> Result<(), Fault> {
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
}

async fn bb8_checkout(pool: &bb8::Pool<AsyncPgConnection>) -> Result<Box<Bb8Connection>, Fault> {
    pool.get_owned().await.map(Box::new).map_err(|error| match error {
        bb8::RunError::User(error) => Manager::connect_fault(error),
        bb8::RunError::TimedOut => Fault::new(FaultKind::PoolTimeout).because(error),
    })
}

impl Source for bb8::Pool<AsyncPgConnection> {
    fn pooled(&self) -> Step<'_, Box<dyn Session>> {
        Box::pin(async move { Ok(bb8_checkout(self).await? as _) })
    }

    fn direct(&self) -> Step<'_, Box<dyn Session>> {
        Box::pin(async move {
            Ok(Box::new(self.dedicated_connection().await.map_err(Manager::connect_fault)?) as _)
        })
    }

    fn usage(&self) -> Usage {
        let (state, limit) = (self.state(), self.config().max_size as usize);
        Usage { open: state.connections as usize, idle: state.idle_connections as usize, limit }
    }

    fn evict(&self) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            for _ in 0..self.state().idle_connections {
                if let Ok(connection) = bb8_checkout(self).await {
                    connection.discard();
                }
            }
        })
    }
}

impl Session for Bb8Connection {
    fn sql(&mut self) -> &mut dyn Sql {
        self.deref_mut()
    }

    fn discard(mut self: Box<Self>) {
        status(&mut self).set_in_error();
    }
}

impl Session for AsyncPgConnection {
    fn sql(&mut self) -> &mut dyn Sql {
        self
    }
}

impl Sql for AsyncPgConnection {
    fn batch<'a>(&'a mut self, sql: &'a str) -> Step<'a, ()> {
        Box::pin(async move { self.batch_execute(sql).await.map_err(fault) })
    }

    fn text<'a>(&'a mut self, sql: &'a str, params: &'a [&'a str]) -> Step<'a, Option<String>> {
        let query = TextQuery::new(sql, params);
        Box::pin(async move {
            let rows: Vec<Option<String>> = query.load(self).await.map_err(fault)?;
            Ok(rows.into_iter().next().flatten())
        })
    }

    fn cancel(&mut self) -> Option<BoxFuture<'static, ()>> {
        deadpool::cancel(self.cancel_token())
    }

    fn rolled_back(&mut self) -> Result<(), Fault> {
        *status(self) = TransactionManagerStatus::default();
        Ok(())
    }

    fn forget_statements(&mut self) -> Step<'_, ()> {
        self.set_prepared_statement_cache_size(CacheSize::Disabled);
        Box::pin(async { Ok(()) })
    }

    fn left_nested_open(&mut self) -> bool {
        !matches!(status(self).transaction_depth(), Ok(Some(depth)) if depth.get() == 1)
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
