use std::sync::atomic::{AtomicU32, Ordering};

use pgretry_lab::{Cluster, Relay, connect, wait_until};
use tokio::sync::OnceCell;
use tokio_postgres::Client;

pub(crate) type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

pub(crate) const TABLE: &str = "CREATE TABLE payment (id int PRIMARY KEY)";

pub(crate) async fn shared() -> &'static Cluster {
    static CLUSTER: OnceCell<Cluster> = OnceCell::const_new();
    CLUSTER.get_or_init(async || Cluster::start().await.unwrap()).await
}

pub(crate) async fn ids(client: &Client) -> Vec<i32> {
    let rows = client.query("SELECT id FROM payment ORDER BY id", &[]).await.unwrap();
    rows.iter().map(|row| row.get(0)).collect()
}

pub(crate) async fn text(
    client: &Client,
    expression: &str,
) -> Result<String, tokio_postgres::Error> {
    Ok(client.query_one(&format!("SELECT ({expression})::text"), &[]).await?.get(0))
}

/// The SQLSTATE of a failure, or "closed" if the server gave none.
pub(crate) fn code<T>(result: Result<T, tokio_postgres::Error>) -> String {
    result.map_or_else(|e| e.code().map_or("closed", |code| code.code()).into(), |_| "ok".into())
}

/// A database with an empty table, a relay to it, and a judge who bypasses the relay.
pub(crate) struct Bench {
    pub(crate) relay: Relay,
    pub(crate) judge: Client,
}

impl Bench {
    pub(crate) async fn new() -> Outcome<Self> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let name = format!("bench_{}", NEXT.fetch_add(1, Ordering::Relaxed));
        let url = shared().await.create_database(&name).await?;
        let judge = connect(&url).await?;
        judge.batch_execute(TABLE).await?;
        Ok(Self { relay: Relay::start(&url).await?, judge })
    }

    pub(crate) async fn client(&self) -> Outcome<Client> {
        Ok(connect(&self.relay.url()).await?)
    }

    pub(crate) async fn rows(&self) -> Vec<i32> {
        ids(&self.judge).await
    }

    /// How many transactions hold a write lock on the table.
    pub(crate) async fn writers(&self) -> usize {
        let sql = "SELECT FROM pg_locks l JOIN pg_database d ON d.oid = l.database
            WHERE datname = current_database() AND relation = 'payment'::regclass
              AND mode = 'RowExclusiveLock'";
        self.judge.query(sql, &[]).await.unwrap().len()
    }

    pub(crate) async fn no_writers(&self) -> Outcome {
        Ok(wait_until("the writers have ended", async || self.writers().await == 0).await?)
    }
}
