//! Every PGD node accepts writes, so processes must agree on one by the order of their nodes.

use pgretry::Db;
use pgretry_lab::{Relay, wait_until};
use pgretry_testkit::{End, Sqlx, on_nodes, transact};

use super::pgd::Pair;

/// Makes a payment, and gives the node that took it.
async fn pay(pair: &Pair, db: &Db<Sqlx>) -> usize {
    const HERE: &str = "INSERT INTO payment VALUES (current_setting('bdr.local_node_id')::bigint)";
    assert_eq!(transact(db.with(), HERE).await.end, End::Ok);
    let taken =
        pair.fixture.direct.query_one("DELETE FROM payment RETURNING n", &[]).await.unwrap();
    (0..2).find(|&node| i64::from(pair.pgd.node_id(node)) == taken.get::<_, i64>(0)).unwrap()
}

#[tokio::test]
async fn calls_go_back_to_the_first_node_once_it_is_up() {
    let pair = Pair::start(None).await;
    let db = pair.builder().build().unwrap();
    assert_eq!(pay(&pair, &db).await, 0);
    pair.pgd.relay(0).set_down(true);
    assert_eq!(pay(&pair, &db).await, 1);

    pair.pgd.relay(0).set_down(false);

    wait_until("it is back on the first node", async || pay(&pair, &db).await == 0).await.unwrap();
    assert_eq!(pay(&pair, &db).await, 0);
}

#[tokio::test]
async fn after_a_failure_the_search_starts_at_the_first_node() {
    let pair = Pair::start(None).await;
    let [first, other] = pair.urls(None);
    let second = Relay::start(&other).await.unwrap();
    let db = on_nodes(&pair.fixture, &[first, second.url(), other]).build().unwrap();
    pair.pgd.relay(0).set_down(true);
    assert_eq!((pay(&pair, &db).await, second.connections() > 0), (1, true));

    pair.pgd.relay(0).set_down(false);
    second.set_down(true);

    assert_eq!(pay(&pair, &db).await, 0);
}
