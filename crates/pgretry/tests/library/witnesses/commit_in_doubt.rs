//! The reply to COMMIT does not arrive, or proves nothing.

use pgretry::{FailureKind, Outcome, Witness};
use pgretry_lab::{Fault, Point, ServerError, wait_until};
use pgretry_testkit::{End, Fixture, PAY, Pool, Sqlx, fast, on_each_driver, transact};

on_each_driver!(@and_blocking
    a_lost_commit_or_reply_leaves_one_row,
    a_late_commit_fails_against_the_fence,
    xid_waits_for_a_late_commit,
    a_fatal_error_is_in_doubt_whatever_its_code,
    doubt_in_detail_is_heard,
    a_lock_timeout_after_the_commit_is_no_rollback,
    a_key_recovers_its_own_lost_reply,
);

async fn a_lost_commit_or_reply_leaves_one_row<D: Pool>() {
    for witness in [Witness::Ledger, Witness::Xid] {
        for (fault, attempts) in [(Fault::CutBefore, 2), (Fault::CutAfter, 1)] {
            let fixture = Fixture::new().await;
            let db = fixture.db_with::<D>(witness, fast()).await;
            let cut = fixture.relay.inject(Point::Commit, fault);

            assert_eq!(Fixture::pay(&db).await.unwrap(), attempts, "with {witness}");
            assert_eq!((cut.fired(), fixture.payments().await), (1, 1));
        }
    }
}

async fn a_late_commit_fails_against_the_fence<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = fixture.db_with::<D>(Witness::Ledger, fast()).await;
    let late = fixture.relay.inject(Point::Commit, Fault::DeliverLate);

    transact(db.with(), PAY).await.is(End::Ok, 2);
    late.release().await;

    assert_eq!((late.late_errors(), fixture.payments().await), (vec!["23505".to_owned()], 1));
}

async fn xid_waits_for_a_late_commit<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = fixture.db_with::<D>(Witness::Xid, fast()).await;
    let late = fixture.relay.inject(Point::Commit, Fault::DeliverLate);
    fixture.relay.record();
    let questions =
        || fixture.relay.statements().iter().filter(|s| s.contains("pg_xact_status(")).count();

    let (ran, ()) = tokio::join!(transact(db.with(), PAY), async {
        wait_until("it has asked twice", async || questions() >= 2).await.unwrap();
        late.release().await;
    });

    ran.is(End::Ok, 1);
    assert_eq!((late.fired(), fixture.payments().await), (1, 1));
}

async fn a_fatal_error_is_in_doubt_whatever_its_code<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = fixture.db_with::<D>(Witness::Ledger, fast()).await;
    let error = ServerError::new("40001", "could not serialize access").fatal();
    let fatal = fixture.relay.inject(Point::Commit, Fault::ErrorAfter(error));

    transact(db.with(), PAY).await.is(End::Ok, 1);

    assert_eq!((fatal.fired(), fixture.payments().await), (1, 1));
}

async fn doubt_in_detail_is_heard<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = fixture.db_with::<D>(Witness::Ledger, fast()).await;
    let error = ServerError::new("40001", "could not serialize access").detail("it has expired");
    let expired = fixture.relay.inject(Point::Commit, Fault::ErrorAfter(error));

    transact(db.with(), PAY).await.is(End::Ok, 1);

    assert_eq!((expired.fired(), fixture.payments().await), (1, 1));
}

async fn a_key_recovers_its_own_lost_reply<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = fixture.db::<D>().await;
    let cut = fixture.relay.inject(Point::Commit, Fault::CutAfter);
    let sql = format!("{PAY} RETURNING n");
    let pay = async || db.keyed("k", async |tx| D::number(tx, &sql).await).await.unwrap();

    let (first, again) = (pay().await, pay().await);

    assert_eq!((first.value, first.replayed, again.value, again.replayed), (1, false, 1, true));
    assert_eq!((cut.fired(), fixture.payments().await), (1, 1));
}

#[tokio::test]
async fn without_a_witness_the_outcome_is_unknown_and_there_is_no_ticket() {
    let fixture = Fixture::new().await;
    let db = fixture.db_with::<Sqlx>(Witness::None, fast()).await;
    let cut = fixture.relay.inject(Point::Commit, Fault::CutBefore);

    let ran = transact(db.with(), PAY).await;

    assert_eq!(ran.is(End::IN_DOUBT, 1).failure().ticket(), None);
    assert_eq!((cut.fired(), fixture.payments().await), (1, 0));
}

#[tokio::test]
async fn idempotent_and_read_only_calls_are_rerun_without_a_witness() {
    let fixture = Fixture::new().await;
    let db = fixture.db_with::<Sqlx>(Witness::Ledger, fast()).await;
    for (options, sql) in [(db.with().idempotent(), PAY), (db.with().read_only(), "SELECT 1")] {
        let cut = fixture.relay.inject(Point::Commit, Fault::CutAfter);
        transact(options, sql).await.is(End::Ok, 2);
        assert_eq!(cut.fired(), 1);
    }
    assert_eq!(fixture.payments().await, 2);
    assert_eq!(fixture.number("SELECT count(*) FROM commit_ledger").await, 0);
}

#[tokio::test]
async fn once_an_attempt_is_unsettled_no_later_error_makes_it_not_committed() {
    let fixture = Fixture::new().await;
    fixture.sql("ALTER TABLE payment ADD UNIQUE (n)").await;
    let db = fixture.db_with::<Sqlx>(Witness::Ledger, fast()).await;
    let cut = fixture.relay.inject(Point::Commit, Fault::CutAfter);

    let ran = transact(db.with().idempotent(), PAY).await;

    assert_eq!(ran.is(End::IN_DOUBT, 2).failure().sqlstate(), Some("23505"));
    assert_eq!((cut.fired(), fixture.payments().await), (1, 1));
}

#[tokio::test]
async fn an_error_that_says_committed_has_that_outcome() {
    let fixture = Fixture::new().await;
    let db = fixture.db_with::<Sqlx>(Witness::None, fast()).await;
    let error = ServerError::new("XXA00", "transaction committed but schema change aborted");
    fixture.relay.inject(Point::Commit, Fault::ErrorAfter(error));

    transact(db.with(), PAY).await.is(End::Failed(FailureKind::Rejected, Outcome::Committed), 1);

    assert_eq!(fixture.payments().await, 1);
}

#[tokio::test]
async fn a_trigger_that_raises_the_code_for_committed_is_not_believed() {
    let fixture = Fixture::new().await;
    fixture.at_commit("RAISE SQLSTATE 'XXA00'").await;
    let db = fixture.db_with::<Sqlx>(Witness::Ledger, fast()).await;

    transact(db.with(), PAY).await.is(End::not_committed(FailureKind::Rejected), 1);

    assert_eq!(fixture.payments().await, 0);
}

async fn a_lock_timeout_after_the_commit_is_no_rollback<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = fixture.db_with::<D>(Witness::Ledger, fast()).await;
    let error = ServerError::new("55P03", "canceling statement due to lock timeout");
    let late = fixture.relay.inject(Point::Commit, Fault::ErrorAfter(error));

    transact(db.with(), PAY).await.is(End::Ok, 1);

    assert_eq!((late.fired(), fixture.payments().await), (1, 1));
}
