//! `exec` with DDL and TRUNCATE, on PostgreSQL and on the vendors' stand-ins.

use pgretry_lab::{Fault, Pgd, Plan, Point, Relay, ServerError, Yugabyte, connect};
use tokio::process::Command;

use crate::support::{Database, finish, pgretry, run, shared_cluster, write};

const PAY: &str = "INSERT INTO payment VALUES (1)";
const CREATE: &str = "CREATE TABLE receipt ()";
const RECEIPT_TABLES: &str = "pg_class WHERE relname = 'receipt'";

async fn with_payments(url: String) -> Database {
    let judge = connect(&url).await.unwrap();
    judge.batch_execute("CREATE TABLE payment (id int)").await.unwrap();
    Database { url, judge }
}

fn pay_and(sql: &str, url: &str) -> Command {
    pgretry(&["exec", "--url", url, "-c", PAY, "-c", sql])
}

#[tokio::test]
async fn on_yugabytedb_no_statement_of_a_script_with_ddl_or_truncate_is_sent() {
    let yugabyte = Yugabyte::start(shared_cluster().await).await.unwrap();
    let database = with_payments(yugabyte.direct_url()).await;
    run(&mut database.pgretry(&["ledger", "install"])).await.exits(0);
    yugabyte.relay().record();
    for sql in [
        CREATE,
        "truncate payment",
        "SELECT 1 INTO receipt",
        "DO $$ BEGIN TRUNCATE payment; END $$",
    ] {
        for flags in [&[][..], &["--key", "k"], &["--witness", "none"]] {
            let ran = run(pay_and(sql, &yugabyte.url()).args(flags)).await;
            ran.exits(2).says("line 2: YugabyteDB does not roll back");
        }
    }
    assert!(!yugabyte.relay().statements().iter().any(|sql| sql == PAY));

    run(pay_and("SELECT 'DROP TABLE payment'", &yugabyte.url()).args(["--key", "k"]))
        .await
        .exits(0);
    assert_eq!((database.payments().await, database.count(RECEIPT_TABLES).await), (1, 0));
}

#[tokio::test]
async fn an_error_while_asking_for_the_engine_lets_no_ddl_through() {
    let yugabyte = Yugabyte::start(shared_cluster().await).await.unwrap();
    let database = with_payments(yugabyte.direct_url()).await;
    let error = Fault::Error(ServerError::new("40001", "Catalog Version Mismatch"));
    let fault = yugabyte
        .relay()
        .inject_with(Plan::new(Point::statement("pg_catalog.version(), (SELECT"), error).always());
    let folder = tempfile::tempdir().unwrap();
    let hasty = write(&folder, "retry.toml", "transient_attempts = 2");
    run(pay_and(CREATE, &yugabyte.url()).args(["--policy", &hasty])).await.exits(1);
    assert!(fault.fired() > 0);
    assert_eq!(database.count(RECEIPT_TABLES).await, 0);
}

#[tokio::test]
async fn an_engine_that_is_named_counts_too() {
    let database = Database::new().await;
    run(pay_and(CREATE, &database.url).args(["--engine", "yugabytedb"])).await.exits(2);
    assert_eq!(database.count(RECEIPT_TABLES).await, 0);
}

#[tokio::test]
async fn on_pgd_ddl_is_refused_only_under_camo() {
    let pgd = Pgd::start(shared_cluster().await).await.unwrap();
    let database = with_payments(pgd.direct_url()).await;
    let url = format!("{}?options=-cbdr.commit_scope%3D{}", pgd.url(0), Pgd::CAMO);
    let refusal = "line 2: CAMO does not cover";
    run(&mut pay_and(CREATE, &url)).await.exits(2).says(refusal);
    run(pay_and(CREATE, &pgd.url(0)).args(["--commit-scope", Pgd::CAMO]))
        .await
        .exits(2)
        .says(refusal);
    pgd.set_default_scope(Some(Pgd::CAMO_DEGRADE)).await.unwrap();
    for witness in ["auto", "camo", "none"] {
        run(pay_and(CREATE, &pgd.url(0)).args(["--witness", witness])).await.exits(2).says(refusal);
    }
    assert_eq!((database.payments().await, database.count(RECEIPT_TABLES).await), (0, 0));

    run(&mut pay_and("TRUNCATE payment", &url)).await.exits(0);
    run(pay_and(CREATE, &pgd.url(0)).args(["--commit-scope", Pgd::QUORUM])).await.exits(0);
    assert_eq!((database.payments().await, database.count(RECEIPT_TABLES).await), (1, 1));
}

#[tokio::test]
async fn on_postgresql_ddl_survives_a_lost_commit() {
    let database = Database::new().await;
    let relay = Relay::start(&database.url).await.unwrap();
    let cut = relay.inject(Point::Commit, Fault::CutAfter);
    run(pay_and(CREATE, &relay.url()).env("PGTZ", "Asia/Tokyo")).await.exits(0);
    assert_eq!((cut.fired(), database.payments().await), (1, 1));
    assert_eq!(database.count(RECEIPT_TABLES).await, 1);
}

#[tokio::test]
async fn a_script_that_starts_with_a_lock_sees_what_committed_while_it_waited() {
    let database = Database::new().await;
    database.judge.batch_execute(&format!("BEGIN; {PAY}")).await.unwrap();
    let sql = "LOCK payment; CREATE TABLE receipt AS TABLE payment";
    let mut exec = database.pgretry(&["exec", "--isolation", "repeatable-read", "-c", sql]);
    let exec = exec.env("PGTZ", "Asia/Tokyo").spawn().unwrap();
    database.until_waiting("Lock", 1).await;
    database.judge.batch_execute("COMMIT").await.unwrap();
    finish(exec).await.exits(0);
    assert_eq!(database.count("receipt").await, 1);
}
