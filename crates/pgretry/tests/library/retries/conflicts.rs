//! Conflicts and timeouts that the server raises itself.

use std::time::Duration;

use futures_util::future::join_all;
use pgretry::{BreakerState, FailureKind, Policy, Witness};
use pgretry_lab::wait_until;
use pgretry_testkit::{
    COUNT, End, Fixture, PAY, Pool, Sqlx, Verb, fast, on_each_driver, run, transact,
};

on_each_driver!(@and_blocking
    a_serialization_failure_is_rerun,
    a_deadlock_is_rerun,
    an_idle_in_transaction_timeout_is_rerun,
    a_conflict_at_commit_is_rerun_on_the_same_connection,
    a_contended_counter_equals_the_number_of_successes,
);

const EXHAUSTED: End = End::not_committed(FailureKind::Exhausted);
const BLOCKED: &str = "wait_event_type = 'Lock'";

async fn a_serialization_failure_is_rerun<D: Pool>() {
    let fixture = Fixture::new().await;
    fixture.create_counter().await;
    let db = fixture.db_with::<D>(Witness::Ledger, fast()).await;
    let rival = fixture.connect().await;
    rival.batch_execute(&format!("BEGIN; {COUNT}")).await.unwrap();

    let (ran, ()) = tokio::join!(transact(db.with().serializable(), COUNT), async {
        fixture.wait_for_sessions(1, BLOCKED).await;
        rival.batch_execute("COMMIT").await.unwrap();
    });

    ran.is(End::Ok, 2);
    assert_eq!(fixture.counter().await, 2);
}

async fn a_deadlock_is_rerun<D: Pool>() {
    let fixture = Fixture::new().await;
    fixture.create_counter().await;
    let db = Fixture::warm(fixture.builder::<D>(2).policy(fast().build().unwrap())).await;
    // Each takes its first lock and then waits at the gate, so that they surely cross.
    let gate = fixture.connect().await;
    gate.batch_execute("CREATE TABLE gate ()").await.unwrap();
    gate.batch_execute("BEGIN; LOCK gate").await.unwrap();
    let one = format!("LOCK counter; TABLE gate; {PAY}; {COUNT}");
    let other = format!("LOCK payment; TABLE gate; {COUNT}; {PAY}");

    let (one, other, ()) =
        tokio::join!(transact(db.with(), &one), transact(db.with(), &other), async {
            fixture.wait_for_sessions(2, BLOCKED).await;
            gate.batch_execute("COMMIT").await.unwrap();
        });

    assert_eq!((one.end, other.end), (End::Ok, End::Ok));
    assert!(one.runs + other.runs > 2);
    assert_eq!((fixture.counter().await, fixture.payments().await), (2, 2));
}

async fn an_idle_in_transaction_timeout_is_rerun<D: Pool>() {
    // It strikes before the closure's next statement, or before COMMIT.
    for more in [true, false] {
        let fixture = Fixture::new().await;
        let db = fixture.db_with::<D>(Witness::Ledger, fast()).await;

        let attempt = db.transaction(async |tx| {
            D::execute(tx, PAY).await?;
            if tx.attempt() == 1 {
                D::execute(tx, "SET LOCAL idle_in_transaction_session_timeout = 1").await?;
                fixture.wait_for_sessions(0, "xact_start IS NOT NULL").await;
            }
            if more {
                D::execute(tx, "SELECT 1").await?;
            }
            Ok(tx.attempt())
        });

        assert_eq!((attempt.await.unwrap(), fixture.payments().await), (2, 1));
    }
}

async fn a_conflict_at_commit_is_rerun_on_the_same_connection<D: Pool>() {
    for witness in [Witness::Ledger, Witness::Xid, Witness::None] {
        let fixture = Fixture::new().await;
        fixture.sql("CREATE SEQUENCE commits").await;
        fixture
            .at_commit("IF nextval('commits') = 1 THEN RAISE serialization_failure; END IF")
            .await;
        let db = fixture.db_with::<D>(witness, fast()).await;
        let pid = "SELECT pg_backend_pid()::bigint";
        let backend = async || db.read(async |conn| D::number_on(conn, pid).await).await.unwrap();
        let before = backend().await;

        transact(db.with(), PAY).await.is(End::Ok, 2);
        assert_eq!(fixture.payments().await, 1);

        run(db.with(), Verb::Read, PAY).await.is(End::Ok, 1);
        assert_eq!((fixture.payments().await, backend().await), (2, before), "with {witness}");
    }
}

async fn a_contended_counter_equals_the_number_of_successes<D: Pool>() {
    let fixture = Fixture::new().await;
    fixture.create_counter().await;
    let policy = fast().conflict_attempts(3).build().unwrap();
    let db = Fixture::warm(fixture.builder::<D>(10).policy(policy)).await;

    let tasks = (0..10).map(async |_| {
        let mut calls = Vec::new();
        for _ in 0..20 {
            calls.push(transact(db.with().serializable(), COUNT).await);
        }
        calls
    });
    let (done, failed): (Vec<_>, Vec<_>) =
        join_all(tasks).await.into_iter().flatten().partition(|ran| ran.end == End::Ok);

    assert_eq!(fixture.counter().await, done.len() as i64);
    assert!(done.iter().any(|ran| ran.runs > 1), "nothing conflicted");
    for ran in failed {
        let failure = ran.is(EXHAUSTED, 3).failure();
        assert_eq!(failure.sqlstate(), Some("40001"));
        assert!(std::error::Error::source(failure).is_some());
    }
}

const ALWAYS_CONFLICTS: &str =
    "DO $$ BEGIN PERFORM nextval('runs'); RAISE serialization_failure; END $$";
const RUNS: &str = "SELECT last_value FROM runs";

#[tokio::test]
async fn fifty_callers_that_always_conflict_make_ten_attempts_each() {
    let fixture = Fixture::new().await;
    fixture.sql("CREATE SEQUENCE runs").await;
    let db = Fixture::warm(fixture.builder::<Sqlx>(10).policy(Policy::default())).await;

    for ran in join_all((0..50).map(|_| transact(db.with(), ALWAYS_CONFLICTS))).await {
        assert_eq!(ran.is(EXHAUSTED, 10).failure().attempts(), 10);
    }

    assert_eq!((fixture.number(RUNS).await, db.breaker()), (500, BreakerState::Closed));
}

#[tokio::test]
async fn endless_attempts_stop_with_the_window_or_with_the_caller() {
    let fixture = Fixture::new().await;
    fixture.sql("CREATE SEQUENCE runs").await;
    let endless = fast().conflict_attempts(u32::MAX);
    let db = fixture.db_with::<Sqlx>(Witness::Ledger, endless.clone()).await;

    tokio::select! {
        ran = transact(db.with(), ALWAYS_CONFLICTS) => panic!("{ran:?}"),
        _ = wait_until("it has retried", async || fixture.number(RUNS).await > 3) => {}
    }
    fixture.relay.record();
    let policy = endless.retry_window(Duration::from_millis(200)).build().unwrap();
    let windowed = fixture.builder::<Sqlx>(1).policy(policy).build().unwrap();
    let ran = transact(windowed.with(), "DO $$ BEGIN RAISE deadlock_detected; END $$").await;

    assert_eq!(ran.end, EXHAUSTED);
    // One that was on its way when the caller went may still have arrived.
    assert!(fixture.relay.statements().iter().filter(|sql| *sql == ALWAYS_CONFLICTS).count() <= 1);
}
