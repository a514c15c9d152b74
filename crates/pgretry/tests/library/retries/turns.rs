//! Calls that take turns on hot rows. The driver plays no part in it.

use std::time::Duration;

use futures_util::future::join_all;
use pgretry::{BreakerState, FailureKind, Outcome, Policy};
use pgretry_testkit::{Fixture, PAY, Pool, TokioPostgres as D};
use tokio::sync::Notify;

#[tokio::test]
async fn on_one_hot_row_no_call_gives_up() {
    let fixture = Fixture::new().await;
    fixture.direct.batch_execute("INSERT INTO payment VALUES (0)").await.unwrap();
    // Without sleeps, only the turns keep a call from losing all its attempts.
    let policy = Policy::builder().conflict_first_delay(Duration::ZERO).build().unwrap();
    let db = fixture.builder::<D>(8).policy(policy).build().unwrap();
    let callers = (0..32).map(async |_| {
        let mut retries = 0;
        for _ in 0..10 {
            let call = db.with().name("count").serializable().take_turns();
            let add = call.transaction(async |tx| {
                D::execute(tx, "UPDATE payment SET n = n + 1").await.map(|()| tx.attempt())
            });
            retries += add.await.unwrap() - 1;
        }
        retries
    });
    assert!(join_all(callers).await.iter().sum::<u32>() > 0, "nothing conflicted");
    let n: i64 = fixture.direct.query_one("SELECT n FROM payment", &[]).await.unwrap().get(0);
    assert_eq!(n, 320);
}

#[tokio::test]
async fn a_deadline_ends_the_wait_for_a_turn_and_is_no_outage() {
    let fixture = Fixture::new().await;
    let policy = Policy::builder().breaker_min_attempts(1).breaker_threshold(0.01).build().unwrap();
    let db = fixture.builder::<D>(2).policy(policy).build().unwrap();
    let call = || db.with().name("pay").take_turns();
    let (holding, release) = (Notify::new(), Notify::new());
    let holder = call().transaction(async |tx| {
        if tx.attempt() == 1 {
            D::execute(tx, "DO $$ BEGIN RAISE serialization_failure; END $$").await?;
        }
        holding.notify_one();
        release.notified().await;
        D::execute(tx, PAY).await
    });
    let waiter = async {
        holding.notified().await;
        let call = call().deadline(Duration::from_millis(50));
        let result = call.transaction(async |tx| D::execute(tx, PAY).await).await;
        let breaker = db.breaker();
        release.notify_one();
        (result.unwrap_err(), breaker)
    };
    let (held, (error, breaker)) = tokio::join!(holder, waiter);
    held.unwrap();
    assert_eq!(error.failure().unwrap().kind(), FailureKind::DeadlineExceeded);
    assert_eq!((error.outcome(), breaker), (Outcome::NotCommitted, BreakerState::Closed));
    assert_eq!(fixture.payments().await, 1);
}
