//! A database for one test, and a relay before it.

use pgretry_lab::{Cluster, Relay, connect};
use tokio::sync::OnceCell;
use tokio_postgres::Client;

pub(crate) struct Database {
    pub(crate) relay: Relay,
    /// Goes past the relay.
    pub(crate) judge: Client,
}

impl Database {
    pub(crate) async fn new() -> Self {
        static SHARED: OnceCell<Cluster> = OnceCell::const_new();
        let cluster = SHARED.get_or_init(async || Cluster::start().await.unwrap()).await;
        let name = format!("test_{}", uuid::Uuid::new_v4().simple());
        let url = cluster.create_database(&name).await.unwrap();
        Self { relay: Relay::start(&url).await.unwrap(), judge: connect(&url).await.unwrap() }
    }

    /// The first column of each row, which must be a `bigint`.
    pub(crate) async fn numbers(&self, sql: &str) -> Vec<i64> {
        self.judge.query(sql, &[]).await.unwrap().iter().map(|row| row.get(0)).collect()
    }

    /// The amounts that the service has paid, in ascending order.
    pub(crate) async fn paid(&self) -> Vec<i64> {
        self.numbers("SELECT amount FROM payments_example.payment ORDER BY 1").await
    }
}
