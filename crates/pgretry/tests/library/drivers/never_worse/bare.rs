//! Each driver's own way to run a statement or a transaction, without pgretry.

use diesel_async::{
    AnsiTransactionManager, AsyncPgConnection, SimpleAsyncConnection, TransactionManager,
};
use futures_util::future::BoxFuture;
use pgretry_testkit::{DieselBb8, DieselDeadpool, Pool, SeaOrm, Sqlx, TokioPostgres};
use sea_orm::{ConnectionTrait, TransactionTrait};
use sqlx::{AssertSqlSafe, Executor};

type Reply<'a> = BoxFuture<'a, anyhow::Result<()>>;

pub(super) trait Bare: Pool {
    fn bare<'a>(&'a self, sql: &'a str, in_transaction: bool) -> Reply<'a>;
}

impl Bare for Sqlx {
    fn bare<'a>(&'a self, sql: &'a str, in_transaction: bool) -> Reply<'a> {
        Box::pin(async move {
            if !in_transaction {
                return Ok(Executor::execute(self, AssertSqlSafe(sql)).await.map(drop)?);
            }
            let mut tx = self.begin().await?;
            Self::execute_on(&mut tx, sql).await?;
            Ok(tx.commit().await?)
        })
    }
}

impl Bare for TokioPostgres {
    fn bare<'a>(&'a self, sql: &'a str, in_transaction: bool) -> Reply<'a> {
        Box::pin(async move {
            let mut client = self.get().await?;
            if !in_transaction {
                return Ok(client.batch_execute(sql).await?);
            }
            let tx = client.transaction().await?;
            tx.batch_execute(sql).await?;
            Ok(tx.commit().await?)
        })
    }
}

impl Bare for SeaOrm {
    fn bare<'a>(&'a self, sql: &'a str, in_transaction: bool) -> Reply<'a> {
        Box::pin(async move {
            if !in_transaction {
                return Ok(self.execute_unprepared(sql).await.map(drop)?);
            }
            let tx = self.begin().await?;
            tx.execute_unprepared(sql).await?;
            Ok(tx.commit().await?)
        })
    }
}

async fn diesel(conn: &mut AsyncPgConnection, sql: &str, enclosed: bool) -> anyhow::Result<()> {
    if !enclosed {
        return Ok(conn.batch_execute(sql).await?);
    }
    AnsiTransactionManager::begin_transaction(conn).await?;
    conn.batch_execute(sql).await?;
    Ok(AnsiTransactionManager::commit_transaction(conn).await?)
}

impl Bare for DieselDeadpool {
    fn bare<'a>(&'a self, sql: &'a str, in_transaction: bool) -> Reply<'a> {
        Box::pin(async move { diesel(&mut *self.get().await?, sql, in_transaction).await })
    }
}

impl Bare for DieselBb8 {
    fn bare<'a>(&'a self, sql: &'a str, in_transaction: bool) -> Reply<'a> {
        Box::pin(async move { diesel(&mut *self.get().await?, sql, in_transaction).await })
    }
}
