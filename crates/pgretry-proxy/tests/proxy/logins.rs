//! Who gets a session, and what ends one.

use std::time::{Duration, Instant};

use pgretry_lab::{Cluster, Fault, Plan, Point, wait_until};
use pgretry_proxy::Config;
use pgretry_testkit::{Queries, connect_to, shared_cluster};

use crate::client::{Client, message, packet};
use crate::fixture::{Observations, ProxyFixture, config, start};

#[tokio::test]
async fn encryption_and_newer_protocols_are_declined_on_one_socket() {
    let fixture = ProxyFixture::new().await;
    let mut client = Client::dial(fixture.proxy.address()).await;
    for code in [80_877_104, 80_877_103] {
        client.write(&packet(code, b"")).await;
        assert_eq!(tokio::io::AsyncReadExt::read_u8(&mut client.stream).await.unwrap(), b'N');
    }
    client
        .write(&packet((3 << 16) + 9999, b"user\0postgres\0_pq_.new\0x\0work_mem\x00123\0\0"))
        .await;
    let greeting = client.until_ready().await;
    assert!(
        greeting.starts_with("v _pq_.new | R | S ") && greeting.ends_with("K | Z I"),
        "{greeting}"
    );
    client.play("> Q SHOW work_mem\n< T | D 123kB | C SHOW | Z I").await;
}

#[tokio::test]
async fn a_login_that_cannot_work_is_refused_with_its_reason() {
    let proxy = start(config([shared_cluster().await.addr()])).await;
    let long_name = format!("user\0{}", "a".repeat(5100));
    for (parameters, code, words) in [
        (long_name.as_str(), "28000", "longer than"),
        ("user\0postgres\0database\0missing", "3D000", "missing"),
        ("database\0postgres", "28000", "no user"),
        ("user", "08P01", "malformed"),
    ] {
        let mut client = Client::start(proxy.address(), parameters).await;
        client.play(&format!("< E {code} FATAL | closed")).await;
        assert!(client.error.contains(words), "{}", client.error);
    }
}

#[tokio::test]
async fn a_role_with_one_connection_still_gets_its_work_done() {
    let fixture = ProxyFixture::new().await;
    fixture
        .direct
        .run("CREATE ROLE single LOGIN CONNECTION LIMIT 1; GRANT ALL ON t TO single")
        .await;
    let mut client = Client::log_in(fixture.proxy.address(), "single", &fixture.database).await;
    client.play("> Q INSERT INTO t VALUES (abs(-1))\n< C INSERT 0 1 | Z I").await;
    assert_eq!(fixture.direct.ids().await, "1");
}

