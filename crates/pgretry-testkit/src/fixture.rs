//! A place for one test: a schema of its own, a relay, and a direct connection to check the rows.

use futures_util::future::join_all;
use pgretry_lab::{Relay, connect};
use tokio_postgres::Client;

use crate::clusters::{cluster_with_passwords, shared_cluster};
use crate::queries::{Queries, connect_to};
use crate::sweeper::Sweeper;

/// Names a server to use instead of a throwaway cluster.
const OWN_SERVER: &str = "PGRETRY_TEST_URL";

pub struct Fixture {
    /// Holds the test's tables and pgretry's. It is also the pools' `application_name`.
    pub schema: String,
    pub relay: Relay,
    /// Goes past the relay.
    pub direct: Client,
    /// The URL of `direct`.
    pub url: String,
    sweeper: Option<Sweeper>,
}

impl Fixture {
    /// On the user's server if `PGRETRY_TEST_URL` names one, or else on the shared cluster.
    pub async fn new() -> Self {
        let Ok(url) = std::env::var(OWN_SERVER) else {
            return Self::at(&shared_cluster().await.url()).await;
        };
        let mut fixture = Self::at(&url).await;
        fixture.sweeper = Some(Sweeper { url, schema: fixture.schema.clone() });
        fixture
    }

    /// On a server that asks every role but `postgres` for its password.
    pub async fn with_passwords() -> Self {
        Self::at(&cluster_with_passwords().await.url()).await
    }

    /// In a new schema of this database, with an empty table `payment`.
    pub async fn at(url: &str) -> Self {
        let schema = format!("pgretry_test_{:016x}", fastrand::u64(..));
        let separator = if url.contains('?') { '&' } else { '?' };
        let url = format!("{url}{separator}options=-csearch_path%3D{schema}");
        let direct = connect_to(&url).await;
        direct.run(&format!("CREATE SCHEMA {schema}")).await;
        direct.run("CREATE TABLE payment (n bigint NOT NULL DEFAULT 1)").await;
        let relay = Relay::start(&format!("{url}&application_name={schema}")).await.unwrap();
        Self { schema, relay, direct, url, sweeper: None }
    }

    /// In the `public` schema of a new, empty database, for clients that send no options.
    pub async fn in_database(name: &str) -> Self {
        let url = shared_cluster().await.create_database(name).await.unwrap();
        let direct = connect_to(&url).await;
        // The default from PostgreSQL 15 on.
        direct.run("REVOKE CREATE ON SCHEMA public FROM PUBLIC").await;
        let relay = Relay::start(&url).await.unwrap();
        Self { schema: "public".into(), relay, direct, url, sweeper: None }
    }

    pub async fn sql(&self, sql: &str) {
        self.direct.run(sql).await;
    }

    pub async fn number(&self, sql: &str) -> i64 {
        self.direct.number(sql).await
    }

    /// Another connection that goes past the relay.
    pub async fn connect(&self) -> Client {
        let separator = if self.url.contains('?') { '&' } else { '?' };
        let url = format!("{}{separator}application_name={}_direct", self.url, self.schema);
        connect(&url).await.unwrap()
    }

    /// A session that has run `sql` in a transaction, which stays open.
    pub async fn holding(&self, sql: &str) -> Client {
        let holder = self.connect().await;
        holder.batch_execute(&format!("BEGIN; {sql}")).await.unwrap();
        holder
    }
}

/// Runs the cases side by side, each on a fixture of its own [with passwords](Fixture::with_passwords).
pub async fn for_each_case<C>(cases: impl IntoIterator<Item = C>, test: impl AsyncFn(Fixture, C)) {
    join_all(cases.into_iter().map(async |case| test(Fixture::with_passwords().await, case).await))
        .await;
}
