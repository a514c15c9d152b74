//! What looks like a failover or a dead connection to the watch, and is none.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use pgretry::Policy;
use pgretry_lab::{Cluster, PgBouncer, Relay, Replication, wait_until};
use pgretry_proxy::{Config, PasswordSource, Proxy, Users};
use pgretry_testkit::{NEVER, Queries, connect_to, patient};

use crate::client::Client;
use crate::fixture::{Observations, config, prepare, start};

const INSERTS: &str = "> Q INSERT INTO t VALUES (1)\n< C INSERT 0 1 | Z I";

/// A commit sends a notice after a while, and then waits for advisory lock 1.
const SLOW_COMMIT: &str = "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        PERFORM pg_sleep(0.5); RAISE NOTICE 'soon'; PERFORM pg_advisory_xact_lock(1); RETURN NULL;
    END $$;
    CREATE CONSTRAINT TRIGGER slow AFTER INSERT ON t INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION slow()";

fn with_no_window(nodes: &[SocketAddr]) -> Config {
    Config { policy: patient().retry_window(NEVER).build().unwrap(), ..config(nodes.to_vec()) }
}

async fn client_of(proxy: &Proxy, database: &str) -> Client {
    Client::log_in(proxy.address(), "postgres", database).await
}

async fn promoted_copy(of: &Cluster) -> Cluster {
    let copy = of.standby(Replication::Asynchronous).await.unwrap();
    copy.promote().await.unwrap();
    copy
}

async fn until_looked_at_often(relay: &Relay) {
    let before = relay.round_trips();
    wait_until("many looks", async || relay.round_trips() > before + 24).await.unwrap();
}

/// Keeps a commit waiting while the watch looks through `relay`.
async fn commit_slowly(client: &mut Client, cluster: &Cluster, relay: &Relay) {
    let holder = connect_to(&cluster.url()).await;
    holder.run("SELECT pg_advisory_lock(1)").await;
    client.ask("Q BEGIN; INSERT INTO t VALUES (1)").await;
    client.send("Q COMMIT").await;
    until_looked_at_often(relay).await;
    holder.run("SELECT pg_advisory_unlock(1)").await;
    assert!(client.until_ready().await.ends_with("C COMMIT | Z I"), "{}", client.error);
}

#[tokio::test]
async fn a_promoted_copy_takes_no_work_from_a_primary_that_answers() {
    let primary = Cluster::start().await.unwrap();
    let direct = prepare(&primary.url()).await;
    direct.run(SLOW_COMMIT).await;
    let copy = promoted_copy(&primary).await;
    let relay = Relay::start(&copy.url()).await.unwrap();
    let proxy = start(with_no_window(&[primary.addr()])).await;
    let mut client = client_of(&proxy, "postgres").await;
    proxy.reload(with_no_window(&[primary.addr(), relay.addr()])).await.unwrap();

    commit_slowly(&mut client, &primary, &relay).await;

    assert_eq!(connect_to(&copy.url()).await.ids().await, "");
    assert_eq!((proxy.stats().hidden, &*direct.ids().await), (0, "1"));
}

#[tokio::test]
async fn a_host_that_has_been_removed_succeeds_nobody() {
    let primary = Cluster::start().await.unwrap();
    let direct = prepare(&primary.url()).await;
    let copy = promoted_copy(&primary).await;
    let proxy = start(with_no_window(&[copy.addr()])).await;
    drop(client_of(&proxy, "postgres").await);

    proxy.reload(with_no_window(&[primary.addr()])).await.unwrap();

    client_of(&proxy, "postgres").await.play(INSERTS).await;
    assert_eq!(direct.ids().await, "1");
}

