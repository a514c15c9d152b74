//! What a session keeps through a lost connection, and what pins it to the one that it has.

use std::time::Duration;

use pgretry::Policy;
use pgretry_lab::{Fault, Plan, Point, wait_until};
use pgretry_proxy::Config;
use pgretry_testkit::Queries;
use tokio::io::AsyncWriteExt;

use crate::client::{Client, message};
use crate::fixture::{Observations, ProxyFixture};

const ENDS: &str = "< E 08006 FATAL | closed";
const GOES_ON: &str = "> Q SELECT 1\n< T | D 1 | C SELECT 1 | Z I";

/// `clash()` conflicts the first time that it is called.
const CLASH: &str = "
    CREATE SEQUENCE clashes;
    CREATE FUNCTION clash() RETURNS int LANGUAGE plpgsql AS $$ BEGIN
        IF nextval('clashes') = 1 THEN RAISE serialization_failure; END IF; RETURN 0; END $$";

/// A client that has sent these requests, which ` / ` separates.
async fn after(fixture: &ProxyFixture, requests: &str) -> Client {
    let mut client = fixture.client().await;
    for request in requests.split(" / ") {
        client.ask(request).await;
    }
    client
}

#[tokio::test]
async fn settings_come_back_as_they_were() {
    let fixture = ProxyFixture::new().await;
    fixture.direct.run("CREATE ROLE clerk; CREATE ROLE constraints").await;
    let show = "Q SELECT concat_ws(' ', session_user, current_user, current_setting('work_mem'), \
        current_setting('DateStyle'), current_setting('TimeZone'), current_setting('search_path'), \
        current_setting('log_statement'), current_setting('default_transaction_isolation'), \
        current_setting('default_transaction_deferrable'), quote_nullable(current_setting('a.b', true)))";
    for requests in [
        "Q SET work_mem = 123 / Q BEGIN; SET work_mem = 456; ROLLBACK",
        "Q SET ROLE clerk / Q SET work_mem = 123 / Q RESET ALL",
        "P SET ROLE clerk | B | E | P SET work_mem = 123 | B | E | S",
        "P SET work_mem = 123 | B | E | P SELECT 1/0 | B | E | S",
        "Q BEGIN; SET a.b = 1; SAVEPOINT s; SET work_mem = 123; ROLLBACK TO s; COMMIT",
        "Q BEGIN; SAVEPOINT s; SET work_mem = 123; SAVEPOINT s; SET work_mem = 456; RELEASE s; \
         SAVEPOINT t; SET ROLE clerk; SELECT 1/0 / P ROLLBACK TO SAVEPOINT t | B | E | S / Q END",
        "Q BEGIN; SAVEPOINT s; SET ROLE clerk; SAVEPOINT s; RELEASE s; ROLLBACK TO s; COMMIT",
        "Q BEGIN; SET work_mem = 123; SET LOCAL work_mem = 456; SET LOCAL ROLE clerk; COMMIT",
        "Q SET a.b = 1 / Q RESET ALL",
        "Q SET a.b = 1 / Q SET ROLE clerk / Q DISCARD ALL / Q SET a.b = 2",
        "Q SET ROLE constraints",
        "Q SET SESSION AUTHORIZATION clerk",
        "Q SET ROLE clerk / Q RESET ROLE / Q SET log_statement = ddl / Q RESET ROLE",
        "Q SET DateStyle = DMY / Q SET DateStyle = SQL",
        "Q SET TIME ZONE 'Asia/Tokyo' / Q SET timezone = 'UTC' / Q SET TIME ZONE 'Asia/Seoul'",
        "Q SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL SERIALIZABLE \
         / Q SET SESSION CHARACTERISTICS AS TRANSACTION DEFERRABLE",
        "Q SET standard_conforming_strings = off / Q SET a.b = 'x\\\\y' \
         / Q SET standard_conforming_strings = on",
        "Q SELECT pg_catalog.set_config('search_path', '', false)",
        "Q SELECT current_setting('jit') AS old, set_config('work_mem', '123', false) AS new",
        "P SELECT set_config('a.b', $1, false) | B =it's $$ \\ $ | E 1 | S",
        "P s: SELECT set_config($1::text, $2, $3) | B s=role=clerk=f | E | B s=a.b=1=false | E | S \
         / B s=a.b=2=true | E | S",
        "P SELECT set_config('a.b', '1', false) | B >p | E 1 p | P SET a.b = 2 | B | E | E 1 p | S",
    ] {
        let mut client = after(&fixture, requests).await;
        let undisturbed = client.ask(show).await;
        assert!(undisturbed.ends_with("C SELECT 1 | Z I"), "{requests}: {undisturbed}");
        fixture.cut().await;
        assert_eq!(client.ask(show).await, undisturbed, "{requests}: {}", client.error);
    }
}

