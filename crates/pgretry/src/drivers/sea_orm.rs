//! SeaORM. It hides its connections, so pgretry's own SQL goes to the sqlx pool underneath.

use std::error::Error as StdError;

use futures_util::future::BoxFuture;
use pgretry_cluster::error::{Fault, FaultKind};
use pgretry_cluster::sql::{
    Begin, ConnectionSource, DbConnection, GUARD, Prelude, Sql, StepFuture, Usage,
};
use pgretry_core::sqlstate;
use sea_orm::{
    ConnAcquireErr, ConnectionTrait, DatabaseConnection, DatabaseConnectionType,
    DatabaseTransaction, DbBackend, DbErr, RuntimeErr, Statement, TransactionTrait,
};
use sqlx::PgPool;

use super::sqlx_pool::{self, SqlxSource};
use crate::call::{Driver, Sealed};

#[derive(Debug)]
pub struct Checkout {
    db: DatabaseConnection,
    /// SeaORM takes a connection and sends BEGIN in one step.
    begun: Option<DatabaseTransaction>,
}

/// A transaction, as pgretry's own SQL uses it.
#[derive(Debug)]
pub struct Open(DatabaseTransaction);

impl Sealed for DatabaseConnection {}

impl Driver for DatabaseConnection {
    type Error = DbErr;
    type Connection = DatabaseConnection;
    type Transaction<'c> = DatabaseTransaction;
    type Pooled = Checkout;
    type Open<'c> = Open;

    const LENDS_CONNECTIONS: bool = false;

    fn source(&self) -> Box<dyn ConnectionSource> {
        Box::new(SeaOrmSource(pool(self).cloned().map(SqlxSource)))
    }

    fn checkout(&self, for_transaction: bool) -> StepFuture<'_, Box<Checkout>> {
        Box::pin(async move {
            let begun =
                if for_transaction { Some(self.begin().await.map_err(begin_fault)?) } else { None };
            Ok(Box::new(Checkout { db: self.clone(), begun }))
        })
    }

    fn connection(pooled: &mut Checkout) -> &mut DatabaseConnection {
        &mut pooled.db
    }

    fn begin<'c>(pooled: &'c mut Checkout, begin: Begin) -> StepFuture<'c, Open> {
        Box::pin(async move {
            let mut tx =
                pooled.begun.take().map(Open).ok_or_else(|| Fault::new(FaultKind::Lost))?;
            let settings = match begin.modes().as_str() {
                "" => begin.locals,
                modes => format!("SET TRANSACTION{modes}; {}", begin.locals),
            };
            if !settings.is_empty() {
                tx.batch(&settings).await?;
            }
            Ok(tx)
        })
    }

    fn handle<'a, 'c>(open: &'a Self::Open<'c>) -> &'a Self::Transaction<'c> {
        &open.0
    }

    fn handle_mut<'a, 'c>(open: &'a mut Self::Open<'c>) -> &'a mut Self::Transaction<'c> {
        &mut open.0
    }

    fn sql<'a>(open: &'a mut Self::Open<'_>) -> &'a mut dyn Sql {
        open
    }

    // SeaORM's own `commit` only releases a savepoint, if the closure has kept one open.
    fn commit<'c>(mut open: Self::Open<'c>, prelude: Option<Prelude>) -> StepFuture<'c, ()> {
        Box::pin(async move {
            Prelude::commit(prelude, &mut open).await?;
            // For sqlx's ROLLBACK on drop, about which the server would warn. It goes alone, since
            // an error from it could not be told from COMMIT's.
            let _ = open.batch("BEGIN").await;
            Ok(())
        })
    }

    // SeaORM hides sqlx's count of open transactions, so the server is asked.
    fn rollback<'c>(mut open: Self::Open<'c>) -> StepFuture<'c, ()> {
        Box::pin(async move {
            match open.batch(GUARD).await {
                // YugabyteDB may refuse a savepoint after DDL.
                Err(fault)
                    if !matches!(
                        fault.sqlstate(),
                        Some(sqlstate::IN_FAILED_SQL_TRANSACTION | sqlstate::FEATURE_NOT_SUPPORTED)
                    ) =>
                {
                    Err(fault)
                }
                _ => open.0.rollback().await.map_err(fault),
            }
        })
    }

    fn recognise(error: &(dyn StdError + 'static)) -> Option<Fault> {
        match error.downcast_ref() {
            Some(RuntimeErr::SqlxError(error)) => Some(sqlx_pool::work_fault(error)),
            _ => match error.downcast_ref()? {
                ConnAcquireErr::Timeout => Some(Fault::new(FaultKind::PoolTimeout)),
                ConnAcquireErr::ConnectionClosed => None,
            },
        }
    }
}