#[tokio::test]
async fn the_databases_of_a_pooler_may_lead_to_different_servers() {
    let primary = Cluster::start().await.unwrap();
    let direct = prepare(&primary.url()).await;
    let standby = primary.standby(Replication::Asynchronous).await.unwrap();
    let copy = promoted_copy(&primary).await;
    let aliases = [("reading", standby.addr()), ("staging", copy.addr())];
    let pooler = PgBouncer::start_with_aliases(&primary.url(), &aliases).await.unwrap();
    let proxy = start(with_no_window(&[pooler.addr()])).await;
    let mut client = client_of(&proxy, "postgres").await;

    let refused = "> Q INSERT INTO t VALUES (2)\n< E 25006 | Z I";
    client_of(&proxy, "reading").await.play(refused).await;
    client_of(&proxy, "staging").await.play(INSERTS).await;

    client.play(INSERTS).await;
    client_of(&proxy, "postgres").await.play(INSERTS).await;
    assert_eq!((proxy.stats().hidden, &*direct.ids().await), (0, "1 1"));
}

#[tokio::test]
async fn a_slow_commit_that_sends_a_notice_through_a_pooler_is_left_alone() {
    let cluster = Cluster::start().await.unwrap();
    let direct = prepare(&cluster.url()).await;
    direct.run(SLOW_COMMIT).await;
    let pooler = PgBouncer::start(&cluster.url()).await.unwrap();
    let relay = Relay::start(&pooler.url()).await.unwrap();
    let policy = Policy::builder().silence_timeout(Duration::from_millis(600)).build().unwrap();
    let proxy = start(Config { policy, ..config([relay.addr()]) }).await;
    let mut client = client_of(&proxy, "postgres").await;
    // The server has yet to hear of this transaction, and owes it nothing.
    let mut begun = client_of(&proxy, "postgres").await;
    begun.ask("Q BEGIN").await;

    commit_slowly(&mut client, &cluster, &relay).await;

    begun.play("> Q SELECT 1\n< T | D 1 | C SELECT 1 | Z T").await;
    assert_eq!((proxy.stats().hidden, &*direct.ids().await), (0, "1"));
}

#[tokio::test]
async fn a_balancer_over_copies_of_one_image_ends_no_session() {
    let original = Cluster::start().await.unwrap();
    prepare(&original.url()).await;
    let (first, second) = (promoted_copy(&original).await, promoted_copy(&original).await);
    let relay = Relay::start(&first.url()).await.unwrap();
    let proxy = start(config([relay.addr()])).await;
    let mut pinned = client_of(&proxy, "postgres").await;
    pinned.ask("Q CREATE TEMP TABLE mine (id int)").await;

    for copy in [&second, &first, &second] {
        relay.lead_to(&copy.url()).unwrap();
        drop(client_of(&proxy, "postgres").await);
        pinned.play("> Q TABLE mine\n< T | C SELECT 0 | Z I").await;
    }
}

#[tokio::test]
async fn a_slow_password_command_is_not_the_nodes_silence() {
    let cluster = Cluster::start().await.unwrap();
    let direct = prepare(&cluster.url()).await;
    let stall = cluster.socket_dir().join("stall");
    let command = format!("while [ -e '{}' ]; do sleep 0.1; done; echo secret", stall.display());
    let policy = Policy::builder().silence_timeout(Duration::from_millis(400)).build().unwrap();
    let mut config = Config { policy, ..config([cluster.addr()]) };
    config.access.users = Some(Arc::new(Users::parse(r#""postgres" "local""#).unwrap()));
    config.access.password_source = Some(PasswordSource::Command(command));
    let proxy = start(config).await;
    let client =
        connect_to(&format!("postgres://postgres:local@{}/postgres", proxy.address())).await;
    // The proxy's own logins use the session's password for 5 s.
    direct.run("SELECT pg_sleep(4.5)").await;
    std::fs::write(&stall, "").unwrap();

    let slow = client.run("INSERT INTO t SELECT 1 FROM pg_sleep(4)");
    let ending = async {
        direct.run("SELECT pg_sleep(4)").await;
        std::fs::remove_file(&stall).unwrap();
    };
    tokio::join!(slow, ending);

    assert_eq!((proxy.stats().hidden, &*direct.ids().await), (0, "1"));
}