#[tokio::test]
async fn a_setting_that_changes_with_every_request_never_pins() {
    let fixture = ProxyFixture::new().await;
    let mut client = fixture.client().await;
    for user in 0..100 {
        let note = "x".repeat(1000);
        client.ask(&format!("Q RESET ROLE; SET a.note = '{note}{user}'; SET a.b = {user}")).await;
    }
    fixture.cut().await;
    client.play("> Q SHOW a.b\n< T | D 99 | C SHOW | Z I").await;
}

#[tokio::test]
async fn a_replay_starts_with_the_role_and_search_path_that_its_transaction_did() {
    let fixture = ProxyFixture::new().await;
    let schema = "
        CREATE ROLE ann; CREATE ROLE bob; CREATE SCHEMA a; CREATE SCHEMA b;
        CREATE TABLE a.w (who name DEFAULT current_user); CREATE TABLE b.w (LIKE a.w INCLUDING ALL);
        GRANT USAGE ON SCHEMA a, b TO PUBLIC; GRANT INSERT ON a.w TO ann; GRANT INSERT ON b.w TO bob";
    fixture.direct.run(schema).await;
    let insert = "Q INSERT INTO w DEFAULT VALUES";
    for fault in [Fault::CutBefore, Fault::CutAfter] {
        let requests = format!(
            "Q SET ROLE ann / Q SELECT set_config('search_path', 'a', false) / Q BEGIN / {insert} \
             / Q SET ROLE bob; SET search_path = b / {insert}"
        );
        let mut client = after(&fixture, &requests).await;
        let fault = fixture.relay.inject(Point::Commit, fault);
        client.play("> Q COMMIT\n< C COMMIT | Z I").await;
        assert_eq!(fault.fired(), 1);
        client.play(&format!("> {insert}\n< C INSERT 0 1 | Z I")).await;
    }
    let writers =
        async |table| fixture.direct.text(&format!("SELECT array_agg(who) FROM {table}")).await;
    assert_eq!(writers("a.w").await, "{ann,ann}");
    assert_eq!(writers("b.w").await, "{bob,bob,bob,bob}");
}

#[tokio::test]
async fn a_session_whose_role_is_gone_ends_and_never_runs_as_its_login() {
    let fixture = ProxyFixture::new().await;
    fixture.direct.run("CREATE ROLE dismissed").await;
    let mut client = after(&fixture, "Q SET ROLE dismissed").await;
    fixture.cut().await;
    fixture.direct.run("DROP ROLE dismissed").await;
    client.play(&format!("> Q INSERT INTO t VALUES (1)\n{ENDS}")).await;
    assert_eq!(fixture.direct.ids().await, "");
}

#[tokio::test]
async fn a_role_with_no_grants_has_its_commits_settled() {
    let fixture = ProxyFixture::new().await;
    let roles = "
        CREATE ROLE bare; CREATE ROLE gate LOGIN NOINHERIT IN ROLE bare; GRANT INSERT ON t TO bare;
        GRANT USAGE ON SCHEMA pgretry TO gate; GRANT ALL ON ALL TABLES IN SCHEMA pgretry TO gate";
    fixture.direct.run(roles).await;
    let switches = [
        ("gate", "SET ROLE bare"),
        ("gate", "SELECT set_config('role', 'bare', false)"),
        ("postgres", "SET SESSION AUTHORIZATION bare"),
    ];
    for (login, switch) in switches {
        let mut client = Client::log_in(fixture.proxy.address(), login, &fixture.database).await;
        client.ask(&format!("Q {switch}")).await;
        // The lock and the time rule out a replay, so the first marker must be accepted.
        client.ask("Q BEGIN; SELECT pg_advisory_xact_lock(1), clock_timestamp()").await;
        client.ask("Q INSERT INTO t VALUES (1)").await;
        let fault = fixture.relay.inject(Point::Commit, Fault::CutAfter);
        assert_eq!(client.ask("Q COMMIT").await, "C COMMIT | Z I", "{switch}: {}", client.error);
        assert_eq!(fault.fired(), 1);
        client.play("> Q SELECT current_user\n< T | D bare | C SELECT 1 | Z I").await;
    }
    assert_eq!(fixture.direct.ids().await, "1 1 1");
}

