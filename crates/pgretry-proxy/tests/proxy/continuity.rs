//! A session goes on over a new connection only if that is as good as the old one.

use pgretry_lab::{Cluster, Fault, Point, Relay, Replication, ServerError, wait_until};
use pgretry_testkit::Queries;

use crate::client::Client;
use crate::fixture::{Observations, ProxyFixture, config, prepare, start};

const ENDED: &str = "E 08006 FATAL | closed";

/// A request that was sent before the proxy noticed the loss gets an error of its own first.
async fn assert_ends(client: &mut Client, request: &str) {
    let mut replies = client.ask(request).await;
    if replies.starts_with('E') && replies.ends_with("Z I") {
        replies = client.until_ready().await;
    }
    assert_eq!(replies, ENDED);
}

#[tokio::test]
async fn a_session_ends_rather_than_go_on_with_other_defaults() {
    for (setting, name) in [
        ("search_path = other", "search_path"),
        ("role = pg_monitor", "role"),
        ("app.tenant = '2'", "app.tenant"),
        ("timezone = 'Asia/Tokyo'", "timezone"),
        ("default_transaction_isolation = serializable", "default_transaction_isolation"),
    ] {
        let fixture = ProxyFixture::new().await;
        fixture.direct.run("CREATE SCHEMA other; CREATE TABLE other.t (id int)").await;
        let mut client = fixture.client().await;
        client.ask("Q BEGIN; INSERT INTO t VALUES (1)").await;
        fixture.direct.run(&format!("ALTER DATABASE {} SET {setting}", fixture.database)).await;
        fixture.cut().await;

        client.play("> Q COMMIT\n< E 40001 | Z I | E 08006 FATAL").await;

        assert!(client.error.contains(&format!("another {name}")), "{}", client.error);
        assert_eq!(fixture.direct.count("(TABLE t UNION ALL TABLE other.t) both_").await, 0);
    }
}

#[tokio::test]
async fn a_new_connection_keeps_the_old_limits_and_may_have_other_tuning() {
    let fixture = ProxyFixture::new().await;
    let mut client = fixture.client().await;
    for setting in ["lock_timeout = '3s'", "work_mem = '9MB'"] {
        fixture.direct.run(&format!("ALTER DATABASE {} SET {setting}", fixture.database)).await;
    }
    fixture.cut().await;
    assert_eq!(client.ask("Q SHOW lock_timeout").await, "T | D 0 | C SHOW | Z I");
}

#[tokio::test]
async fn a_reloaded_configuration_is_no_change_and_another_nodes_is() {
    let primary = Cluster::start().await.unwrap();
    let standby = primary.standby(Replication::Synchronous).await.unwrap();
    let relay = Relay::start(&primary.url()).await.unwrap();
    let proxy = start(config([relay.addr(), standby.addr()])).await;
    let mut client = Client::log_in(proxy.address(), "postgres", "postgres").await;
    let direct = primary.connect().await.unwrap();
    direct.run("ALTER SYSTEM SET search_path = reloaded").await;
    direct.run("SELECT pg_reload_conf()").await;
    let reloaded = "T | D reloaded | C SHOW | Z I";
    while !client.ask("Q SHOW search_path").await.contains("D reloaded") {}

    relay.cut_all();
    assert_eq!(client.ask("Q SHOW search_path").await, reloaded);

    primary.crash().await.unwrap();
    standby.promote().await.unwrap();
    assert_ends(&mut client, "Q SHOW search_path").await;
}

#[tokio::test]
async fn a_custom_parameter_reads_as_on_the_old_connection() {
    for earlier in [
        "BEGIN; SET LOCAL app.tenant = 1; COMMIT",
        "BEGIN; SET app.tenant = 1; ROLLBACK",
        "SELECT set_config('app.tenant', '1', true)",
        "SET app.tenant = 1 / DISCARD ALL",
    ] {
        let fixture = ProxyFixture::new().await;
        let mut client = fixture.client().await;
        for sql in earlier.split(" / ") {
            client.ask(&format!("Q {sql}")).await;
        }
        let read = "Q SELECT '<' || current_setting('app.tenant') || '>'";
        let before = client.ask(read).await;
        fixture.cut().await;
        assert_eq!(
            (&*before, client.ask(read).await),
            ("T | D <> | C SELECT 1 | Z I", before.clone())
        );
    }
}

