use std::time::{Duration, Instant};

use futures_util::future::join_all;
use pgretry::{Engine, Witness};
use pgretry_lab::{Fault, Pgd, Plan, Point, Relay, with_addr};
use pgretry_proxy::Config;
use pgretry_testkit::{Queries, shared_cluster};

use super::{COMMITTED, INSERT, Stage, UNKNOWN};
use crate::client::Client;
use crate::fixture::{Observations, config};
use crate::pgbench::pgbench;

async fn start(scope: &str, sql: &str, change: impl FnOnce(Config) -> Config) -> (Pgd, Stage) {
    let pgd = Pgd::start(shared_cluster().await).await.unwrap();
    pgd.act_as_connection_manager();
    let nodes = [0, 1].map(|node| pgd.relay(node).addr());
    let config = change(Config { commit_scope: Some(scope.to_owned()), ..config(nodes) });
    let stage = Stage::new(Engine::Pgd, &pgd.direct_url(), sql, config).await;
    (pgd, stage)
}

fn with_ledger(config: Config) -> Config {
    Config { witness: Witness::Ledger, quorum_commit: true, ..config }
}

/// Gives the reply to COMMIT, and all replies before it.
async fn commit(client: &mut Client, requests: &[&str]) -> (String, String) {
    let mut replies = client.ask("Q BEGIN").await;
    for request in requests {
        replies += &client.ask(request).await;
    }
    (client.ask("Q COMMIT").await, replies)
}

#[tokio::test]
async fn the_commit_scope_gets_through_connection_manager_or_the_login_is_refused() {
    let (_pgd, stage) = start("majority protect", "", |config| config).await;
    let (mut client, _) = stage.client_with("options\0-c work_mem=7MB").await;
    let reply = client.ask("Q SHOW bdr.commit_scope; SHOW work_mem").await;
    assert!(reply.contains("D majority protect") && reply.contains("D 7MB"), "{reply}");

    // Without the gateway, a parameter of the client's own overrides `options`.
    let pgd = Pgd::start(shared_cluster().await).await.unwrap();
    let config = Config { commit_scope: Some(Pgd::CAMO.into()), ..config([pgd.relay(0).addr()]) };
    let stage = Stage::new(Engine::Pgd, &pgd.direct_url(), "", config).await;
    let (client, greeting) = stage.client_with("bdr.commit_scope\0local").await;
    assert!(
        greeting.contains("FATAL") && client.error.contains("commit scope"),
        "{}",
        client.error
    );
}

#[tokio::test]
async fn a_commit_outside_quorum_commit_gets_no_marker() {
    let (_pgd, stage) = start(Pgd::QUORUM, "", with_ledger).await;
    let mut client = stage.client().await;
    for first in ["Q SELECT 1", "Q SET LOCAL bdr.commit_scope = 'local'", "Q CREATE TABLE x ()"] {
        assert_eq!(commit(&mut client, &[first, INSERT]).await.0, COMMITTED);
        assert_eq!(stage.direct.count("pgretry.commit_ledger").await, 1, "{first}");
    }
    assert_eq!((stage.direct.count("t").await, stage.unprotected("no_witness")), (3, 2));
}

#[tokio::test]
async fn camo_is_asked_about_the_announced_id_which_a_client_sees_only_without_replays() {
    for replay in [true, false] {
        let (pgd, stage) = start(Pgd::CAMO, "", |config| Config { replay, ..config }).await;
        let mut client = stage.client().await;
        pgd.relay(0).record();
        let lost = pgd.relay(0).inject(Point::Commit, Fault::CutAfter);

        let (reply, before) = commit(&mut client, &[INSERT]).await;

        assert_eq!((&*reply, lost.fired(), &*stage.direct.ids().await), (COMMITTED, 1, "1"));
        assert_eq!(before.contains("S transaction_id"), !replay, "{before}");
        assert!(!pgd.relay(0).statements().iter().any(|sql| sql.contains("txid_current()")));
    }
}

#[tokio::test]
async fn an_earlier_transactions_id_settles_nothing() {
    let sql = "CREATE FUNCTION f() RETURNS int VOLATILE LANGUAGE sql AS 'SELECT 1'";
    let (pgd, stage) = start(Pgd::CAMO, sql, |config| config).await;
    let mut client = stage.client().await;
    commit(&mut client, &[INSERT]).await;
    let lost = pgd.relay(0).inject(Point::Commit, Fault::CutBefore);

    // It has no id, so PGD announces none.
    let (reply, _) = commit(&mut client, &["Q SELECT f()"]).await;

    assert_eq!((&*reply, lost.fired()), (UNKNOWN, 1));
}

#[tokio::test]
async fn after_ddl_the_partners_aborted_is_not_believed() {
    let sql = "CREATE TABLE log (a int); CREATE FUNCTION on_log() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN CREATE TABLE y (); RETURN NULL; END $$;
        CREATE TRIGGER on_log AFTER INSERT ON log EXECUTE FUNCTION on_log()";
    let (pgd, stage) = start(Pgd::CAMO, sql, |config| config).await;
    // Only the partner is left to answer.
    let mute = Plan::new(Point::statement("transaction_status("), Fault::CutBefore);
    pgd.relay(0).inject_with(mute.always());
    let mut client = stage.client().await;
    assert_eq!(commit(&mut client, &["Q CREATE TABLE x ()"]).await.0, COMMITTED);
    assert_eq!(stage.unprotected("no_witness"), 1);

    let patience = pgretry::Policy::builder().resolution_timeout(Duration::from_secs(1));
    let nodes = [0, 1].map(|node| pgd.relay(node).addr());
    let config = Config { commit_scope: Some(Pgd::CAMO.into()), ..config(nodes) };
    let proxy = crate::fixture::start(Config { policy: patience.build().unwrap(), ..config }).await;
    let mut client = Client::log_in(proxy.address(), "postgres", &stage.database).await;
    let lost = pgd.relay(0).inject(Point::Commit, Fault::CutAfter);

    let (reply, _) = commit(&mut client, &[INSERT, "Q INSERT INTO log VALUES (1)"]).await;

    assert_eq!((&*reply, lost.fired(), &*stage.direct.ids().await), (UNKNOWN, 1, "1"));
}

