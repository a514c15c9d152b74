//! Work that succeeds on a direct connection succeeds through the proxy, and ends as it would there.

use pgretry_lab::{Fault, PgBouncer, Point, ServerError, wait_until};
use pgretry_testkit::Queries;
use tokio::io::AsyncWriteExt;

use crate::client::{Client, message};
use crate::fixture::{Observations, ProxyFixture, config, start};

#[tokio::test]
async fn a_client_that_reads_late_is_not_idle_in_its_transaction() {
    let insert =
        "INSERT INTO t SELECT generate_series(1, 20000) RETURNING repeat('x', 1000), now()";
    for sql in [insert.to_owned(), format!("BEGIN; {insert}; COMMIT")] {
        let fixture = ProxyFixture::new().await;
        let mut client = fixture.client().await;
        client.ask("Q SET idle_in_transaction_session_timeout = '300ms'").await;
        client.send(&format!("Q {sql}")).await;

        // It stops reading once the server has sent all, with rows still in the buffers on the way.
        let is_idle =
            "pg_stat_activity WHERE datname = current_database() AND state = 'idle in transaction'";
        while fixture.direct.count(is_idle).await == 0 {
            for _ in 0..20 {
                assert!(!client.next().await.starts_with('Z'), "the buffers were never full");
            }
        }
        let is_late = "state = 'idle in transaction' AND state_change < now() - interval '600ms'";
        fixture.direct.until_sessions(is_late, 1).await;

        assert!(client.until_ready().await.ends_with("Z I"));
        assert_eq!(fixture.direct.count("t").await, 20000, "{}", client.error);
    }
}

#[tokio::test]
async fn the_server_sees_a_client_go_if_it_is_set_to_look() {
    for (at_login, requests) in [
        (true, "Q INSERT INTO t VALUES (1)"),
        (true, "P INSERT INTO t VALUES (1) | B | E | S"),
        (false, "Q BEGIN; INSERT INTO t VALUES (1); COMMIT"),
    ] {
        let fixture = ProxyFixture::new().await;
        if fixture.direct.major_version().await < 14 {
            // PostgreSQL 13 never looks.
            return;
        }
        let setting = "SET client_connection_check_interval = '50ms'";
        if at_login {
            fixture.direct.run(&format!("ALTER DATABASE {} {setting}", fixture.database)).await;
        }
        let mut client = fixture.client().await;
        if !at_login {
            client.ask(&format!("Q {setting}")).await;
        }
        let holder = fixture.holding("LOCK t").await;
        client.send(requests).await;
        fixture.direct.until_sessions("wait_event_type = 'Lock'", 1).await;

        drop(client);

        fixture.direct.until_sessions("wait_event_type = 'Lock'", 0).await;
        holder.run("COMMIT").await;
        assert_eq!(fixture.direct.ids().await, "");
    }
}

#[tokio::test]
async fn a_request_that_is_followed_by_a_goodbye_gets_its_answer() {
    for goodbye in [message(b'X', b""), Vec::new()] {
        let fixture = ProxyFixture::new().await;
        let mut client = fixture.client().await;
        client.send("Q INSERT INTO t SELECT 1 FROM pg_sleep(0.2)").await;
        client.write(&goodbye).await;
        client.stream.shutdown().await.unwrap();

        assert_eq!(client.until_ready().await, "C INSERT 0 1 | Z I");
        assert_eq!(fixture.direct.ids().await, "1");
    }
}

#[tokio::test]
async fn no_request_waits_for_the_catalog() {
    let fixture = ProxyFixture::new().await;
    let mut client = fixture.client().await;
    fixture
        .direct
        .run("CREATE FUNCTION total() RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM t'")
        .await;
    // A login of the proxy's own would never end.
    let silence =
        fixture.relay.inject_with(pgretry_lab::Plan::new(Point::Connect, Fault::Silence).always());

    let replies = client.ask("Q BEGIN; TRUNCATE t; SELECT total()").await;

    assert_eq!(replies, "C BEGIN | C TRUNCATE TABLE | T | D 0 | C SELECT 1 | Z T");
    silence.wait().await;
}

#[tokio::test]
async fn a_conflict_is_replayed_with_no_other_connection() {
    let fixture = ProxyFixture::new().await;
    let mut client = fixture.client().await;
    client.ask("Q INSERT INTO t VALUES (1)").await;
    let _refused = fixture
        .relay
        .inject_with(pgretry_lab::Plan::new(Point::Connect, Fault::CutBefore).always());
    wait_until("the proxy's own connections close", async || {
        fixture.direct.count("pg_stat_activity WHERE datname = current_database() AND application_name = 'pgretry proxy'").await == 0
    })
    .await
    .unwrap();
    let conflict =
        fixture.relay.inject(Point::Commit, Fault::Error(ServerError::new("40001", "conflict")));

    assert_eq!(client.ask("Q INSERT INTO t VALUES (2)").await, "C INSERT 0 1 | Z I");

    assert_eq!((conflict.fired(), &*fixture.direct.ids().await), (1, "1 2"));
}