#[tokio::test]
async fn what_cannot_be_restored_pins() {
    let fixture = ProxyFixture::new().await;
    let schema = format!(
        "CREATE FUNCTION lead_on() RETURNS bool STABLE LANGUAGE sql AS 'SELECT pg_try_advisory_lock(1)';
         CREATE FUNCTION wordy() RETURNS void LANGUAGE plpgsql
             AS 'BEGIN /* {} */ PERFORM pg_advisory_lock(1); END';
         CREATE FUNCTION prepares() RETURNS void LANGUAGE plpgsql AS 'BEGIN PREPARE p AS SELECT; END'",
        "x".repeat(110_000)
    );
    fixture.direct.run(&schema).await;
    let too_many = (0..70).map(|n| format!("SET a.b{n} = '{}';", "x".repeat(1000)));
    let too_many = format!("Q {}", too_many.collect::<String>());
    let too_long = (0..5).map(|n| format!("P s{n}: SELECT -- {} | S", "x".repeat(4 << 20)));
    let too_long = too_long.collect::<Vec<_>>().join(" / ");
    let mut unpinned = Vec::new();
    for requests in [
        "Q BEGIN; SELECT pg_advisory_lock(1); ROLLBACK",
        "Q LISTEN c / Q BEGIN; UNLISTEN *; ROLLBACK",
        "Q LISTEN c / Q BEGIN; SAVEPOINT s; UNLISTEN *; ROLLBACK TO s; COMMIT",
        "Q CREATE TEMP TABLE x () / Q SELECT pg_advisory_unlock_all(); CLOSE ALL; UNLISTEN *",
        "Q SET search_path = pg_temp, public / Q CREATE TABLE x ()",
        "Q DECLARE c CURSOR WITH HOLD FOR SELECT 1",
        "Q SELECT set_config('a.b', random()::text, false)",
        "Q SELECT set_config('a.b', '1', false) FROM t",
        "Q UPDATE pg_settings SET setting = 123 WHERE name = 'work_mem'",
        "P SELECT set_config('a.b', $1, false) | B =x$pgretry$||$pgretry$y | E | S",
        "Q SET seed = 0.5",
        "Q SELECT setseed(0.5) / Q DISCARD ALL",
        "P DISCARD ALL | B | E | P SELECT pg_advisory_lock(1) | B | E | S",
        "Q SELECT pg_advisory_unlock_all(); SELECT pg_advisory_lock(1)",
        "Q SELECT pg_advisory_lock(1) / Q SELECT pg_advisory_unlock_all() FROM t",
        "Q SELECT lead_on()",
        "Q SELECT wordy()",
        "Q SELECT pg_catalog.pg_backend_pid()",
        "Q SELECT * FROM pg_stat_activity WHERE pid = pg_backend_pid()",
        "Q INSERT INTO t VALUES (pg_backend_pid())",
        "Q BEGIN; SELECT prepares(); ROLLBACK",
        &too_many,
        &too_long,
    ] {
        let mut client = after(&fixture, requests).await;
        fixture.cut().await;
        let replies = client.ask("Q SELECT 1").await;
        if replies != "E 08006 FATAL | closed" {
            unpinned.push(format!("{requests:.80}: {replies}"));
        }
    }
    assert_eq!(unpinned, [""; 0]);
}

#[tokio::test]
async fn a_setting_whose_value_is_not_sent_as_text_pins() {
    let fixture = ProxyFixture::new().await;
    let mut client = fixture.client().await;
    let as_integer = b"\0SELECT set_config('a.b', $1::text, false)\0\0\x01\0\0\0\x17";
    client.write(&message(b'P', as_integer)).await;
    client.play("> B =007 | E | S\n< 1 | 2 | D 7 | C SELECT 1 | Z I").await;
    fixture.cut().await;
    client.play(&format!("> Q SHOW a.b\n{ENDS}")).await;
}

