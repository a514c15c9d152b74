//! A place for one test: a schema of its own, a relay, and a connection that judges the rows.

use pgretry::{Builder, Db, Error};
use pgretry_lab::{Cluster, Relay, connect};
use tokio::sync::OnceCell;
use tokio_postgres::Client;

use super::Pool;

/// A write that is not idempotent.
pub(crate) const PAY: &str = "INSERT INTO payment DEFAULT VALUES";

/// Names a server to use instead of a throwaway cluster.
const OWN_SERVER: &str = "PGRETRY_TEST_URL";

pub(crate) struct Rig {
    /// Holds the test's tables and pgretry's. It is also the pools' `application_name`.
    pub(crate) schema: String,
    pub(crate) relay: Relay,
    /// Goes past the relay.
    pub(crate) judge: Client,
    /// The judge's.
    pub(crate) url: String,
    sweeper: Option<Sweeper>,
}

impl Rig {
    /// On the server that all tests share, so it must not be crashed or configured.
    pub(crate) async fn new() -> Self {
        static SHARED: OnceCell<Cluster> = OnceCell::const_new();
        match std::env::var(OWN_SERVER) {
            Ok(url) => {
                let mut rig = Self::at(&url).await;
                rig.sweeper = Some(Sweeper { url, schema: rig.schema.clone() });
                rig
            }
            Err(_) => {
                let cluster = SHARED.get_or_init(async || Cluster::start().await.unwrap()).await;
                Self::at(&cluster.url()).await
            }
        }
    }

    pub(crate) async fn at(url: &str) -> Self {
        let schema = format!("pgretry_test_{:016x}", fastrand::u64(..));
        let separator = if url.contains('?') { '&' } else { '?' };
        let url = format!("{url}{separator}options=-csearch_path%3D{schema}");
        let judge = connect(&url).await.unwrap();
        judge.batch_execute(&format!("CREATE SCHEMA {schema}")).await.unwrap();
        judge.batch_execute("CREATE TABLE payment (n bigint NOT NULL DEFAULT 1)").await.unwrap();
        let relay = Relay::start(&format!("{url}&application_name={schema}")).await.unwrap();
        Self { schema, relay, judge, url, sweeper: None }
    }

    /// Through the relay, with a pool of `size`.
    pub(crate) fn builder<D: Pool>(&self, size: u32) -> Builder<D> {
        Db::builder(D::open(&self.relay.url(), size)).schema(&self.schema)
    }

    /// With the ledger installed and a pool of one that has connected, so that the next thing on
    /// the wire is the test's.
    pub(crate) async fn db<D: Pool>(&self) -> Db<D> {
        let db = self.builder(1).build().unwrap();
        db.install().await.unwrap();
        db.read(async |conn| D::execute_on(conn, "SELECT 1").await).await.unwrap();
        db
    }

    pub(crate) async fn payments(&self) -> i64 {
        self.judge.query_one("SELECT count(*) FROM payment", &[]).await.unwrap().get(0)
    }

    /// Makes one payment, and returns the number of the attempt that did.
    pub(crate) async fn pay<D: Pool>(db: &Db<D>) -> Result<u32, Error<D::Error>> {
        db.transaction(async |tx| D::execute(tx, PAY).await.map(|()| tx.attempt())).await
    }
}

/// Removes a test's schema from a server that outlives the tests.
struct Sweeper {
    url: String,
    schema: String,
}

impl Sweeper {
    async fn sweep(&self) -> Result<(), Box<dyn std::error::Error>> {
        let Self { url, schema } = self;
        // The test's own sessions may still hold locks, since its runtime is blocked here.
        let sql = format!(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
             WHERE application_name IN ('{schema}', '{schema}_direct');
             SET lock_timeout = '10s';
             DROP SCHEMA {schema} CASCADE"
        );
        Ok(connect(url).await?.batch_execute(&sql).await?)
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        let sweep = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            if let Err(error) = runtime.unwrap().block_on(self.sweep()) {
                eprintln!("the schema {} is left behind: {error}", self.schema);
            }
        };
        std::thread::scope(|scope| drop(scope.spawn(sweep)));
    }
}