/// Both protocols' BEGIN, and a write.
const BLOCKS: [(&str, &str); 3] = [
    ("Q BEGIN", "Q INSERT INTO t VALUES (1)"),
    ("P BEGIN | B | D | E | S", "P INSERT INTO t VALUES (1) | B | E | S"),
    ("Q BEGIN", "P INSERT INTO t VALUES (1) | B | E | S"),
];

#[tokio::test]
async fn a_begin_that_nothing_follows_starts_its_transaction() {
    let fixture = ProxyFixture::new().await;
    let mut client = fixture.client().await;
    for (begin, _) in BLOCKS.into_iter().cycle().take(6) {
        client.ask(begin).await;
        fixture.direct.until_sessions("state = 'idle in transaction'", 1).await;
        client.ask("Q ROLLBACK").await;
    }
}

/// The server fails the BEGIN itself: it no longer has the statement, and the proxy cannot know.
#[tokio::test]
async fn a_write_behind_a_deferred_begin_that_fails_does_not_run() {
    for (_, write) in BLOCKS {
        let fixture = ProxyFixture::new().await;
        let forget = "CREATE FUNCTION forget() RETURNS void LANGUAGE plpgsql AS $$ BEGIN DEALLOCATE b; END $$";
        fixture.direct.run(forget).await;
        let mut client = fixture.client().await;
        for request in ["P b: BEGIN | S", "B b | E | S", "Q ROLLBACK", "Q SELECT forget()"] {
            client.ask(request).await;
        }

        client.send(&format!("B b | E | S | {write}")).await;

        assert_eq!(client.until_ready().await, "2 | C BEGIN | Z T");
        assert_eq!(client.until_ready().await, "E 26000 | Z E");
        client.ask("Q COMMIT").await;
        assert_eq!(fixture.direct.ids().await, "");
    }
}

#[tokio::test]
async fn cancels_and_timeouts_never_leave_a_write_outside_its_block() {
    let fixture = ProxyFixture::new().await;
    let mut client = fixture.client().await;
    client.ask("Q SET statement_timeout = 1").await;
    let cancel = format!("SELECT pg_cancel_backend({})", client.process_id());
    let mut failed = 0;
    let working = async {
        for (begin, write) in BLOCKS.into_iter().cycle().take(600) {
            if client.ask(begin).await.ends_with("Z T") {
                failed += usize::from(client.ask(write).await.contains("E 57014"));
            }
            while !client.ask("Q ROLLBACK").await.ends_with("Z I") {}
        }
    };
    let cancelling = async {
        loop {
            fixture.direct.run(&cancel).await;
        }
    };
    tokio::select! { () = working => {}, () = cancelling => {} }

    assert!(failed > 0);
    assert_eq!(fixture.direct.ids().await, "");
}

#[tokio::test]
async fn a_standby_refuses_a_begin_itself() {
    let primary = pgretry_lab::Cluster::start().await.unwrap();
    let standby = primary.standby(pgretry_lab::Replication::Asynchronous).await.unwrap();
    let proxy = start(config([standby.addr()])).await;
    let mut client = Client::log_in(proxy.address(), "postgres", "postgres").await;
    for _ in 0..3 {
        client.play("> Q BEGIN\n< C BEGIN | Z T\n> Q ROLLBACK\n< C ROLLBACK | Z I").await;
        client.play("> Q BEGIN READ WRITE\n< E 0A000 | Z I").await;
    }
}

#[tokio::test]
async fn a_poolers_error_answers_the_begin_that_met_it() {
    let fixture = ProxyFixture::new().await;
    let settings = [("pool_mode", "transaction")];
    let pooler = PgBouncer::start_with(&fixture.url, &settings).await.unwrap();
    let relay = pgretry_lab::Relay::start(&pooler.url()).await.unwrap();
    let proxy = start(config([relay.addr()])).await;
    let mut client = Client::log_in(proxy.address(), "postgres", &fixture.database).await;
    for (begin, _) in BLOCKS {
        client.ask(begin).await;
        client.ask("Q ROLLBACK").await;
        let error = relay
            .inject(Point::Begin, Fault::Error(ServerError::new("42501", "no server for you")));

        assert_eq!((&*client.ask(begin).await, error.fired()), ("E 42501 | Z I", 1));
    }
}

#[tokio::test]
async fn a_transaction_can_have_any_number_of_deferred_savepoints() {
    let fixture = ProxyFixture::new().await;
    let mut client = fixture.client().await;
    client.ask("Q BEGIN").await;
    for n in 0..300 {
        for sql in
            [format!("SAVEPOINT s{n}"), "INSERT INTO t VALUES (1)".into(), format!("RELEASE s{n}")]
        {
            assert!(client.ask(&format!("Q {sql}")).await.ends_with("Z T"), "{}", client.error);
        }
    }
    assert_eq!(client.ask("Q TABLE pg_cursors").await, "T | C SELECT 0 | Z T");
    client.ask("Q COMMIT").await;
    assert_eq!((fixture.direct.count("t").await, fixture.proxy.stats().hidden), (300, 0));
}