#[tokio::test]
async fn a_routine_that_cannot_be_looked_up_pins() {
    let fixture = ProxyFixture::new().await;
    fixture
        .direct
        .run("CREATE FUNCTION f() RETURNS void LANGUAGE sql AS 'SELECT pg_advisory_lock(1)'")
        .await;
    fixture
        .direct
        .run("REVOKE SELECT ON pg_language FROM PUBLIC; CREATE ROLE blinkered LOGIN")
        .await;
    let mut client = Client::log_in(fixture.proxy.address(), "blinkered", &fixture.database).await;
    client.play("> Q SELECT f()\n< T | D | C SELECT 1 | Z I").await;
    fixture.cut().await;
    client.play(&format!("> Q SELECT 1\n{ENDS}")).await;
}

#[tokio::test]
async fn a_comment_says_what_a_routines_source_does_not_show() {
    let fixture = ProxyFixture::new().await;
    let schema = "
        CREATE LANGUAGE foreign_tongue HANDLER plpgsql_call_handler;
        CREATE FUNCTION opaque() RETURNS void LANGUAGE foreign_tongue AS 'BEGIN END';
        CREATE FUNCTION vouched() RETURNS void LANGUAGE foreign_tongue AS 'BEGIN END';
        CREATE FUNCTION holds() RETURNS void LANGUAGE sql AS '';
        CREATE FUNCTION mails() RETURNS void LANGUAGE sql AS '';
        COMMENT ON FUNCTION vouched IS 'Only reads. pgretry:plain';
        COMMENT ON FUNCTION holds IS 'pgretry:pins';
        COMMENT ON FUNCTION mails IS 'pgretry:external'";
    fixture.direct.run(schema).await;
    let replayed = "> Q COMMIT\n< C COMMIT | Z I";
    let not_replayed = &format!("> Q COMMIT\n< E 40001 | Z I\n{GOES_ON}");
    for (name, script) in
        [("opaque", ENDS), ("holds", ENDS), ("vouched", replayed), ("mails", not_replayed)]
    {
        let mut client = after(&fixture, &format!("Q BEGIN; SELECT {name}()")).await;
        fixture.cut().await;
        client.play(script).await;
    }
}

#[tokio::test]
async fn an_operators_kill_reaches_a_session_that_is_idle() {
    let fixture = ProxyFixture::new().await;
    for requests in ["Q SELECT 1", "Q BEGIN; INSERT INTO t VALUES (1)"] {
        let mut client = after(&fixture, requests).await;
        fixture.direct.run(&format!("SELECT pg_terminate_backend({})", client.process_id())).await;
        client.play("< E 57P01 FATAL | closed").await;
    }
}

#[tokio::test]
async fn a_rollback_to_a_savepoint_that_is_no_longer_on_record_pins() {
    let fixture = ProxyFixture::new().await;
    let deep = "SAVEPOINT deep; ".repeat(300);
    let requests = format!("Q BEGIN; SAVEPOINT s; SET a.b = 1; {deep} ROLLBACK TO s; COMMIT");
    let mut client = after(&fixture, &requests).await;
    fixture.cut().await;
    client.play(&format!("> Q SELECT 1\n{ENDS}")).await;
}

#[tokio::test]
async fn releasing_everything_unpins() {
    let fixture = ProxyFixture::new().await;
    let pins =
        "Q SELECT pg_advisory_lock(1) / Q LISTEN c / Q DECLARE c CURSOR WITH HOLD FOR SELECT";
    let reset = "Q SELECT pg_advisory_unlock_all(); CLOSE ALL; UNLISTEN *; RESET ALL;";
    for requests in [
        &format!("{pins} / Q SELECT set_config('a.b', version(), false) / Q DISCARD ALL"),
        &format!("{pins} / {reset}"),
        "Q CREATE TEMP TABLE x () / P DISCARD TEMP | B | E | S",
        "Q BEGIN; LISTEN c; CREATE TEMP TABLE x (); ROLLBACK",
    ] {
        let mut client = after(&fixture, requests).await;
        fixture.cut().await;
        client.play(GOES_ON).await;
    }
}

