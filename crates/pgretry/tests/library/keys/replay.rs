//! What a second call with a key gets.

use std::time::Duration;

use pgretry::{FailureKind, Isolation, Outcome};
use pgretry_testkit::{
    Fixture, PAY, Pool, Queries, Sqlx, failed, mentions, on_each_driver, patient, pay_once,
    pooled_db, wait_for_claims,
};
use tokio::sync::Notify;

on_each_driver!(@and_blocking
    the_same_key_replays_and_another_key_or_scope_does_not,
    another_fingerprint_is_a_mismatch,
    a_failed_call_stores_nothing,
    a_key_that_is_still_running_is_in_progress,
);

async fn the_same_key_replays_and_another_key_or_scope_does_not<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = fixture.db::<D>().await;

    for replayed in [false, true] {
        assert_eq!(pay_once(db.with(), "a").await.unwrap(), (1, replayed));
        assert_eq!(pay_once(db.with(), "A").await.unwrap(), (2, replayed));
        assert_eq!(pay_once(db.with().key_scope("shop"), "a").await.unwrap(), (3, replayed));
        assert_eq!(pay_once(db.with().key_scope("hop"), "as").await.unwrap(), (4, replayed));
    }
    assert_eq!(fixture.payments().await, 4);
}

async fn another_fingerprint_is_a_mismatch<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = fixture.db::<D>().await;
    pay_once(db.with().fingerprint("5 euros"), "k").await.unwrap();

    let other = pay_once(db.with().fingerprint("6 euros"), "k").await;

    failed(other, FailureKind::KeyMismatch, Outcome::NotCommitted);
    assert_eq!(pay_once(db.with().fingerprint("5 euros"), "k").await.unwrap(), (1, true));
    assert_eq!(fixture.payments().await, 1);
}

async fn a_failed_call_stores_nothing<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = fixture.db::<D>().await;

    let fails = format!("{PAY}; SELECT 1 / 0");
    let error = db.keyed("k", async |tx| D::execute(tx, &fails).await).await.unwrap_err();
    assert!(error.failure().is_none(), "{error:?}");
    let ignores = db.keyed("k", async |tx| Ok(D::execute(tx, &fails).await.is_ok())).await;
    failed(ignores, FailureKind::AbortedTransaction, Outcome::NotCommitted);

    assert_eq!(fixture.direct.count("idempotency_keys").await, 0);
    assert_eq!(pay_once(db.with(), "k").await.unwrap(), (1, false));
}

async fn a_key_that_is_still_running_is_in_progress<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = pooled_db::<D>(&fixture, patient().key_wait(Duration::from_millis(20))).await;
    let (claimed, finish) = (Notify::new(), Notify::new());

    let first = db.keyed("k", async |tx| {
        claimed.notify_one();
        finish.notified().await;
        D::execute(tx, PAY).await
    });
    let (first, second) = tokio::join!(first, async {
        claimed.notified().await;
        let second = pay_once(db.with(), "k").await;
        finish.notify_one();
        second
    });

    assert!(!first.unwrap().replayed);
    assert_eq!(failed(second, FailureKind::KeyInProgress, Outcome::Unknown).attempts(), 1);
    assert_eq!(fixture.payments().await, 1);
}

#[tokio::test]
async fn a_waiting_call_replays_after_a_commit_and_takes_over_after_a_rollback() {
    let fixture = Fixture::new().await;
    let db = pooled_db::<Sqlx>(&fixture, patient().conflict_attempts(1)).await;
    let levels = [Isolation::ReadCommitted, Isolation::RepeatableRead, Isolation::Serializable];
    for (isolation, commits) in levels.into_iter().flat_map(|l| [(l, true), (l, false)]) {
        fixture.sql("DELETE FROM payment; DELETE FROM idempotency_keys").await;
        fixture.relay.record();
        let claimed = Notify::new();

        let first = db.keyed("k", async |tx| {
            Sqlx::execute(tx, PAY).await?;
            claimed.notify_one();
            wait_for_claims(&fixture.relay, 2).await;
            if commits { Ok(1_i64) } else { Err(::sqlx::Error::RowNotFound) }
        });
        let (first, second) = tokio::join!(first, async {
            claimed.notified().await;
            pay_once(db.with().isolation(isolation), "k").await
        });

        assert_eq!((first.is_ok(), second.unwrap()), (commits, (1, commits)), "{isolation:?}");
        assert_eq!(fixture.payments().await, 1);
    }
}

#[tokio::test]
async fn fingerprints_are_compared_only_if_both_calls_have_one() {
    let fixture = Fixture::new().await;
    let db = fixture.db::<Sqlx>().await;
    pay_once(db.with().fingerprint("x"), "with").await.unwrap();
    pay_once(db.with(), "without").await.unwrap();

    assert_eq!(pay_once(db.with(), "with").await.unwrap(), (1, true));
    assert_eq!(pay_once(db.with().fingerprint("x"), "without").await.unwrap(), (2, true));
}

#[tokio::test]
async fn a_result_of_another_type_is_an_error_that_says_committed() {
    let fixture = Fixture::new().await;
    let db = fixture.db::<Sqlx>().await;
    pay_once(db.with(), "k").await.unwrap();

    let text = db.keyed("k", async |tx| Sqlx::execute(tx, PAY).await.map(|()| String::new()));

    failed(text.await, FailureKind::UnreadableResult, Outcome::Committed);
    assert_eq!(fixture.payments().await, 1);
}

#[tokio::test]
async fn the_closure_keeps_the_sessions_lock_timeout() {
    const MILLIS: &str = "SELECT setting::bigint FROM pg_settings WHERE name = 'lock_timeout'";
    let fixture = Fixture::new().await;
    let db = fixture.db::<Sqlx>().await;
    db.read(async |conn| Sqlx::execute_on(conn, "SET lock_timeout = 71234").await).await.unwrap();

    let seen = db.keyed("k", async |tx| Sqlx::number(tx, MILLIS).await).await.unwrap();

    assert_eq!(seen.value, 71234);
}

#[tokio::test]
async fn keys_need_the_tables_and_work_once_they_are_there() {
    let fixture = Fixture::new().await;
    let db = fixture.builder::<Sqlx>(1).build().unwrap();

    let failure = failed(pay_once(db.with(), "k").await, FailureKind::Setup, Outcome::Unknown);
    mentions(failure, "Db::install");
    assert_eq!(fixture.payments().await, 0);

    fixture.db::<Sqlx>().await;
    assert_eq!(pay_once(db.with(), "k").await.unwrap(), (1, false));
}
