//! A key's row as the witness of its own commit.

use std::time::Duration;

use pgretry::{FailureKind, Outcome};
use pgretry_lab::{Fault, Plan, Point, ServerError, wait_until};
use pgretry_testkit::{
    CLAIM, Fixture, PAY, Pool, Queries, Sqlx, failed, on_each_driver, patient, pay_once, pooled_db,
};
use tokio::sync::Notify;

/// Only the resolver sends this.
const QUESTION: &str = "SET token = k.token";

on_each_driver!(@and_blocking a_call_that_recovers_its_own_commit_is_no_replay);

async fn a_call_that_recovers_its_own_commit_is_no_replay<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = pooled_db::<D>(&fixture, patient()).await;
    for (n, fault) in (1..).zip([Fault::CutBefore, Fault::CutAfter]) {
        let cut = fixture.relay.inject(Point::Commit, fault);

        assert_eq!(pay_once(db.with(), &n.to_string()).await.unwrap(), (n, false));
        assert_eq!(pay_once(db.with(), &n.to_string()).await.unwrap(), (n, true));
        assert_eq!((cut.fired(), fixture.payments().await), (1, n));
    }
}

#[tokio::test]
async fn the_resolver_waits_for_a_commit_that_arrives_late() {
    let fixture = Fixture::new().await;
    // With one attempt, a hasty "not committed" would reach the caller.
    let db = pooled_db::<Sqlx>(&fixture, patient().transient_attempts(1)).await;
    let late = fixture.relay.inject(Point::Commit, Fault::DeliverLate);
    fixture.relay.record();

    let (paid, ()) = tokio::join!(pay_once(db.with(), "k"), async {
        let asked = async || fixture.relay.statements().iter().any(|sql| sql.contains(QUESTION));
        wait_until("the resolver asks", asked).await.unwrap();
        late.release().await;
    });

    assert_eq!((paid.unwrap(), late.fired(), fixture.payments().await), ((1, false), 1, 1));
}

#[tokio::test]
async fn an_attempt_that_did_not_commit_leaves_no_trace_of_the_question() {
    let fixture = Fixture::new().await;
    let db = pooled_db::<Sqlx>(&fixture, patient().transient_attempts(1)).await;
    let cut = fixture.relay.inject(Point::Commit, Fault::CutBefore);

    failed(pay_once(db.with(), "k").await, FailureKind::Exhausted, Outcome::NotCommitted);

    assert_eq!((cut.fired(), fixture.direct.count("idempotency_keys").await), (1, 0));
}

/// Loses the reply to a commit, and runs `sql` before the resolver gets through.
async fn lose_reply_then(fixture: &Fixture, policy: pgretry::PolicyBuilder, sql: &str) {
    let db = pooled_db::<Sqlx>(fixture, policy).await;
    let silence = fixture.relay.inject(Point::Commit, Fault::SilenceAfter);

    let (paid, ()) = tokio::join!(pay_once(db.with(), "k"), async {
        silence.wait().await;
        fixture.sql(sql).await;
        silence.release().await;
    });

    assert!(failed(paid, FailureKind::InDoubt, Outcome::Unknown).ticket().is_none());
    assert_eq!(fixture.payments().await, 1);
}

#[tokio::test]
async fn a_missing_row_proves_nothing_once_it_could_have_been_pruned() {
    let policy = patient().key_retention(Duration::from_millis(1));
    let pruned = "DELETE FROM idempotency_keys; SELECT pg_sleep(0.002)";
    lose_reply_then(&Fixture::new().await, policy, pruned).await;
}

#[tokio::test]
async fn a_missing_row_proves_nothing_after_the_calls_own_retention() {
    let fixture = Fixture::new().await;
    let db = pooled_db::<Sqlx>(&fixture, patient()).await;
    let silence = fixture.relay.inject(Point::Commit, Fault::SilenceAfter);

    let brief = db.with().key_retention(Duration::from_millis(1));
    let (paid, ()) = tokio::join!(pay_once(brief, "k"), async {
        silence.wait().await;
        fixture.sql("DELETE FROM idempotency_keys; SELECT pg_sleep(0.002)").await;
        silence.release().await;
    });

    failed(paid, FailureKind::InDoubt, Outcome::Unknown);
    assert_eq!(fixture.payments().await, 1);
}