#[tokio::test]
async fn a_leader_has_its_conflicts_retried_and_learns_at_once_that_its_lock_is_lost() {
    let fixture = ProxyFixture::new().await;
    fixture.direct.run(CLASH).await;
    let mut client = after(&fixture, "Q SELECT pg_advisory_lock(1)").await;
    client.play("> Q INSERT INTO t VALUES (clash())\n< C INSERT 0 1 | Z I").await;
    fixture.cut().await;
    client.play(ENDS).await;
}

#[tokio::test]
async fn a_lock_is_not_released_twice() {
    let fixture = ProxyFixture::new().await;
    fixture.direct.run(CLASH).await;
    let mut client = after(&fixture, "Q SELECT pg_advisory_lock(7), pg_advisory_lock(7)").await;
    client.ask("Q BEGIN; SELECT pg_advisory_unlock(7)").await;
    let replies = client.ask("Q SELECT clash()").await;
    assert_eq!(fixture.direct.count("pg_locks WHERE locktype = 'advisory' AND objid = 7").await, 1);
    assert_eq!(replies, "T | E 40001 | Z E");
}

#[tokio::test]
async fn a_replay_never_stores_a_sequence_value_that_the_failed_attempt_drew() {
    let fixture = ProxyFixture::new().await;
    fixture.direct.run(&format!("{CLASH}; CREATE SEQUENCE s START 100")).await;
    let mut client = after(&fixture, "Q SELECT nextval('s')").await;
    let replies = client.ask("Q INSERT INTO t VALUES (lastval() + clash())").await;
    assert_eq!((&*fixture.direct.ids().await, &*replies), ("", "E 40001 | Z I"));
}

#[tokio::test]
async fn an_effect_that_no_rollback_undoes_is_not_repeated() {
    let fixture = ProxyFixture::new().await;
    fixture.direct.run(CLASH).await;
    let slot = "pg_create_physical_replication_slot('made_once')";
    let mut client = fixture.client().await;
    assert_eq!(client.ask(&format!("Q SELECT {slot}, clash()")).await, "T | E 40001 | Z I");
    fixture.direct.run("SELECT pg_drop_replication_slot('made_once')").await;
}

#[tokio::test]
async fn a_statement_whose_types_have_changed_is_not_run_as_if_they_had_not() {
    let fixture = ProxyFixture::new().await;
    let requests = "P rows: TABLE t | B rows | D | E | P adds: INSERT INTO t VALUES ($1) | D Sadds \
        | P same: SELECT 1 | D Ssame | S";
    let mut client = after(&fixture, requests).await;
    fixture.direct.run("ALTER TABLE t ALTER id TYPE real; INSERT INTO t VALUES (1.5)").await;
    fixture.cut().await;
    let script = "
        > B rows | E | S | B adds=1 | E | S | B same | E | S
        < E 26000 | Z I | E 26000 | Z I | 2 | D 1 | C SELECT 1 | Z I
        > Q DEALLOCATE rows | P rows: TABLE t | B rows | E | S
        < C DEALLOCATE | Z I | 1 | 2 | D 1.5 | C SELECT 1 | Z I";
    client.play(script).await;
}

#[tokio::test]
async fn a_statement_that_cannot_be_prepared_at_the_reconnect_is_kept() {
    let fixture = ProxyFixture::new().await;
    fixture.direct.run("CREATE SCHEMA a; CREATE TABLE a.w AS SELECT 5").await;
    let requests = "Q BEGIN; SET LOCAL search_path = a; PREPARE q AS TABLE w \
        / P s: TABLE w | D Ss | P unused: TABLE w | S / Q COMMIT";
    let mut client = after(&fixture, requests).await;
    fixture.cut().await;
    let script = "
        > B s | E | S | Q SET search_path = a | B s | E | B s | E | S
        < E 42P01 | Z I | C SET | Z I | 2 | D 5 | C SELECT 1 | 2 | D 5 | C SELECT 1 | Z I
        > Q EXECUTE q | P DEALLOCATE unused | B | E | S
        < T | D 5 | C SELECT 1 | Z I | 1 | 2 | C DEALLOCATE | Z I";
    // PostgreSQL 18 reports the search path.
    let set = match fixture.direct.major_version().await {
        ..18 => "C SET",
        _ => "C SET | S search_path a",
    };
    client.play(&script.replace("C SET", set)).await;
}

