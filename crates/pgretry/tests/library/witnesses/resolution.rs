//! Asking a witness, while things go on failing.

use std::time::Duration;

use futures_util::future::join_all;
use pgretry::{BreakerState, FailureKind, Outcome, Witness};
use pgretry_lab::{Fault, Plan, Point, ServerError};
use pgretry_testkit::{
    COUNT, End, Fixture, NEVER, PAY, Pool, Sqlx, fast, hasty, on_each_driver, question, transact,
};

on_each_driver!(@and_blocking
    it_survives_faults_of_its_own,
    it_finishes_while_every_pooled_connection_is_blocked,
    a_ticket_is_settled_later_and_again,
);

async fn it_survives_faults_of_its_own<D: Pool>() {
    for witness in [Witness::Ledger, Witness::Xid] {
        for (first, runs) in [(Fault::CutBefore, 2), (Fault::CutAfter, 1)] {
            let fixture = Fixture::new().await;
            let db = fixture.db_with::<D>(witness, fast()).await;
            let error = |code, message| Fault::Error(ServerError::new(code, message));
            let faults = [
                (Point::Commit, first),
                (Point::Connect, Fault::CutBefore),
                (Point::Connect, error("57P03", "the database system is starting up")),
                (question(witness), Fault::CutAfter),
                (question(witness), error("XX000", "something new")),
                (question(witness), error("40P01", "deadlock detected")),
                (Point::Commit, Fault::CutBefore),
                (Point::Commit, Fault::CutAfter),
            ]
            .map(|(point, fault)| fixture.relay.inject(point, fault));

            transact(db.with(), PAY).await.is(End::Ok, runs);

            assert_eq!((faults.map(|fault| fault.fired()), fixture.payments().await), ([1; 8], 1));
        }
    }
}

async fn it_finishes_while_every_pooled_connection_is_blocked<D: Pool>() {
    let fixture = Fixture::new().await;
    fixture.create_counter().await;
    let hasty = fixture.db_with::<D>(Witness::Ledger, hasty()).await;
    let orphan = fixture.relay.inject(Point::Commit, Fault::DeliverLate);
    let ticket = fixture.leave_in_doubt(&hasty, COUNT).await;
    let db = Fixture::warm(fixture.builder::<D>(2).policy(fast().build().unwrap())).await;

    let blocked = join_all([transact(db.with(), COUNT), transact(db.with(), COUNT)]);
    let (blocked, outcome) = tokio::join!(blocked, async {
        fixture.wait_for_sessions(2, "wait_event_type = 'Lock'").await;
        let outcome = db.resolve(&ticket).await;
        orphan.release().await;
        outcome
    });

    assert_eq!(outcome.unwrap(), Outcome::NotCommitted);
    assert!(blocked.iter().all(|ran| ran.end == End::Ok), "{blocked:?}");
    assert_eq!(fixture.counter().await, 2);
}

async fn a_ticket_is_settled_later_and_again<D: Pool>() {
    for witness in [Witness::Ledger, Witness::Xid] {
        let fixture = Fixture::new().await;
        let (lost, _) = fixture.ticket::<D>(witness, Fault::CutBefore).await;
        let (landed, _) = fixture.ticket::<D>(witness, Fault::CutAfter).await;
        let later = fixture.builder::<D>(1).build().unwrap();

        for _ in 0..2 {
            assert_eq!(later.resolve(&lost).await.unwrap(), Outcome::NotCommitted);
            assert_eq!(later.resolve(&landed).await.unwrap(), Outcome::Committed);
        }
        assert_eq!(fixture.payments().await, 1);
    }
}

#[tokio::test]
async fn a_fence_counts_only_once_it_has_committed() {
    let fixture = Fixture::new().await;
    let db = fixture.db_with::<Sqlx>(Witness::Ledger, fast()).await;
    let late = fixture.relay.inject(Point::Commit, Fault::DeliverLate);
    let fence_lost = fixture.relay.inject(Point::Commit, Fault::CutBefore);

    transact(db.with(), PAY).await.is(End::Ok, 2);
    late.release().await;

    assert_eq!((fence_lost.fired(), fixture.payments().await), (1, 1));
}

