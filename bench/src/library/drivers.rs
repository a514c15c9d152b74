//! A load on each driver, as people write it without pgretry.

use anyhow::Result;
use deadpool_postgres::{GenericClient, Object, Pool};
use pgretry::{Driver, Tx};
use sqlx::{PgConnection, PgPool};

use super::load::{Load, MARK, UNMARK, params};

pub trait Bare: Driver + Clone {
    fn in_tx(tx: &mut Tx<'_, Self>, load: Load) -> impl Future<Output = Done<Self>> + Send;

    fn on(conn: &mut Self::Connection, load: Load) -> impl Future<Output = Done<Self>> + Send;

    fn autocommit(&self, load: Load) -> impl Future<Output = Result<()>> + Send;

    /// A marker is inserted in the transaction, and deleted after it.
    fn transact(&self, load: Load, marker: Option<i64>) -> impl Future<Output = Result<()>> + Send;
}

type Done<D> = Result<(), <D as Driver>::Error>;

impl Bare for PgPool {
    async fn in_tx(tx: &mut Tx<'_, Self>, load: Load) -> sqlx::Result<()> {
        Self::on(tx, load).await
    }

    async fn on(conn: &mut PgConnection, load: Load) -> sqlx::Result<()> {
        let (account, delta) = params();
        for &sql in load.statements() {
            sqlx::query(sql).bind(account).bind(delta).execute(&mut *conn).await?;
        }
        Ok(())
    }

    async fn autocommit(&self, load: Load) -> Result<()> {
        Ok(Self::on(&mut *self.acquire().await?, load).await?)
    }

    async fn transact(&self, load: Load, marker: Option<i64>) -> Result<()> {
        let Some(marker) = marker else {
            return Ok(sqlx_transaction(self, load).await?);
        };
        let mut conn = self.acquire().await?;
        let mut tx = sqlx::Connection::begin(&mut *conn).await?;
        Self::on(&mut tx, load).await?;
        sqlx::query(MARK).bind(marker).execute(&mut *tx).await?;
        tx.commit().await?;
        sqlx::query(UNMARK).bind(marker).execute(&mut *conn).await?;
        Ok(())
    }
}

pub async fn sqlx_transaction(pool: &PgPool, load: Load) -> sqlx::Result<()> {
    let mut tx = pool.begin().await?;
    PgPool::on(&mut tx, load).await?;
    tx.commit().await
}

impl Bare for Pool {
    async fn in_tx(tx: &mut Tx<'_, Self>, load: Load) -> Done<Self> {
        on_client(&**tx, load).await
    }

    async fn on(conn: &mut Object, load: Load) -> Done<Self> {
        on_client(conn, load).await
    }

    async fn autocommit(&self, load: Load) -> Result<()> {
        Ok(on_client(&self.get().await?, load).await?)
    }

    async fn transact(&self, load: Load, marker: Option<i64>) -> Result<()> {
        let mut conn = self.get().await?;
        let tx = conn.transaction().await?;
        on_client(&tx, load).await?;
        let Some(marker) = marker else {
            return Ok(tx.commit().await?);
        };
        tx.execute(&tx.prepare_cached(MARK).await?, &[&marker]).await?;
        tx.commit().await?;
        conn.execute(&conn.prepare_cached(UNMARK).await?, &[&marker]).await?;
        Ok(())
    }
}

async fn on_client(client: &impl GenericClient, load: Load) -> Done<Pool> {
    let (account, delta) = params();
    for sql in load.statements() {
        client.execute(&client.prepare_cached(sql).await?, &[&account, &delta]).await?;
    }
    Ok(())
}
