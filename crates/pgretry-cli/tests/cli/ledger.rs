use serde_json::json;

use crate::support::{Database, pgretry, run, run_with_input};

#[tokio::test]
async fn install_is_repeatable_and_status_follows_it() {
    let database = Database::new().await;
    let ledger = |action| database.pgretry(&["ledger", action]);
    run(&mut ledger("status")).await.exits(1).says("pgretry ledger install");
    run(&mut ledger("prune")).await.exits(1).says("pgretry ledger install");
    for _ in 0..2 {
        run(&mut ledger("install")).await.exits(0);
    }
    let status = run(ledger("status").arg("--json")).await.exits(0).json();
    assert_eq!([&status["usable"], &status["tables_version"]], [&json!(true), &json!(1)]);
}

#[tokio::test]
async fn the_printed_sql_installs_into_a_schema_of_your_choice() {
    let database = Database::new().await;
    let sql = run(&mut pgretry(&["ledger", "sql", "--schema", "retry"])).await.exits(0).stdout;
    run_with_input(&mut database.pgretry(&["exec"]), &sql).await.exits(0);
    run(&mut database.pgretry(&["ledger", "status", "--schema", "retry"])).await.exits(0);
    run(&mut database.pgretry(&["ledger", "status"])).await.exits(1);

    let distributed = ["ledger", "sql", "--schema", "retry", "--engine", "yugabytedb"];
    assert_ne!(run(&mut pgretry(&distributed)).await.exits(0).stdout, sql);
    run(&mut pgretry(&["ledger", "sql", "--schema", "a\"; --"])).await.exits(2).says("schema");
}

#[tokio::test]
async fn prune_deletes_what_has_expired_and_no_more() {
    let database = Database::with_ledger().await;
    run(&mut database.pgretry(&["exec", "-c", "INSERT INTO payment VALUES (1)"])).await.exits(0);
    database.add_expired_tokens(3).await;
    let ledger = |action| database.pgretry(&["ledger", action, "--json"]);
    assert_eq!(run(&mut ledger("status")).await.json()["backlog"], 3);
    assert_eq!(run(&mut ledger("prune")).await.exits(0).json(), json!({ "deleted": 3 }));
    assert_eq!(database.count("pgretry.commit_ledger").await, 1);
}