#[tokio::test]
async fn a_missing_row_proves_nothing_in_tables_that_were_made_anew() {
    let anew = "DELETE FROM idempotency_keys; UPDATE installation SET id = md5('other')::uuid";
    lose_reply_then(&Fixture::new().await, patient(), anew).await;
    lose_reply_then(&Fixture::new().await, patient(), "DROP TABLE idempotency_keys").await;
}

#[tokio::test]
async fn a_call_that_never_saw_the_key_does_not_say_not_committed() {
    let fixture = Fixture::new().await;
    let db = pooled_db::<Sqlx>(&fixture, patient().transient_attempts(2)).await;
    pay_once(db.with(), "k").await.unwrap();

    // First the replay's read is lost, and then the claim too.
    for step in ["SET token = token", CLAIM] {
        let cut =
            fixture.relay.inject_with(Plan::new(Point::statement(step), Fault::CutBefore).times(2));
        failed(pay_once(db.with(), "k").await, FailureKind::Exhausted, Outcome::Unknown);
        assert_eq!(cut.fired(), 2);
    }
}

#[tokio::test]
async fn a_conflict_in_the_claim_of_a_free_key_is_retried_as_a_conflict() {
    let fixture = Fixture::new().await;
    let db = pooled_db::<Sqlx>(&fixture, patient().conflict_attempts(2)).await;
    let conflict = Fault::Error(ServerError::new("40001", "Restart read required"));
    let hit = fixture.relay.inject_with(Plan::new(Point::statement(CLAIM), conflict).times(3));

    let failure = failed(pay_once(db.with(), "k").await, FailureKind::Exhausted, Outcome::Unknown);

    assert_eq!(failure.sqlstate(), Some("40001"));
    assert_eq!((pay_once(db.with(), "k").await.unwrap(), hit.fired()), ((1, false), 3));
}

#[tokio::test]
async fn a_closure_that_ends_the_transaction_is_not_run_again_under_its_key() {
    let fixture = Fixture::new().await;
    let db = fixture.db::<Sqlx>().await;
    let sql = format!("ROLLBACK; {PAY}");

    for _ in 0..2 {
        let ended = db.keyed("k", async |tx| Sqlx::execute(tx, &sql).await).await;
        failed(ended, FailureKind::TransactionEnded, Outcome::Unknown);
    }
    assert_eq!(fixture.payments().await, 1);
}

#[tokio::test]
async fn a_closure_that_lost_its_claim_to_another_call_commits_nothing() {
    let fixture = Fixture::new().await;
    let db = pooled_db::<Sqlx>(&fixture, patient()).await;
    let (lost, taken) = (Notify::new(), Notify::new());

    let careless = db.keyed("k", async |tx| {
        Sqlx::execute(tx, "ROLLBACK; BEGIN").await?;
        lost.notify_one();
        taken.notified().await;
        Sqlx::execute(tx, PAY).await.map(|()| 2_i64)
    });
    let (careless, ()) = tokio::join!(careless, async {
        lost.notified().await;
        pay_once(db.with(), "k").await.unwrap();
        taken.notify_one();
    });

    failed(careless, FailureKind::TransactionEnded, Outcome::Unknown);
    assert_eq!((pay_once(db.with(), "k").await.unwrap(), fixture.payments().await), ((1, true), 1));
}

#[tokio::test]
async fn a_commit_that_the_server_called_a_conflict_is_found_by_the_next_attempt() {
    let fixture = Fixture::new().await;
    let db = pooled_db::<Sqlx>(&fixture, patient()).await;
    let untrue = ServerError::new("40001", "could not serialize access due to concurrent update");
    let hit = fixture.relay.inject(Point::Commit, Fault::ErrorAfter(untrue));

    assert_eq!(pay_once(db.with(), "k").await.unwrap(), (1, false));
    assert_eq!((hit.fired(), fixture.payments().await), (1, 1));
}
