use pgretry_lab::{Cluster, Pgd, Relay, Replication, Yugabyte, wait_until};
use serde_json::{Value, json};

use crate::support::{Database, pgretry, run, shared_cluster};

/// The levels of the first node's findings on `topic`. Checks that all faults have a remedy.
fn levels(report: &Value, topic: &str) -> Value {
    let findings = report["nodes"][0]["findings"].as_array().unwrap();
    for finding in findings {
        assert_eq!(finding["level"] == "ok", finding["remedy"].is_null(), "{finding}");
    }
    findings.iter().filter(|f| f["topic"] == topic).map(|f| f["level"].clone()).collect()
}

async fn examine(database: &Database, options: &str) -> Value {
    run(database.pgretry(&["doctor", "--json"]).env("PGOPTIONS", options)).await.json()
}

#[tokio::test]
async fn it_names_the_witness_and_changes_nothing() {
    let database = Database::new().await;
    let ran = run(&mut database.pgretry(&["doctor"])).await.exits(0);
    ran.says("postgresql")
        .says("accepts writes")
        .says("xid: ")
        .says("Remedy: run `pgretry ledger install`");
    run(&mut database.pgretry(&["doctor", "--witness", "ledger"]))
        .await
        .exits(1)
        .says("cannot be used");
    assert_eq!(database.count("pg_namespace WHERE nspname = 'pgretry'").await, 0);

    run(&mut database.pgretry(&["ledger", "install"])).await.exits(0);
    database.add_expired_tokens(10_000).await;
    let relay = Relay::start(&database.url).await.unwrap();
    relay.record();
    let report =
        run(&mut pgretry(&["doctor", "--json", "--url", &relay.url()])).await.exits(0).json();
    let node = &report["nodes"][0];
    let facts = json!([node["witness"], node["role"], node["tables_version"], node["backlog"]]);
    assert_eq!(facts, json!(["ledger", "postgres", 2, 10_000]));
    assert_eq!(levels(&report, "ledger"), json!(["warning"]));
    let sent = relay.statements();
    let reads = |sql: &String| {
        let mut statements = sql.split(';').map(str::trim_start);
        let sql = statements.find(|sql| !sql.starts_with("SET LOCAL")).unwrap_or("SELECT");
        ["SELECT", "WITH t AS (SELECT", "WITH RECURSIVE marked", "BEGIN", "ROLLBACK"]
            .iter()
            .any(|word| sql.starts_with(word))
    };
    assert!(!sent.is_empty() && sent.iter().all(reads), "{sent:#?}");
}

#[tokio::test]
async fn a_stopped_server_is_named_with_advice_that_fits() {
    let cluster = Cluster::start().await.unwrap();
    cluster.stop().await.unwrap();
    let url = format!("postgres://app:hunter2@{}/postgres", cluster.addr());
    let ran = run(&mut pgretry(&["doctor", "--url", &url])).await.exits(1);
    ran.says(&format!("could not connect to {}: ", cluster.addr()))
        .says("check that the server is running")
        .hides("not retried")
        .hides("primary")
        .hides("hunter2");
}

#[tokio::test]
async fn a_server_that_answers_is_not_said_to_be_down() {
    let url = shared_cluster().await.url();
    for (setting, advice) in
        [("dbname=missing", "the database and"), ("sslmode=require", "check sslmode")]
    {
        let ran = run(&mut pgretry(&["doctor", "--url", &format!("{url}?{setting}")])).await;
        ran.exits(1).says("could not connect to").says(advice).hides("is running");
    }
}

#[tokio::test]
async fn each_timeout_is_judged_by_its_setting() {
    let database = Database::new().await;
    assert_eq!(
        levels(&examine(&database, "").await, "timeouts"),
        json!(["warning", "warning", "warning"])
    );
    let report =
        examine(&database, "-c idle_in_transaction_session_timeout=30s -c tcp_keepalives_idle=60")
            .await;
    assert_eq!(levels(&report, "timeouts"), json!(["ok", "warning", "ok"]));
    assert!(report.to_string().contains("tcp_keepalives_idle = 1m"));
    let report = examine(&database, "-c statement_timeout=1min -c synchronous_commit=off").await;
    assert_eq!(levels(&report, "timeouts"), json!(["warning", "ok", "warning"]));
    assert!(report.to_string().contains("synchronous_commit off, a crash can lose"));
}

