//! The server, and pools and handles with the same settings for every contender.

use anyhow::Result;
use deadpool_postgres::{Manager, Pool};
use pgretry::{Builder, Db, Driver};
use pgretry_lab::Cluster;
use tokio_postgres::{Client, NoTls};

const POOL_SIZE: u32 = 16;

pub async fn start(fsync: bool) -> Result<Cluster> {
    let builder = Cluster::builder()
        .setting("fsync", if fsync { "on" } else { "off" })
        .setting("shared_buffers", "512MB")
        .setting("max_wal_size", "4GB")
        .setting("max_connections", "100")
        // Shortened along with the tokens' life; see `install`.
        .setting("autovacuum_naptime", "5s");
    Ok(builder.start().await?)
}

pub fn deadpool(url: &str) -> Result<Pool> {
    Ok(Pool::builder(Manager::new(url.parse()?, NoTls)).max_size(POOL_SIZE as usize).build()?)
}

pub fn sqlx(url: &str) -> Result<sqlx::PgPool> {
    Ok(sqlx::postgres::PgPoolOptions::new().max_connections(POOL_SIZE).connect_lazy(url)?)
}

/// Gives a `Db` tables of its own, whose rows expire in seconds, so that it pays for pruning them.
pub async fn install<D: Driver>(admin: &Client, schema: &str, db: Builder<D>) -> Result<Db<D>> {
    let tables = pgretry::install_sql(pgretry::Engine::Postgres, schema)?;
    let sql = format!(
        "DROP SCHEMA IF EXISTS {schema} CASCADE; {tables}
         UPDATE {schema}.installation SET token_seconds = 4, grace_seconds = 0"
    );
    admin.batch_execute(&sql).await?;
    Ok(db.schema(schema).build()?)
}