#[tokio::test]
async fn the_fence_waits_for_a_commit_that_is_under_way() {
    let fixture = Fixture::new().await;
    fixture.create_counter().await;
    fixture.at_commit(COUNT).await;
    let (ticket, late) = fixture.ticket::<Sqlx>(Witness::Ledger, Fault::DeliverLate).await;
    let db = fixture.db::<Sqlx>().await;
    let holder = fixture.connect().await;
    holder.batch_execute("BEGIN; LOCK counter").await.unwrap();

    let resolving = async {
        fixture.wait_for_sessions(1, "wait_event_type = 'Lock'").await;
        db.resolve(&ticket).await.unwrap()
    };
    let (outcome, (), ()) = tokio::join!(resolving, late.release(), async {
        fixture.wait_for_sessions(2, "wait_event_type = 'Lock'").await;
        holder.batch_execute("COMMIT").await.unwrap();
    });

    assert_eq!((outcome, fixture.payments().await), (Outcome::Committed, 1));
}

#[tokio::test]
async fn it_ignores_the_breaker() {
    let fixture = Fixture::new().await;
    let policy = fast().breaker_min_attempts(1).breaker_threshold(0.01).breaker_open_for(NEVER);
    let db = fixture.db_with::<Sqlx>(Witness::Ledger, policy).await;
    fixture.relay.inject(Point::Commit, Fault::CutAfter);

    transact(db.with(), PAY).await.is(End::Ok, 1);

    assert!(matches!(db.breaker(), BreakerState::Open { .. }));
    assert_eq!(fixture.payments().await, 1);
}

#[tokio::test]
async fn it_ends_at_its_time_limit_with_a_ticket() {
    let fixture = Fixture::new().await;
    let policy = fast().resolution_timeout(Duration::from_millis(200)).step_timeout(NEVER);
    let db = fixture.db_with::<Sqlx>(Witness::Ledger, policy).await;
    fixture.relay.inject(Point::Commit, Fault::CutAfter);
    let silence = fixture.relay.inject_with(Plan::new(Point::Connect, Fault::Silence).always());

    let ran = transact(db.with(), PAY).await;
    let ticket = ran.is(End::IN_DOUBT, 1).failure().ticket().unwrap();
    let again = db.resolve(ticket).await.unwrap_err();
    assert_eq!((again.outcome(), again.ticket()), (Outcome::Unknown, Some(ticket)));
    assert!(again.to_string().contains(&ticket.to_string()));

    silence.cancel();
    assert_eq!(fixture.db::<Sqlx>().await.resolve(ticket).await.unwrap(), Outcome::Committed);
}

#[tokio::test]
async fn a_role_that_may_not_ask_is_told_so_and_keeps_its_ticket() {
    let fixture = Fixture::new().await;
    let (ticket, _) = fixture.ticket::<Sqlx>(Witness::Ledger, Fault::CutAfter).await;
    let db = fixture.db::<Sqlx>().await;
    let denied = Fault::Error(ServerError::new("42501", "permission denied for table"));
    let denied = fixture.relay.inject_with(Plan::new(question(Witness::Ledger), denied).times(3));

    let failure = db.resolve(&ticket).await.unwrap_err();

    assert_eq!((failure.kind(), failure.outcome()), (FailureKind::Setup, Outcome::Unknown));
    // Once beside the pool and once in it, whose hooks may set another role.
    assert_eq!((failure.ticket(), denied.fired()), (Some(&ticket), 2));
}

#[tokio::test]
async fn xid_has_the_server_end_a_backend_that_never_gets_its_commit() {
    let fixture = Fixture::new().await;
    fixture.db::<Sqlx>().await;
    let policy = fast().commit_timeout(Duration::from_millis(500));
    let db = fixture.db_with::<Sqlx>(Witness::Xid, policy).await;
    let orphan = fixture.relay.inject(Point::Commit, Fault::Strand);

    assert_eq!(transact(db.with(), PAY).await.end, End::Ok);

    assert_eq!((orphan.fired(), fixture.payments().await), (1, 1));
}