#[tokio::test]
async fn a_role_at_its_limit_opens_no_breaker_and_frees_the_seats_that_it_gives_up() {
    // The fixture's own policy never opens the breaker.
    let fixture =
        ProxyFixture::with(|config| Config { policy: pgretry::Policy::default(), ..config }).await;
    fixture.direct.run("CREATE ROLE crowded LOGIN CONNECTION LIMIT 0").await;
    let (monitor, login) =
        (fixture.proxy.monitor(), format!("user\0crowded\0database\0{}", fixture.database));
    let logins =
        fixture.relay.inject_with(Plan::new(Point::Connect, Fault::Delay(Duration::ZERO)).always());
    let mut clients = Vec::new();
    for _ in 0..12 {
        clients.push(Client::start(fixture.proxy.address(), &login).await);
    }
    let is_closed = || monitor.breaker() == pgretry::BreakerState::Closed;
    wait_until("many refusals", async || logins.fired() > 40 || !is_closed()).await.unwrap();
    assert!(is_closed());

    drop(clients);
    let freed = wait_until("free seats", async || monitor.clients() == 0);
    tokio::time::timeout(Duration::from_secs(20), freed).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_role_that_is_read_only_everywhere_reaches_the_primary() {
    let cluster = Cluster::start().await.unwrap();
    let sql = "CREATE ROLE reader LOGIN; ALTER ROLE reader SET default_transaction_read_only = on";
    connect_to(&cluster.url()).await.run(sql).await;
    let proxy = start(config([cluster.addr(), cluster.addr()])).await;
    let mut client = Client::log_in(proxy.address(), "reader", "postgres").await;
    client.play("> Q SELECT 1\n< T | D 1 | C SELECT 1 | Z I").await;
}

#[tokio::test]
async fn a_malformed_message_ends_its_own_session_only() {
    let fixture = ProxyFixture::new().await;
    let mut bystander = fixture.client().await;
    let too_long = [b'Q', 0x7f, 0xff, 0xff, 0xff].to_vec();
    for bytes in [too_long, vec![b'S', 0, 0, 0, 3], message(b'?', b""), message(b'P', b"no end")] {
        let mut client = fixture.client().await;
        client.ask("Q BEGIN; INSERT INTO t VALUES (1)").await;
        client.write(&bytes).await;
        client.play("< E 08P01 FATAL | closed").await;
    }
    let mut client = Client::dial(fixture.proxy.address()).await;
    client.write(b"GET / HTTP/1.1\r\n\r\n").await;
    client.play("< E 08P01 FATAL | closed").await;
    bystander.play("> Q TABLE t\n< T | C SELECT 0 | Z I").await;
}

#[tokio::test]
async fn a_client_that_stalls_before_its_login_holds_nothing_for_long() {
    let hba = "host all postgres all trust\nhost all all all scram-sha-256";
    let cluster = Cluster::builder().hba(hba).start().await.unwrap();
    let login_timeout = Duration::from_millis(500);
    let proxy = start(Config { login_timeout, max_clients: 1, ..config([cluster.addr()]) }).await;
    let mut silent = Client::dial(proxy.address()).await;
    Client::start(proxy.address(), "user\0app").await.play("< R | closed").await;
    silent.play("< closed").await;

    let mut wordy = Client::start(proxy.address(), "user\0app").await;
    wordy.write(b"p\0\x01\0\0").await;
    wordy.play("< R | E 08P01 FATAL | closed").await;
    Client::log_in(proxy.address(), "postgres", "postgres").await;
}

#[tokio::test]
async fn stopping_lets_an_open_transaction_finish() {
    let mut fixture = ProxyFixture::new().await;
    let (mut idle, mut busy) = (fixture.client().await, fixture.client().await);
    busy.ask("Q BEGIN; INSERT INTO t VALUES (1)").await;
    let clients = async move {
        idle.play("< E 57P01 FATAL | closed").await;
        busy.play("> Q COMMIT\n< C COMMIT | Z I | E 57P01 FATAL | closed").await;
    };
    tokio::join!(fixture.proxy.stop(), clients);
    assert_eq!(fixture.direct.ids().await, "1");
}

/// libpq takes an error that comes right behind ReadyForQuery for a notice.
#[tokio::test]
async fn stopping_gives_a_client_time_to_read_its_last_answer_alone() {
    let mut fixture = ProxyFixture::new().await;
    let (mut silent, mut busy) = (fixture.client().await, fixture.client().await);
    silent.ask("Q BEGIN").await;
    busy.ask("Q BEGIN").await;
    let clients = async move {
        let asked = Instant::now();
        silent.play("> Q COMMIT\n< C COMMIT | Z I | E 57P01 FATAL | closed").await;
        assert!(asked.elapsed() >= Duration::from_secs(1));
        busy.play("> Q COMMIT\n< C COMMIT | Z I").await;
        busy.play("> Q INSERT INTO t VALUES (1)\n< E 57P01 FATAL | closed").await;
    };
    tokio::join!(biased; fixture.proxy.stop(), clients);
    assert_eq!(fixture.direct.ids().await, "");
}

/// Frequent attempts that do not run out.
fn tireless(config: Config) -> Config {
    let policy = pgretry::Policy::builder()
        .transient_max_delay(Duration::from_millis(100))
        .transient_attempts(100_000)
        .breaker_min_attempts(1_000_000);
    Config { policy: policy.build().unwrap(), ..config }
}

#[tokio::test]
async fn a_login_waits_for_room_only_while_an_outage_ends() {
    let fixture = ProxyFixture::with(tireless).await;
    fixture.direct.run("CREATE ROLE latecomer LOGIN CONNECTION LIMIT 0").await;
    let login = format!("user\0latecomer\0database\0{}", fixture.database);
    let mut refused = Client::start(fixture.proxy.address(), &login).await;
    refused.play("< E 53300 FATAL | closed").await;
    let without_outage = fixture.relay.connections();
    assert!(without_outage < 200, "{without_outage} logins");

    let outage = fixture.relay.inject_with(Plan::new(Point::Connect, Fault::CutBefore).always());
    let mut client = Client::start(fixture.proxy.address(), &login).await;
    wait_until("failed logins", async || outage.fired() > 4).await.unwrap();
    outage.cancel();
    let enough = fixture.relay.connections() + 2 * without_outage;
    wait_until("more refusals", async || fixture.relay.connections() > enough).await.unwrap();
    fixture.direct.run("ALTER ROLE latecomer CONNECTION LIMIT -1").await;
    assert!(client.until_ready().await.ends_with("K | Z I"), "{}", client.error);
}