#[tokio::test]
async fn a_session_whose_commit_a_promotion_has_lost_is_told_so() {
    for has_ledger in [true, false] {
        let primary = Cluster::start().await.unwrap();
        let direct = prepare(&primary.url()).await;
        if !has_ledger {
            direct.run("DROP SCHEMA pgretry CASCADE").await;
        }
        let standby = primary.standby(Replication::Asynchronous).await.unwrap();
        let proxy = start(config([primary.addr(), standby.addr()])).await;
        let mut safe = Client::log_in(proxy.address(), "postgres", "postgres").await;
        let mut robbed = Client::log_in(proxy.address(), "postgres", "postgres").await;
        safe.ask("Q INSERT INTO t VALUES (1)").await;
        let copy = standby.connect().await.unwrap();
        wait_until("the first row", async || copy.ids().await == "1").await.unwrap();
        standby.stop().await.unwrap();
        assert_eq!(robbed.ask("Q INSERT INTO t VALUES (2)").await, "C INSERT 0 1 | Z I");
        // A later commit that wrote nothing must not hide the earlier one.
        if has_ledger {
            robbed.ask("Q DELETE FROM t WHERE false").await;
        }

        primary.crash().await.unwrap();
        standby.restart().await.unwrap();
        standby.promote().await.unwrap();

        // These take the ids that the lost transaction had.
        for _ in 0..3 {
            assert_eq!(safe.ask("Q INSERT INTO t VALUES (3)").await, "C INSERT 0 1 | Z I");
        }
        assert_ends(&mut robbed, "Q INSERT INTO t VALUES (4)").await;
        assert!(robbed.error.contains("has lost a commit"), "{}", robbed.error);
        assert_eq!(standby.connect().await.unwrap().ids().await, "1 3 3 3");
    }
}

#[tokio::test]
async fn a_session_whose_commit_a_crash_has_lost_is_told_so() {
    let cluster = Cluster::builder().setting("wal_writer_delay", "10s").start().await.unwrap();
    let direct = prepare(&cluster.url()).await;
    let proxy = start(config([cluster.addr()])).await;
    let mut safe = Client::log_in(proxy.address(), "postgres", "postgres").await;
    let mut robbed = Client::log_in(proxy.address(), "postgres", "postgres").await;
    safe.ask("Q SET synchronous_commit = on; INSERT INTO t VALUES (1)").await;
    let writer = direct
        .text("SELECT pid::text FROM pg_stat_activity WHERE backend_type = 'walwriter'")
        .await;
    assert!(
        std::process::Command::new("kill").args(["-STOP", &writer]).status().unwrap().success()
    );
    robbed.ask("Q SET synchronous_commit = off; INSERT INTO t VALUES (2)").await;

    cluster.crash().await.unwrap();
    cluster.restart().await.unwrap();

    assert_eq!(safe.ask("Q TABLE t").await, "T | D 1 | C SELECT 1 | Z I");
    assert_ends(&mut robbed, "Q TABLE t").await;
}

#[tokio::test]
async fn state_that_was_given_back_pins_no_longer() {
    for (requests, is_pinned) in [
        ("DECLARE c CURSOR WITH HOLD FOR SELECT 1 / FETCH c / CLOSE c", false),
        ("BEGIN; DECLARE c CURSOR WITH HOLD FOR SELECT 1; CLOSE c; COMMIT", false),
        ("SELECT pg_advisory_lock(1) / SELECT pg_advisory_unlock(1)", false),
        ("SELECT take() / SELECT give()", false),
        ("SELECT pg_try_advisory_lock(7)", false),
        ("LISTEN a / UNLISTEN a", false),
        ("CREATE TEMP TABLE scratch (a int) / DROP TABLE scratch", false),
        ("BEGIN; CREATE TEMP TABLE scratch (a int) ON COMMIT DROP; COMMIT", false),
        (
            "DECLARE c CURSOR WITH HOLD FOR SELECT 1 / DECLARE d CURSOR WITH HOLD FOR SELECT 1 / CLOSE c",
            true,
        ),
        ("SELECT pg_advisory_lock(1), take() / SELECT give()", true),
        ("LISTEN a; LISTEN b / UNLISTEN a", true),
        ("CREATE TEMP TABLE scratch (a int) / CREATE TEMP SEQUENCE s / DROP TABLE scratch", true),
    ] {
        let fixture = ProxyFixture::new().await;
        let routines =
            "CREATE FUNCTION take() RETURNS void LANGUAGE sql AS 'SELECT pg_advisory_lock(1)';
            CREATE FUNCTION give() RETURNS bool LANGUAGE sql AS 'SELECT pg_advisory_unlock(1)';
            SELECT pg_advisory_lock(7)";
        fixture.direct.run(routines).await;
        let mut client = fixture.client().await;
        // The last request waits for the backend's word.
        for sql in requests.split(" / ").chain(["SELECT 1"]) {
            assert!(client.ask(&format!("Q {sql}")).await.ends_with("Z I"));
        }
        fixture.cut().await;

        let replies =
            if is_pinned { client.until_ready().await } else { client.ask("Q SELECT 1").await };

        assert_eq!(
            replies,
            if is_pinned { ENDED } else { "T | D 1 | C SELECT 1 | Z I" },
            "{requests}"
        );
    }
}