#[tokio::test]
async fn it_tells_synchronous_replication_from_the_other_kinds() {
    let primary = Cluster::start().await.unwrap();
    let database = Database::on(&primary).await;
    let standby = primary.standby(Replication::Synchronous).await.unwrap();
    let level = async |options| levels(&examine(&database, options).await, "replication");
    assert_eq!(level("").await, json!(["ok"]));
    assert_eq!(level("-c synchronous_commit=local").await, json!(["warning"]));
    run(&mut pgretry(&["doctor", "--url", &standby.url()])).await.exits(1).says("name the primary");

    standby.stop().await.unwrap();
    let gone = async || database.count("pg_stat_replication").await == 0;
    wait_until("the standby has gone", gone).await.unwrap();
    assert_eq!(level("").await, json!(["problem"]));
}

#[tokio::test]
async fn on_the_pgd_stand_in_it_judges_the_camo_partner() {
    let pgd = Pgd::start(shared_cluster().await).await.unwrap();
    let [origin, partner] = [0, 1].map(|node| pgd.relay(node).addr().to_string());
    let both = pgd.url(0).replace(&origin, &format!("{origin},{partner}"));
    let doctor = async |url: &str, scope| {
        run(&mut pgretry(&["doctor", "--json", "--url", url, "--commit-scope", scope])).await
    };
    let report = doctor(&both, Pgd::CAMO).await.exits(0).hides("not among the nodes").json();
    assert_eq!([&report["nodes"][0]["engine"], &report["nodes"][0]["witness"]], ["pgd", "camo"]);
    assert_eq!(levels(&report, "camo"), json!(["ok"]));
    assert_eq!(levels(&doctor(&both, Pgd::CAMO_DEGRADE).await.json(), "camo"), json!(["warning"]));
    doctor(&pgd.url(0), Pgd::CAMO).await.says("not among the nodes");

    pgd.set_partner_ready(false).await.unwrap();
    let report = doctor(&both, Pgd::CAMO).await.exits(1).json();
    assert_eq!(levels(&report, "camo"), json!(["problem"]));
}

#[tokio::test]
async fn it_names_the_routines_that_cost_the_proxy_some_protection() {
    let database = Database::with_ledger().await;
    let routines = "
        CREATE FUNCTION lead_lock() RETURNS void LANGUAGE sql AS 'SELECT pg_advisory_lock(1)';
        CREATE FUNCTION elect() RETURNS void LANGUAGE sql AS 'SELECT lead_lock()';
        CREATE FUNCTION queue() RETURNS void LANGUAGE sql AS 'SELECT pg_advisory_xact_lock(1)';
        CREATE FUNCTION pay() RETURNS void LANGUAGE sql AS 'INSERT INTO payment VALUES (1)'";
    database.judge.batch_execute(routines).await.unwrap();
    let report = examine(&database, "").await;
    assert_eq!(report["nodes"][0]["pinning_routines"], json!(["elect", "lead_lock"]));
    assert_eq!(report["nodes"][0]["unreplayable_routines"], json!(["queue"]));
    assert_eq!(levels(&report, "proxy"), json!(["ok", "ok", "warning", "warning", "warning"]));
    let ran = run(&mut database.pgretry(&["doctor"])).await.exits(0);
    ran.says("calls elect, lead_lock").says("would refuse clients of other system users");
}

#[tokio::test]
async fn on_the_yugabyte_stand_in_it_explains_the_fast_path_and_flags_unsafe_settings() {
    let yugabyte = Yugabyte::start(shared_cluster().await).await.unwrap();
    let doctor = async |options: &str| {
        run(pgretry(&["doctor", "--json", "--url", &yugabyte.url()]).env("PGOPTIONS", options))
            .await
    };
    let plain = doctor("").await.exits(0).says("--protect-single-row").says("load-balance");
    assert_eq!(levels(&plain.json(), "settings"), json!([]));
    let report = doctor(
        "-c yb_disable_transactional_writes=on \
         -c yb_pg_batch_detection_mechanism=ignore_batch_delete_and_update_may_fail",
    );
    assert_eq!(levels(&report.await.exits(1).json(), "settings"), json!(["warning", "problem"]));
}
