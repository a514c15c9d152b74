use pgretry::Engine;
use pgretry_lab::{Fault, Point, ServerError, Yugabyte, with_addr};
use pgretry_proxy::Config;
use pgretry_testkit::{Queries, shared_cluster};

use super::{COMMITTED, INSERT, Stage, UNKNOWN, lose_reply};
use crate::fixture::{Observations, config};
use crate::pgbench::pgbench;

async fn start(sql: &str, change: impl FnOnce(Config) -> Config) -> (Yugabyte, Stage) {
    let server = Yugabyte::start(shared_cluster().await).await.unwrap();
    let config = change(config([server.relay().addr()]));
    let stage = Stage::new(Engine::Yugabyte, &server.direct_url(), sql, config).await;
    (server, stage)
}

fn conflict() -> Fault {
    Fault::ErrorAfter(ServerError::new("40001", "Restart read required"))
}

#[tokio::test]
async fn a_write_to_one_row_goes_alone_and_its_lost_reply_is_unknown() {
    let (server, stage) = start("", |config| config).await;
    let (relay, mut client) = (server.relay(), stage.client().await);
    let extended = "P INSERT INTO t VALUES (1) | B | E | S";
    for request in [INSERT, extended] {
        relay.record();
        let trips = relay.round_trips();
        client.ask(request).await;
        assert_eq!(relay.statements(), ["INSERT INTO t VALUES (1)"]);
        assert_eq!(relay.round_trips() - trips, 1);
    }
    for request in [INSERT, extended] {
        let reply = lose_reply(&mut client, relay, "INSERT INTO t", request).await;
        assert!(reply.ends_with(UNKNOWN), "{reply}");
    }
    assert_eq!((stage.direct.count("t").await, stage.unprotected("single_row")), (4, 4));

    let refusal = ServerError::new("40001", "Restart read required");
    let refused = relay.inject(Point::statement("INSERT INTO t"), Fault::Error(refusal));
    assert_eq!(client.ask(INSERT).await, "C INSERT 0 1 | Z I");
    assert_eq!((refused.fired(), stage.direct.count("t").await), (1, 5));
}