#[tokio::test]
async fn a_request_that_waits_in_the_proxy_can_be_cancelled() {
    let fixture = ProxyFixture::new().await;
    let mut client = fixture.client().await;
    for request in ["Q INSERT INTO t VALUES (1)", "P INSERT INTO t VALUES (1) | B | E | S"] {
        let question = Point::statement("pg_listening_channels");
        let slow = fixture.relay.inject(question, Fault::Delay(std::time::Duration::from_secs(2)));
        client.ask("Q LISTEN c").await;
        slow.wait().await;
        client.send(request).await;
        client.cancel().await;
        client.play("< E 57014 | Z I").await;
    }
    assert_eq!(fixture.direct.ids().await, "");
}

#[tokio::test]
async fn a_cancel_waits_for_a_commit_in_doubt_to_be_settled() {
    let fixture = ProxyFixture::new().await;
    for (fault, answer) in
        [(Fault::CutBefore, "E 57014 | Z I"), (Fault::CutAfter, "C COMMIT | Z I")]
    {
        let mut client = after(&fixture, "Q BEGIN; INSERT INTO t VALUES (1)").await;
        let refused =
            fixture.relay.inject_with(Plan::new(Point::Connect, Fault::CutBefore).always());
        fixture.relay.inject(Point::Commit, fault);
        client.send("Q COMMIT").await;
        wait_until("a try to settle it", async || refused.fired() > 0).await.unwrap();
        client.cancel().await;
        refused.cancel();
        assert_eq!(client.until_ready().await, answer);
        client.play(GOES_ON).await;
    }
    assert_eq!(fixture.direct.ids().await, "1");
}

#[tokio::test]
async fn a_replay_that_is_catching_up_can_be_cancelled_or_killed() {
    let fixture = ProxyFixture::new().await;
    for is_killed in [false, true] {
        let mut client = after(&fixture, "Q BEGIN; INSERT INTO t VALUES (1)").await;
        fixture.cut().await;
        let mut blocker = fixture.direct_client().await;
        blocker.ask("Q BEGIN; LOCK t").await;
        client.send("Q COMMIT").await;
        let blocked = "wait_event = 'relation'";
        fixture.direct.until_sessions(blocked, 1).await;
        if is_killed {
            let ours = "pg_stat_activity WHERE datname = current_database()";
            fixture.direct.terminate(&format!("{ours} AND {blocked}")).await;
            drop(blocker);
            client.play("< E 57P01 FATAL | closed").await;
        } else {
            client.cancel().await;
            client.play(&format!("< E 57014 | Z I\n{GOES_ON}")).await;
        }
    }
    assert_eq!(fixture.direct.ids().await, "");
}

#[tokio::test]
async fn a_failed_write_does_not_drop_what_a_client_sent_before_it_hung_up() {
    let fixture = ProxyFixture::new().await;
    let mut client = fixture.client().await;
    client.send("Q INSERT INTO t VALUES (1/0) | Q INSERT INTO t VALUES (2)").await;
    client.stream.shutdown().await.unwrap();
    client.play("< E 22012 | Z I | C INSERT 0 1 | Z I | closed").await;
}

#[tokio::test]
async fn a_replay_that_waits_for_a_lock_ends_with_the_retry_window() {
    let policy = Policy::builder().retry_window(Duration::from_millis(500)).build().unwrap();
    let fixture = ProxyFixture::with(|config| Config { policy, ..config }).await;
    fixture.direct.run(CLASH).await;
    let mut client = after(&fixture, "Q LISTEN pinned / Q BEGIN; LOCK t").await;
    let mut other = fixture.direct_client().await;
    other.send("Q BEGIN; LOCK t").await;
    fixture.direct.until_sessions("wait_event = 'relation'", 1).await;
    client.play("> Q SELECT clash()\n< T | E 40001 | Z E\n> Q ROLLBACK\n< C ROLLBACK | Z I").await;
    client.play(GOES_ON).await;
}

#[tokio::test]
async fn looking_at_its_own_row_of_a_view_does_not_pin_a_session() {
    let fixture = ProxyFixture::new().await;
    let requests = "Q SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid() \
        / Q SELECT pid FROM pg_stat_activity WHERE pid <> pg_catalog.pg_backend_pid()";
    let mut client = after(&fixture, requests).await;
    fixture.cut().await;
    client.play(GOES_ON).await;
}