#[tokio::test]
async fn a_commit_is_refused_while_the_partner_is_not_ready_unless_that_is_allowed() {
    for allow_degraded_camo in [false, true] {
        let change = |config| Config { allow_degraded_camo, ..config };
        let (pgd, stage) = start(Pgd::CAMO_DEGRADE, "", change).await;
        pgd.set_partner_ready(false).await.unwrap();
        let mut client = stage.client().await;

        let (reply, _) = commit(&mut client, &[INSERT]).await;

        let wanted = if allow_degraded_camo { (COMMITTED, 1) } else { ("E 55000 | Z I", 0) };
        assert_eq!((&*reply, stage.direct.count("t").await), wanted, "{}", client.error);
        assert_eq!(commit(&mut client, &["Q TABLE t"]).await.0, COMMITTED);
        pgd.set_partner_ready(true).await.unwrap();
        assert_eq!(commit(&mut client, &[INSERT]).await.0, COMMITTED);
    }
}

#[tokio::test]
async fn sixteen_commits_check_the_partner_at_once() {
    let (pgd, stage) = start(Pgd::CAMO, "", |config| config).await;
    let mut clients = join_all((0..16).map(|_| stage.client())).await;
    pgd.set_partner_check_time(Duration::from_secs(3600)).await.unwrap();
    let release = async {
        let checking = "state = 'active' AND query ~ 'is_camo_partner_ready[(]'";
        stage.direct.until_sessions(checking, 16).await;
        pgd.set_partner_check_time(Duration::ZERO).await.unwrap();
    };

    let commits = join_all(clients.iter_mut().map(|client| commit(client, &[INSERT])));
    let (replies, ()) = tokio::join!(commits, release);

    assert!(replies.iter().all(|(reply, _)| reply == COMMITTED), "{replies:?}");
    assert_eq!(stage.direct.count("t").await, 16);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a measurement"]
async fn commits_a_second_with_a_partner_check_of_20_ms() {
    let (pgd, stage) = start(Pgd::CAMO, "", |config| config).await;
    pgd.set_partner_check_time(Duration::from_millis(20)).await.unwrap();
    let url = with_addr(&pgd.url(0), stage.proxy.address());
    for clients in [1, 16] {
        let (flags, began) = (format!("-c{clients} -T10"), Instant::now());
        let told = pgbench(&url, &flags, Some("BEGIN;\nINSERT INTO t VALUES (1);\nEND;")).await;
        println!("{clients} clients: {:.0}", told.done as f64 / began.elapsed().as_secs_f64());
        assert_eq!(told.failed, 0);
    }
}

#[tokio::test]
async fn an_id_is_kept_on_its_own_node_and_a_snowflake_id_on_any() {
    let sql = "CREATE TABLE ids (id bigserial PRIMARY KEY, v int)";
    for (kind, on_partner) in [("snowflakeid", COMMITTED), ("galloc", "E 40001 | Z I")] {
        let (pgd, stage) = start(Pgd::CAMO, sql, |config| config).await;
        stage
            .direct
            .run(&format!("SELECT bdr.alter_sequence_set_kind('ids_id_seq', '{kind}')"))
            .await;
        let blip = async {
            pgd.relay(0).cut_all();
            stage.until_alone().await;
        };
        assert_eq!(stage.commit_id_after(blip).await, COMMITTED, "{kind}");
        let failure = async { pgd.relay(0).set_down(true) };
        assert_eq!(stage.commit_id_after(failure).await, on_partner, "{kind}");
    }
}

#[tokio::test]
async fn another_node_behind_the_same_address_is_read_anew() {
    let pgd = Pgd::start(shared_cluster().await).await.unwrap();
    pgd.set_default_scope(Some(Pgd::QUORUM)).await.unwrap();
    let address = Relay::start(&pgd.url(0)).await.unwrap();
    let config = with_ledger(Config { replay: false, ..config([address.addr()]) });
    let stage = Stage::new(Engine::Pgd, &pgd.direct_url(), "", config).await;
    let write = "P INSERT INTO t VALUES (1) | B | E | S";
    stage.client().await.ask(write).await;
    // On the other node the ledger has another OID.
    let copy = "ALTER TABLE pgretry.commit_ledger RENAME TO old;
        CREATE TABLE pgretry.commit_ledger (LIKE pgretry.old INCLUDING ALL); DROP TABLE pgretry.old";
    stage.direct.run(copy).await;
    address.lead_to(&pgd.url(1)).unwrap();
    address.cut_all();

    assert_eq!(stage.client().await.ask(write).await, "1 | 2 | C INSERT 0 1 | Z I");

    assert_eq!(stage.direct.count("pgretry.commit_ledger").await, 1);
}