#[tokio::test]
async fn other_autocommit_writes_are_settled_and_a_flag_adds_those_to_one_row() {
    for (protect_single_row, request, rows) in [
        (false, "Q INSERT INTO t VALUES (1), (2)", 2),
        (false, "Q INSERT INTO t VALUES (1); INSERT INTO t VALUES (2)", 2),
        (false, "P INSERT INTO t VALUES (1) | B | E | B | E | S", 2),
        (true, INSERT, 1),
    ] {
        let (server, stage) = start("", |config| Config { protect_single_row, ..config }).await;
        let mut client = stage.client().await;

        let reply =
            lose_reply(&mut client, server.relay(), "'pgretry_token_expired'", request).await;

        assert!(reply.contains("C INSERT") && !reply.contains("E 0"), "{request}: {reply}");
        assert_eq!(stage.direct.count("t").await, rows);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn work_goes_through_a_pooler_that_answers_close_early() {
    let (server, stage) = start("", |config| Config { protect_single_row: true, ..config }).await;
    server.act_as_connection_manager();
    let url = with_addr(&server.url(), stage.proxy.address());
    for mode in ["extended", "prepared"] {
        let told = pgbench(&url, &format!("-t10 -M {mode}"), Some(crate::pgbench::INSERT)).await;
        assert_eq!(told.done, 10);
    }
    // The guard of this replay is a statement of the proxy's own, which it closes.
    let read = "P SELECT count(*) FROM t | B | E | S";
    let reply =
        lose_reply(&mut stage.client().await, server.relay(), "count(*) FROM t", read).await;
    assert_eq!(reply, "1 | 2 | D 20 | C SELECT 1 | Z I");
}

#[tokio::test]
async fn a_replayed_read_is_not_sent_to_a_follower() {
    const READ: &str = "SELECT yb_lab.is_follower_read()";
    let (server, stage) = start("", |config| config).await;
    let (at_login, _) = stage.client_with("options\0-c yb_read_from_followers=on").await;
    let mut by_set = stage.client().await;
    by_set.ask("Q SET yb_read_from_followers = true").await;
    for mut client in [at_login, by_set] {
        for request in [format!("Q {READ}"), format!("P {READ} | B | E | S")] {
            let reply = lose_reply(&mut client, server.relay(), READ, &request).await;
            assert!(reply.contains("D f |"), "{request}: {reply}");
        }
        let asked_for = client.ask(&format!("Q BEGIN READ ONLY; {READ}; COMMIT")).await;
        assert!(asked_for.contains("D t |"), "{asked_for}");
    }

    server.relay().record();
    lose_reply(&mut stage.client().await, server.relay(), READ, &format!("Q {READ}")).await;
    assert!(server.relay().statements().iter().any(|sql| sql == "BEGIN READ ONLY"));
}

/// The stand-in rolls DDL back, so the sequence stands for what YugabyteDB would keep.
#[tokio::test]
async fn ddl_in_a_block_a_routine_or_a_trigger_is_run_once() {
    let sql = "CREATE SEQUENCE runs; CREATE TABLE x (); CREATE TABLE log (a int);
        CREATE FUNCTION make() RETURNS void LANGUAGE plpgsql
        AS $$ BEGIN PERFORM nextval('runs'); CREATE TABLE y (); END $$;
        CREATE FUNCTION on_log() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN PERFORM nextval('runs'); TRUNCATE x; RETURN NULL; END $$;
        CREATE TRIGGER on_log AFTER INSERT ON log EXECUTE FUNCTION on_log()";
    let (server, stage) = start(sql, |config| config).await;
    let mut runs = 0;
    for sql in [
        "DO $$ BEGIN PERFORM nextval('runs'); TRUNCATE x; END $$",
        "SELECT make()",
        "INSERT INTO log VALUES (1)",
    ] {
        for fault in [Fault::CutAfter, conflict()] {
            let is_cut = fault == Fault::CutAfter;
            let mut client = stage.client().await;
            client.ask("Q BEGIN").await;
            let hit = server.relay().inject(Point::statement(sql), fault);

            let reply = client.ask(&format!("Q {sql}")).await;

            runs += 1;
            let drawn = "SELECT last_value FROM pg_sequences WHERE sequencename = 'runs'";
            assert_eq!((hit.fired(), stage.direct.number(drawn).await), (1, runs), "{sql}");
            assert!(reply.starts_with(if is_cut { "E 08007" } else { "E " }), "{sql}: {reply}");
        }
    }
}

#[tokio::test]
async fn writes_without_a_transaction_are_not_replayed() {
    const NAME: &str = "yb_disable_transactional_writes";
    let (server, stage) = start("", |config| config).await;
    let (on, local) = (format!("Q SET {NAME} = on"), format!("Q BEGIN; SET LOCAL {NAME} = true"));
    let (reset, off) = (format!("Q RESET {NAME}"), format!("Q SET {NAME} TO off"));
    let in_block = format!("Q BEGIN; SET {NAME} = on; INSERT INTO t VALUES (2); COMMIT");
    for (at_login, requests, is_replayed) in [
        ("on", vec!["Q BEGIN"], false),
        ("off", vec![&on, "Q BEGIN"], false),
        ("off", vec![&local], false),
        ("off", vec![&in_block, "Q SET timezone = 'UTC'", "Q BEGIN"], false),
        ("off", vec![&on, &reset, "Q BEGIN"], true),
        ("on", vec![&off, "Q BEGIN"], true),
    ] {
        let (mut client, _) = stage.client_with(&format!("options\0-c {NAME}={at_login}")).await;
        for request in &requests {
            client.ask(request).await;
        }

        let reply = lose_reply(&mut client, server.relay(), "VALUES (1)", INSERT).await;

        let wanted = if is_replayed { "C INSERT 0 1" } else { "E 08007" };
        assert!(reply.starts_with(wanted), "{at_login}, {requests:?}: {reply}");
    }
}

#[tokio::test]
async fn a_late_commit_does_not_overwrite_its_fence_in_upsert_mode() {
    let (server, stage) = start("", |config| config).await;
    server.honour_upsert_mode("pgretry.commit_ledger", "token").await.unwrap();
    let mut client = stage.client().await;
    for request in ["Q SET yb_enable_upsert_mode = on", "Q BEGIN", INSERT] {
        client.ask(request).await;
    }
    let late = server.relay().inject(Point::Commit, Fault::DeliverLate);

    assert_eq!(client.ask("Q COMMIT").await, COMMITTED);

    late.release().await;
    assert_eq!((late.late_errors(), &*stage.direct.ids().await), (vec!["23505".to_owned()], "1"));
    assert!(client.ask("Q SHOW yb_enable_upsert_mode").await.contains("D on"));
}

#[tokio::test]
async fn a_serial_id_is_kept_after_a_conflict_and_on_a_new_connection() {
    let (server, stage) = start("CREATE TABLE ids (id serial PRIMARY KEY, v int)", |it| it).await;
    let refusal = Fault::Error(ServerError::new("40001", "Restart read required"));
    for fault in [refusal, Fault::CutBefore] {
        let hit = server.relay().inject(Point::Commit, fault);
        assert_eq!(stage.commit_id_after(async {}).await, COMMITTED);
        assert_eq!(hit.fired(), 1);
    }
}

#[tokio::test]
async fn a_smart_driver_is_noticed() {
    let (_server, stage) = start("", |config| config).await;
    let reply = stage.client().await.ask("P select * from yb_servers() | B | E | S").await;
    assert!(reply.contains("C SELECT 1"), "{reply}");
    assert_eq!(stage.unprotected("smart_driver"), 1);
}

#[tokio::test]
async fn the_marker_sets_the_role_only_for_a_session_that_has() {
    let (server, stage) = start("", |config| config).await;
    let role = format!("{}_tenant", stage.database);
    stage.direct.run(&format!("CREATE ROLE {role}; GRANT INSERT ON t TO {role}")).await;
    for (begin, switches) in
        [("BEGIN".to_owned(), false), (format!("BEGIN; SET ROLE {role}"), true)]
    {
        let mut client = stage.client().await;
        server.relay().record();
        client.ask(&format!("Q {begin}; INSERT INTO t VALUES (1)")).await;
        assert_eq!(client.ask("Q COMMIT").await, COMMITTED);
        let sent = server.relay().statements();
        assert_eq!(sent.iter().any(|sql| sql.contains("set_config('role'")), switches);
    }
    assert_eq!(stage.direct.count("pgretry.commit_ledger").await, 2);
}

#[tokio::test]
async fn the_routines_for_keys_work() {
    const CLAIM: &str = "Q SELECT concat_ws(' ', state, result) FROM pgretry.claim_key('k')";
    let (server, stage) = start("", |config| config).await;
    let mut client = stage.client().await;
    client.ask("Q BEGIN").await;
    assert!(client.ask(CLAIM).await.contains("D claimed"));
    client.ask("Q INSERT INTO t VALUES (7); SELECT pgretry.store_result('k', '7')").await;
    let lost = server.relay().inject(Point::Commit, Fault::CutBefore);

    assert_eq!(client.ask("Q COMMIT").await, COMMITTED);

    assert!(client.ask(CLAIM).await.contains("D replayed 7"));
    assert!(client.ask("Q SELECT result FROM pgretry.look_up_key('k')").await.contains("D 7"));
    assert_eq!((lost.fired(), &*stage.direct.ids().await), (1, "7"));
    assert_eq!(server.xid_calls().unwrap(), 0);
}