/// The sqlx pool underneath, or why there is none.
struct SeaOrmSource(Result<SqlxSource, Fault>);

impl ConnectionSource for SeaOrmSource {
    fn pooled(&self) -> StepFuture<'_, Box<dyn DbConnection>> {
        Box::pin(async move { self.0.as_ref().map_err(Fault::clone)?.pooled().await })
    }

    fn direct(&self) -> StepFuture<'_, Box<dyn DbConnection>> {
        Box::pin(async move { self.0.as_ref().map_err(Fault::clone)?.direct().await })
    }

    fn address(&self) -> Option<String> {
        self.0.as_ref().ok()?.address()
    }

    fn usage(&self) -> Usage {
        self.0.as_ref().map(ConnectionSource::usage).unwrap_or_default()
    }

    fn evict(&self) -> BoxFuture<'_, ()> {
        self.0.as_ref().map_or_else(|_| Box::pin(async {}) as _, ConnectionSource::evict)
    }
}

impl DbConnection for Checkout {
    fn sql(&mut self) -> &mut dyn Sql {
        self
    }

    // Our ROLLBACK would go to another of the pool's connections.
    fn is_worth_recovering(&self) -> bool {
        false
    }

    // The connection is back in sqlx's hands, which pings it on release.
    fn ping(&mut self) -> StepFuture<'_, ()> {
        Box::pin(async { Ok(()) })
    }
}

impl Sql for Checkout {
    fn batch<'a>(&'a mut self, sql: &'a str) -> StepFuture<'a, ()> {
        Box::pin(async move { sqlx_pool::checkout(pool(&self.db)?).await?.batch(sql).await })
    }

    fn text<'a>(
        &'a mut self,
        sql: &'a str,
        params: &'a [&'a str],
    ) -> StepFuture<'a, Option<String>> {
        Box::pin(async move { sqlx_pool::checkout(pool(&self.db)?).await?.text(sql, params).await })
    }

    fn reads_batches(&self) -> bool {
        true
    }
}

impl Sql for Open {
    fn batch<'a>(&'a mut self, sql: &'a str) -> StepFuture<'a, ()> {
        Box::pin(async move { self.0.execute_unprepared(sql).await.map(drop).map_err(fault) })
    }

    fn text<'a>(
        &'a mut self,
        sql: &'a str,
        params: &'a [&'a str],
    ) -> StepFuture<'a, Option<String>> {
        Box::pin(async move {
            let values = params.iter().map(|param| (*param).into());
            let statement = Statement::from_sql_and_values(DbBackend::Postgres, sql, values);
            let rows = self.0.query_all_raw(statement).await.map_err(fault)?;
            rows.first().map_or(Ok(None), |row| row.try_get_by_index(0)).map_err(fault)
        })
    }
}

fn pool(db: &DatabaseConnection) -> Result<&PgPool, Fault> {
    match db.inner {
        DatabaseConnectionType::SqlxPostgresPoolConnection(_) => {
            Ok(db.get_postgres_connection_pool())
        }
        _ => Err(Fault::setup("the DatabaseConnection is not a PostgreSQL pool")),
    }
}

fn sqlx_error(error: &DbErr) -> Option<&sqlx::Error> {
    match error.source()?.downcast_ref()? {
        RuntimeErr::SqlxError(error) => Some(error),
        _ => None,
    }
}

fn fault(error: DbErr) -> Fault {
    sqlx_error(&error).map_or(Fault::new(FaultKind::Lost), sqlx_pool::own_sql_fault).because(error)
}

fn begin_fault(error: DbErr) -> Fault {
    let as_sqlx = match &error {
        DbErr::ConnectionAcquire(ConnAcquireErr::Timeout) => Some(&sqlx::Error::PoolTimedOut),
        DbErr::ConnectionAcquire(_) => Some(&sqlx::Error::PoolClosed),
        other => sqlx_error(other),
    };
    as_sqlx.map_or(Fault::new(FaultKind::Lost), sqlx_pool::connect_fault).because(error)
}
