//! The shared fixture in a database of its own, behind a proxy.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Deref;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use pgretry::{Engine, Policy};
use pgretry_lab::{wait_until, with_addr};
use pgretry_proxy::{Config, Proxy};
use pgretry_testkit::{Fixture, Queries, connect_to, shared_cluster};

use crate::client::Client;

/// A connection that passes by relay and proxy.
pub(crate) type Direct = tokio_postgres::Client;

/// Short pauses, and a breaker that a test's dense faults do not open.
pub(crate) fn config(nodes: impl IntoIterator<Item = SocketAddr>) -> Config {
    let policy = Policy::builder()
        .transient_first_delay(Duration::from_millis(2))
        .transient_max_delay(Duration::from_millis(250))
        .transient_attempts(200)
        .breaker_min_attempts(1_000_000);
    Config { policy: policy.build().unwrap(), threads: 2, ..Config::new(nodes) }
}

pub(crate) async fn start(config: Config) -> Proxy {
    Proxy::start(config, (Ipv4Addr::LOCALHOST, 0).into()).await.unwrap()
}

/// Connects, and [creates the tables](create_tables).
pub(crate) async fn prepare(url: &str) -> Direct {
    let direct = connect_to(url).await;
    create_tables(&direct).await;
    direct
}

/// The ledger, and `t (id int)` with no key: nothing but the proxy keeps a row single.
async fn create_tables(direct: &Direct) {
    direct.run(&pgretry::install_sql(Engine::Postgres, "pgretry").unwrap()).await;
    direct.run("CREATE TABLE t (id int)").await;
}

/// What these tests read from the server.
pub(crate) trait Observations {
    /// The rows of `t`, in order.
    async fn ids(&self) -> String;
    /// Waits until `pg_stat_activity` has this many such sessions in this database.
    async fn until_sessions(&self, condition: &str, count: u64);
}

impl Observations for Direct {
    async fn ids(&self) -> String {
        self.text("SELECT string_agg(id::text, ' ' ORDER BY id) FROM t").await
    }

    async fn until_sessions(&self, condition: &str, count: u64) {
        let rows = format!("pg_stat_activity WHERE datname = current_database() AND {condition}");
        wait_until(condition, async || self.count(&rows).await == count).await.unwrap();
    }
}

pub(crate) struct ProxyFixture {
    pub(crate) database: String,
    base: Fixture,
    pub(crate) proxy: Proxy,
}

impl Deref for ProxyFixture {
    type Target = Fixture;

    fn deref(&self) -> &Fixture {
        &self.base
    }
}

impl ProxyFixture {
    pub(crate) async fn new() -> Self {
        Self::with(|config| config).await
    }

    pub(crate) async fn with(change: impl FnOnce(Config) -> Config) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let database = format!("test_{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let base = Fixture::in_database(&database).await;
        create_tables(&base.direct).await;
        let proxy = start(change(config([base.relay.addr()]))).await;
        Self { database, base, proxy }
    }

    /// Cuts the link, and waits until the server has noticed.
    pub(crate) async fn cut(&self) {
        self.relay.cut_all();
        self.direct.until_sessions("backend_type = 'client backend'", 1).await;
    }

    pub(crate) fn proxy_url(&self) -> String {
        with_addr(&self.url, self.proxy.address())
    }

    pub(crate) async fn client(&self) -> Client {
        Client::log_in(self.proxy.address(), "postgres", &self.database).await
    }

    pub(crate) async fn direct_client(&self) -> Client {
        Client::log_in(shared_cluster().await.addr(), "postgres", &self.database).await
    }
}
