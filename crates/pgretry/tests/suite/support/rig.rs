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
}

impl Rig {
    /// On the server that all tests share, so it must not be crashed or configured.
    pub(crate) async fn new() -> Self {
        static SHARED: OnceCell<Cluster> = OnceCell::const_new();
        match std::env::var(OWN_SERVER) {
            Ok(url) => Self::at(&url).await,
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
        Self { schema, relay, judge }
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