#[tokio::test]
async fn asking_the_backend_spares_the_unnamed_statement() {
    let fixture = ProxyFixture::new().await;
    let mut client = fixture.client().await;
    client.ask("P SELECT pg_try_advisory_lock(1) | B | E | S").await;
    assert_eq!(client.ask("B | E | S").await, "2 | D t | C SELECT 1 | Z I");
}

#[tokio::test]
async fn an_idle_session_learns_at_once_that_it_has_lost_a_triggers_lock() {
    let fixture = ProxyFixture::new().await;
    let schema = "CREATE FUNCTION lead() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN PERFORM pg_advisory_lock(1); RETURN NULL; END $$;
        CREATE TRIGGER lead AFTER INSERT ON t EXECUTE FUNCTION lead()";
    fixture.direct.run(schema).await;
    let mut client = fixture.client().await;
    client.ask("Q INSERT INTO t VALUES (1)").await;

    fixture.relay.cut_all();

    assert_eq!(client.until_ready().await, ENDED);
}

#[tokio::test]
async fn the_lock_of_a_routine_that_is_newer_than_the_login_is_not_replayed() {
    for lock in ["SELECT 1 FROM t FOR UPDATE", "SELECT 1 FROM pg_advisory_xact_lock(1)"] {
        let fixture = ProxyFixture::new().await;
        let mut client = fixture.client().await;
        fixture
            .direct
            .run(&format!("CREATE FUNCTION take() RETURNS int LANGUAGE sql AS '{lock}'"))
            .await;
        client.ask("P s: SELECT take() | S").await;
        client.ask("Q BEGIN").await;
        client.ask("B s | E | S").await;
        fixture.relay.cut_all();

        assert_eq!(client.ask("Q INSERT INTO t VALUES (1); COMMIT").await, "E 40001 | Z E");
    }
}

#[tokio::test]
async fn a_role_that_may_not_read_the_defaults_has_its_settings_compared_all_the_same() {
    let cluster = Cluster::start().await.unwrap();
    let direct = cluster.connect().await.unwrap();
    direct.run("CREATE ROLE plain LOGIN; REVOKE SELECT ON pg_db_role_setting FROM PUBLIC").await;
    let relay = Relay::start(&cluster.url()).await.unwrap();
    let proxy = start(config([relay.addr()])).await;
    let mut client = Client::log_in(proxy.address(), "plain", "postgres").await;
    relay.cut_all();
    assert_eq!(client.ask("Q SHOW role").await, "T | D none | C SHOW | Z I");

    direct.run("ALTER ROLE plain SET search_path = other").await;
    relay.cut_all();

    assert_ends(&mut client, "Q SHOW role").await;
}

#[tokio::test]
async fn a_commit_that_the_server_will_not_show_counts_as_lost() {
    let cluster = Cluster::start().await.unwrap();
    prepare(&cluster.url()).await;
    let relay = Relay::start(&cluster.url()).await.unwrap();
    let proxy = start(config([relay.addr()])).await;
    let mut client = Client::log_in(proxy.address(), "postgres", "postgres").await;
    client.ask("Q INSERT INTO t VALUES (1)").await;
    cluster.restart().await.unwrap();
    let error = Fault::Error(ServerError::new("42501", "permission denied"));
    let refusal = relay.inject(Point::statement("+ grace_seconds AND NOT EXISTS"), error);

    assert_ends(&mut client, "Q SHOW role").await;
    assert_eq!(refusal.fired(), 1);
}
