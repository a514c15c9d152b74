//! A database of one test's own, behind a fault relay and a proxy.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use pgretry::{Engine, Policy};
use pgretry_lab::{Cluster, Relay, connect, with_addr};
use pgretry_proxy::{Config, Proxy};
use tokio::sync::OnceCell;

use crate::client::Client;

pub(crate) async fn shared_cluster() -> &'static Cluster {
    static CLUSTER: OnceCell<Cluster> = OnceCell::const_new();
    CLUSTER.get_or_init(async || Cluster::start().await.unwrap()).await
}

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

/// A connection that passes by relay and proxy.
pub(crate) struct Judge(tokio_postgres::Client);

impl Judge {
    /// Creates the ledger, and `t (id int)` with no key: nothing but the proxy keeps a row single.
    pub(crate) async fn prepare(url: &str) -> Self {
        let judge = Self::at(url).await;
        judge.run(&pgretry::install_sql(Engine::Postgres, "pgretry").unwrap()).await;
        judge.run("CREATE TABLE t (id int)").await;
        judge
    }

    pub(crate) async fn at(url: &str) -> Self {
        Self(connect(url).await.unwrap())
    }

    pub(crate) async fn run(&self, sql: &str) {
        self.0.batch_execute(sql).await.unwrap();
    }

    pub(crate) async fn text(&self, query: &str) -> String {
        let sql = format!("SELECT coalesce(({query})::text, '')");
        self.0.query_typed_one(&sql, &[]).await.unwrap().get(0)
    }

    pub(crate) async fn count(&self, rows: &str) -> u64 {
        self.text(&format!("SELECT count(*) FROM {rows}")).await.parse().unwrap()
    }

    pub(crate) async fn ids(&self) -> String {
        self.text("SELECT string_agg(id::text, ' ' ORDER BY id) FROM t").await
    }

    /// Waits until `pg_stat_activity` has this many such sessions in this database.
    pub(crate) async fn until_sessions(&self, condition: &str, count: u64) {
        let rows = format!("pg_stat_activity WHERE datname = current_database() AND {condition}");
        pgretry_lab::wait_until(condition, async || self.count(&rows).await == count)
            .await
            .unwrap();
    }
}

pub(crate) struct Rig {
    pub(crate) database: String,
    pub(crate) direct_url: String,
    pub(crate) judge: Judge,
    pub(crate) relay: Relay,
    pub(crate) proxy: Proxy,
}

impl Rig {
    pub(crate) async fn new() -> Self {
        Self::with(|config| config).await
    }

    pub(crate) async fn with(change: impl FnOnce(Config) -> Config) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let database = format!("test_{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let direct_url = shared_cluster().await.create_database(&database).await.unwrap();
        let judge = Judge::prepare(&direct_url).await;
        let relay = Relay::start(&direct_url).await.unwrap();
        let proxy = start(change(config([relay.addr()]))).await;
        Self { database, direct_url, judge, relay, proxy }
    }

    /// Cuts the link, and waits until the server has noticed.
    pub(crate) async fn cut(&self) {
        self.relay.cut_all();
        self.judge.until_sessions("backend_type = 'client backend'", 1).await;
    }

    pub(crate) fn url(&self) -> String {
        with_addr(&self.direct_url, self.proxy.address())
    }

    pub(crate) async fn client(&self) -> Client {
        Client::log_in(self.proxy.address(), "postgres", &self.database).await
    }

    pub(crate) async fn direct_client(&self) -> Client {
        Client::log_in(shared_cluster().await.addr(), "postgres", &self.database).await
    }
}
