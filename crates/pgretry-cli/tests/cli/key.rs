//! `pgretry key`

use serde_json::json;

use crate::support::{Database, run};

#[tokio::test]
async fn it_tells_a_committed_key_from_an_absent_and_an_incomplete_one() {
    let database = Database::with_ledger().await;
    let keys = "SELECT pgretry.claim_key('half');
        SELECT pgretry.claim_key('order', 'shop', repeat('a', 64));
        SELECT pgretry.store_result('order', '{\"id\": 123456789012345678901234}', 'shop');
        UPDATE pgretry.idempotency_keys SET expires = 4102444800";
    database.judge.batch_execute(keys).await.unwrap();
    let key = |args: &[&str]| database.pgretry(&[&["key"], args].concat());

    let mut found = key(&["order", "--key-scope", "shop"]);
    run(&mut found).await.exits(0).says("committed").says("123456789012345678901234");
    assert_eq!(
        run(found.arg("--json")).await.exits(0).json(),
        json!({
            "state": "committed",
            "result": "{\"id\": 123456789012345678901234}",
            "fingerprint": "a".repeat(64),
            "expires": "2100-01-01T00:00:00Z",
            "error": null,
        })
    );
    assert_eq!(run(&mut key(&["order", "--json"])).await.exits(1).json()["state"], "absent");
    run(&mut key(&["half"])).await.exits(3).says("incomplete");
    run(&mut key(&[""])).await.exits(2).says("empty");
}

#[tokio::test]
async fn a_key_that_cannot_be_read_is_not_called_absent() {
    let database = Database::new().await;
    let ran = run(&mut database.pgretry(&["key", "k", "--json"])).await;
    assert_eq!(ran.exits(3).says("pgretry ledger install").json()["state"], "unknown");
}
