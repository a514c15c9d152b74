//! A session whose thread was busy finds the server's close and the client's next request together.
//! The request was never sent, so nothing is in doubt.

use std::net::SocketAddr;
use std::sync::mpsc;

use pgretry::proxy::{Config, Proxy};
use pgretry_lab::Cluster;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;

use crate::client::Client;
use crate::rig::{Judge, Rig, config, start};

/// It commits by itself with no witness, so a lost reply would give 08007.
const UNPROTECTED: &str = "Q DO 'BEGIN INSERT INTO t VALUES (1); END'";

/// A proxy on one thread, which the test can hold up.
struct HeldProxy {
    proxy: Proxy,
    runtime: Runtime,
}

impl HeldProxy {
    async fn start(node: SocketAddr) -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let proxy = runtime.spawn(start(Config { threads: 0, ..config([node]) })).await.unwrap();
        Self { proxy, runtime }
    }

    /// The proxy does nothing until `work` is done.
    async fn hold_during(&self, work: impl Future<Output = ()>) {
        let ((tell, is_held), (_release, released)) = (oneshot::channel(), mpsc::channel::<()>());
        self.runtime.spawn(async move {
            tell.send(()).unwrap();
            released.recv()
        });
        is_held.await.unwrap();
        work.await;
    }

    fn end(self) {
        self.runtime.shutdown_background();
    }
}

#[tokio::test]
async fn a_request_is_not_sent_into_a_connection_that_has_closed() {
    let rig = Rig::new().await;
    let held = HeldProxy::start(rig.relay.addr()).await;
    let mut client = Client::log_in(held.proxy.address(), "postgres", &rig.database).await;
    client.ask("Q SELECT 1").await;

    held.hold_during(async {
        rig.cut().await;
        client.send(UNPROTECTED).await;
    })
    .await;

    assert_eq!(client.until_ready().await, "C DO | Z I");
    assert_eq!((&*rig.judge.ids().await, held.proxy.tally().hidden), ("1", 1));
    held.end();
}

#[tokio::test]
async fn a_close_is_found_behind_the_warning_of_a_crash() {
    let cluster = Cluster::start().await.unwrap();
    Judge::prepare(&cluster.url()).await;
    let held = HeldProxy::start(cluster.addr()).await;
    let mut client = Client::log_in(held.proxy.address(), "postgres", "postgres").await;
    client.ask("Q SELECT 1").await;

    held.hold_during(async {
        cluster.crash_backend().await.unwrap();
        client.send(UNPROTECTED).await;
    })
    .await;

    let warning = "N terminating connection because of crash of another server process";
    assert_eq!(client.until_ready().await, format!("{warning} | C DO | Z I"));
    assert_eq!(Judge::at(&cluster.url()).await.ids().await, "1");
    held.end();
}
