//! The server, and pools and handles with the same settings for every contender.

use std::time::Duration;

use anyhow::Result;
use deadpool_postgres::{Manager, Pool};
use pgretry::{Builder, Db, Driver};
use pgretry_lab::{Cluster, ClusterBuilder, Relay};
use procfs::process::Process;
use tokio_postgres::{Client, NoTls};

use crate::meter::Subject;

pub const POOL_SIZE: u32 = 16;
pub const SHORT_LIFE: Duration = Duration::from_secs(4);

pub struct Server {
    pub admin: Client,
    pub processes: Subject,
    cluster: Cluster,
}

impl Server {
    pub async fn start(fsync: bool) -> Result<Self> {
        Self::start_with(Cluster::builder(), fsync).await
    }

    pub async fn start_with(builder: ClusterBuilder, fsync: bool) -> Result<Self> {
        let builder = builder
            .setting("fsync", if fsync { "on" } else { "off" })
            .setting("shared_buffers", "512MB")
            .setting("max_wal_size", "4GB");
        let cluster = builder.start().await?;
        let admin = cluster.connect().await?;
        let backend = admin.query_one("SELECT pg_backend_pid()", &[]).await?.get(0);
        let processes = Subject::Family(Process::new(backend)?.stat()?.ppid);
        Ok(Self { admin, processes, cluster })
    }

    pub fn url(&self) -> String {
        self.cluster.url()
    }

    pub fn port(&self) -> u16 {
        self.cluster.addr().port()
    }

    /// The same server, 1 ms away.
    pub async fn distant(&self) -> Result<Relay> {
        let relay = Relay::start(&self.url()).await?;
        relay.set_latency(Duration::from_millis(1));
        Ok(relay)
    }

    /// Creates pgretry's tables as an application would.
    pub async fn install(&self) -> Result<()> {
        Db::new(deadpool(&self.url(), 1)?).install().await?;
        Ok(())
    }

    /// Gives a `Db` tables of its own, whose tokens expire in seconds.
    pub async fn install_short_lived<D: Driver>(
        &self,
        schema: &str,
        db: Builder<D>,
    ) -> Result<Db<D>> {
        let tables = pgretry::install_sql(pgretry::Engine::Postgres, schema)?;
        let seconds = SHORT_LIFE.as_secs();
        let sql = format!(
            "{tables} UPDATE {schema}.installation SET token_seconds = {seconds}, grace_seconds = 0"
        );
        self.admin.batch_execute(&sql).await?;
        Ok(db.schema(schema).build()?)
    }
}

pub fn deadpool(url: &str, size: u32) -> Result<Pool> {
    Ok(Pool::builder(Manager::new(url.parse()?, NoTls)).max_size(size as usize).build()?)
}

pub fn sqlx(url: &str, size: u32) -> Result<sqlx::PgPool> {
    Ok(sqlx::postgres::PgPoolOptions::new().max_connections(size).connect_lazy(url)?)
}
