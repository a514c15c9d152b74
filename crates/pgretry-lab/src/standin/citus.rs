//! The stand-in for Citus.

use super::install::install;
use crate::cluster::Cluster;
use crate::error::Result;
use crate::support::connect;

const WORKER_ROWS: &str = "coalesce(pg_sequence_last_value('citus_lab.worker_rows'), 0)";

/// A stand-in for a Citus coordinator: PostgreSQL that lists the extension, and has no workers.
///
/// It counts the rows that a worker would have committed, just before the coordinator does. The
/// methods fail if the cluster is down.
///
/// ```no_run
/// # async fn example(cluster: pgretry_lab::Cluster) -> Result<(), pgretry_lab::Error> {
/// let citus = pgretry_lab::Citus::start(&cluster).await?;
/// pgretry_lab::connect(&citus.url()).await?.batch_execute("CREATE TABLE payment (id int)").await?;
/// citus.distribute("payment").await?;
/// citus.fail_after_next_row().await?;
/// // Make a payment through citus.url().
/// assert_eq!(citus.worker_rows().await?, 1);
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Citus {
    url: String,
}

impl Citus {
    /// Sets it up in a new database of `cluster`.
    pub async fn start(cluster: &Cluster) -> Result<Self> {
        let name = install(cluster, "citus", include_str!("citus.sql")).await?;
        Ok(Self { url: cluster.database_url(&name) })
    }

    /// The coordinator's URL.
    pub fn url(&self) -> String {
        self.url.clone()
    }

    /// Counts the rows that are inserted into `table`, an SQL name, as a worker's.
    pub async fn distribute(&self, table: &str) -> Result<()> {
        self.run(&format!(
            "CREATE CONSTRAINT TRIGGER commit_on_worker AFTER INSERT ON {table} DEFERRABLE \
             INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION citus_lab.commit_on_worker()"
        ))
        .await
    }

    /// Ends the coordinator's session once a worker has committed the next row.
    pub async fn fail_after_next_row(&self) -> Result<()> {
        self.run(&format!("INSERT INTO citus_lab.crash SELECT {WORKER_ROWS} + 1")).await
    }

    /// How many rows the workers have committed.
    pub async fn worker_rows(&self) -> Result<u64> {
        let row =
            connect(&self.url).await?.query_one(&format!("SELECT {WORKER_ROWS}"), &[]).await?;
        Ok(row.try_get::<_, i64>(0)?.unsigned_abs())
    }

    async fn run(&self, sql: &str) -> Result<()> {
        Ok(connect(&self.url).await?.batch_execute(sql).await?)
    }
}
