//! A session whose thread was busy finds several things waiting. It must read them all before it
//! sends a request or gives up on a reply.

use std::net::SocketAddr;
use std::sync::mpsc;
use std::time::Duration;

use futures_util::FutureExt;
use pgretry_lab::Cluster;
use pgretry_proxy::{Config, Proxy};
use pgretry_testkit::{Queries, connect_to, shared_cluster};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::time;

use crate::client::Client;
use crate::fixture::{Direct, Observations, ProxyFixture, config, prepare, start};

/// It commits by itself with no witness, so a lost reply would give 08007.
const UNPROTECTED: &str = "Q DO 'BEGIN INSERT INTO t VALUES (1); END'";
const CRASH_WARNING: &str = "N terminating connection because of crash of another server process";

/// A proxy on one thread, which the test can hold up.
struct HeldProxy {
    proxy: Proxy,
    runtime: Handle,
    _ends_thread_on_drop: oneshot::Sender<()>,
}

impl HeldProxy {
    async fn start(node: SocketAddr) -> Self {
        let own = Builder::new_current_thread().enable_all().build().unwrap();
        let (runtime, (end, ended)) = (own.handle().clone(), oneshot::channel());
        std::thread::spawn(move || own.block_on(ended));
        let proxy = runtime.spawn(start(Config { threads: 0, ..config([node]) })).await.unwrap();
        Self { proxy, runtime, _ends_thread_on_drop: end }
    }

    async fn client(&self, database: &str) -> Client {
        let mut client = Client::log_in(self.proxy.address(), "postgres", database).await;
        client.ask("Q SELECT 1").await;
        client
    }

    /// The proxy does nothing until `work` is done, and by its clock that takes a minute.
    async fn hold_during(&self, work: impl Future<Output = ()>) {
        let ((tell, is_held), (_release, released)) = (oneshot::channel(), mpsc::channel::<()>());
        self.runtime.spawn(async move {
            tell.send(()).unwrap();
            released.recv().unwrap_err();
            time::pause();
            time::advance(Duration::from_secs(60)).now_or_never();
            time::resume();
        });
        is_held.await.unwrap();
        work.await;
    }
}

async fn until_answered(direct: &Direct, client: &Client) {
    let process = client.process_id();
    let has_answered = format!("pid = {process} AND state = 'idle' AND wait_event = 'ClientRead'");
    direct.until_sessions(&has_answered, 1).await;
}

#[tokio::test]
async fn a_request_is_not_sent_into_a_connection_that_has_closed() {
    let fixture = ProxyFixture::new().await;
    let held = HeldProxy::start(fixture.relay.addr()).await;
    let mut client = held.client(&fixture.database).await;

    held.hold_during(async {
        fixture.cut().await;
        client.send(UNPROTECTED).await;
    })
    .await;

    assert_eq!(client.until_ready().await, "C DO | Z I");
    assert_eq!((&*fixture.direct.ids().await, held.proxy.stats().hidden), ("1", 1));
}

#[tokio::test]
async fn a_close_is_found_behind_the_warning_of_a_crash() {
    let cluster = Cluster::start().await.unwrap();
    prepare(&cluster.url()).await;
    let held = HeldProxy::start(cluster.addr()).await;
    let mut client = held.client("postgres").await;

    held.hold_during(async {
        cluster.crash_backend().await.unwrap();
        client.send(UNPROTECTED).await;
    })
    .await;

    assert_eq!(client.until_ready().await, format!("{CRASH_WARNING} | C DO | Z I"));
    assert_eq!(connect_to(&cluster.url()).await.ids().await, "1");
}

#[tokio::test]
async fn a_close_is_found_behind_the_reply_that_a_pipelined_request_waits_for() {
    let cluster = Cluster::start().await.unwrap();
    let direct = prepare(&cluster.url()).await;
    let held = HeldProxy::start(cluster.addr()).await;
    let mut client = held.client("postgres").await;
    let blocker = connect_to(&cluster.url()).await;
    blocker.run("BEGIN; LOCK t").await;
    client.send(&format!("Q TABLE t | {UNPROTECTED}")).await;
    direct.until_sessions("wait_event = 'relation'", 1).await;

    held.hold_during(async {
        blocker.run("ROLLBACK").await;
        until_answered(&direct, &client).await;
        cluster.crash_backend().await.unwrap();
    })
    .await;

    client.play(&format!("< T | C SELECT 0 | Z I | {CRASH_WARNING} | C DO | Z I")).await;
    assert_eq!(connect_to(&cluster.url()).await.ids().await, "1");
}

#[tokio::test]
async fn a_reply_that_has_come_is_not_late() {
    let fixture = ProxyFixture::new().await;
    fixture.direct.run("ALTER TABLE t ADD UNIQUE (id) INITIALLY DEFERRED").await;
    let held = HeldProxy::start(shared_cluster().await.addr()).await;
    let (mut client, mut blocker) =
        (held.client(&fixture.database).await, fixture.direct_client().await);
    blocker.ask("Q BEGIN; INSERT INTO t VALUES (1)").await;
    // A pinned session ends with its connection.
    client.ask("Q LISTEN c").await;
    client.ask("Q BEGIN; INSERT INTO t VALUES (1)").await;
    client.send("Q COMMIT").await;
    fixture.direct.until_sessions("wait_event = 'transactionid'", 1).await;

    held.hold_during(async {
        blocker.ask("Q ROLLBACK").await;
        until_answered(&fixture.direct, &client).await;
    })
    .await;

    client.play("< C COMMIT | Z I\n> Q TABLE t\n< T | D 1 | C SELECT 1 | Z I").await;
}
