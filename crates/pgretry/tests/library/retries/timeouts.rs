//! Silent sockets, deadlines, and locks that an orphan holds.

use std::time::Duration;

use pgretry::{Db, FailureKind, Isolation, Outcome, Witness};
use pgretry_lab::{Fault, Point, ServerError, wait_until};
use pgretry_testkit::{
    COUNT, End, Fixture, NEVER, PAY, Pool, Sqlx, Verb, fast, on_each_driver, run, transact,
    widening,
};

on_each_driver!(@and_blocking
    a_deadline_ends_a_call_on_a_silent_socket,
    its_own_steps_have_time_limits,
    a_deadline_ends_the_servers_side_too,
    a_rerun_does_not_hang_behind_its_own_orphan,
    options_reach_the_transaction_and_end_with_it,
);

const TOO_LATE: End = End::not_committed(FailureKind::DeadlineExceeded);
const FAILS: &str = "SELECT 1 / 0";

async fn a_deadline_ends_a_call_on_a_silent_socket<D: Pool>() {
    let fixture = Fixture::new().await;
    fixture.db::<D>().await;
    for (point, fault, sql) in [
        (Point::Connect, Fault::Silence, PAY),
        (Point::Begin, Fault::Silence, PAY),
        (Point::statement(PAY), Fault::SilenceAfter, PAY),
        (Point::Commit, Fault::Silence, PAY),
        (Point::Commit, Fault::SilenceAfter, PAY),
        (Point::statement("ROLLBACK"), Fault::Silence, FAILS),
    ] {
        for deadline in widening() {
            let policy = fast().step_timeout(NEVER).commit_timeout(NEVER).checkout_timeout(NEVER);
            let builder = fixture.builder::<D>(2).policy(policy.build().unwrap());
            let cold = point == Point::Connect;
            let db = if cold { builder.build().unwrap() } else { Fixture::warm(builder).await };
            let before = fixture.payments().await;
            let silence = fixture.relay.inject(point.clone(), fault.clone());

            let ran = transact(db.with().deadline(deadline), sql).await;

            silence.cancel();
            if silence.fired() == 0 {
                continue;
            }
            silence.wait().await;
            if ran.end == End::Ok && !cold {
                // The fault met another connection, such as one that an earlier round left at work.
                silence.release().await;
                continue;
            }
            let paid = fixture.payments().await - before;
            if point == Point::Commit {
                let ticket = ran.is(End::IN_DOUBT, 1).failure().ticket().unwrap();
                let outcome = db.resolve(ticket).await.unwrap();
                assert_eq!(outcome, [Outcome::NotCommitted, Outcome::Committed][paid as usize]);
            } else if ran.end != End::Ok {
                // bb8 opens another connection beside one that is silent.
                assert_eq!((ran.end, paid), (TOO_LATE, 0), "at {point:?}: {}", ran.error);
            }
            if cold {
                silence.release().await;
            }
            assert_eq!(transact(db.with(), PAY).await.end, End::Ok, "others go on");
            silence.release().await;
            break;
        }
    }
}

async fn its_own_steps_have_time_limits<D: Pool>() {
    for point in [Point::Begin, Point::statement("pg_current_xact_id()"), Point::Commit] {
        let fixture = Fixture::new().await;
        let limit = Duration::from_millis(400);
        let policy = fast().step_timeout(limit).commit_timeout(limit).checkout_timeout(limit);
        let policy = policy.transient_attempts(200).build().unwrap();
        let db = fixture.builder::<D>(8).witness(Witness::Xid).policy(policy).build().unwrap();
        let silence = fixture.relay.inject(point, Fault::SilenceAfter);

        let ran = transact(db.with(), PAY).await;

        assert_eq!(
            (ran.end, silence.fired(), fixture.payments().await),
            (End::Ok, 1, 1),
            "{ran:?}"
        );
    }
}

#[tokio::test]
async fn a_silent_rollback_costs_only_its_connection() {
    let fixture = Fixture::new().await;
    let policy = fast().step_timeout(Duration::from_millis(400)).transient_attempts(200);
    let db = fixture.builder::<Sqlx>(1).policy(policy.build().unwrap()).build().unwrap();
    let silence = fixture.relay.inject(Point::Rollback, Fault::Silence);

    transact(db.with(), FAILS).await.is(End::Own, 1);

    assert_eq!((silence.fired(), transact(db.with(), PAY).await.end), (1, End::Ok));
}

async fn a_deadline_ends_the_servers_side_too<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = fixture.db_with::<D>(Witness::Ledger, fast()).await;
    fixture.relay.record();
    let sql = format!("{PAY}; SELECT pg_sleep(3600)");

    for deadline in widening() {
        assert_eq!(transact(db.with().deadline(deadline), &sql).await.end, TOO_LATE);
        if fixture.relay.statements().contains(&sql) {
            break;
        }
    }

    fixture.wait_for_sessions(0, "xact_start IS NOT NULL").await;
    assert_eq!(fixture.payments().await, 0);
}

async fn a_rerun_does_not_hang_behind_its_own_orphan<D: Pool>() {
    for window in widening() {
        let fixture = Fixture::new().await;
        fixture.create_counter().await;
        fixture.db::<D>().await;
        let policy = fast().retry_window(window * 3).build().unwrap();
        let db = fixture.builder::<D>(1).policy(policy).build().unwrap();
        let orphan = fixture.relay.inject(Point::Commit, Fault::Strand);

        let ran = transact(db.with(), COUNT).await;

        if ran.runs == 2 {
            assert!(ran.is(End::Own, 2).error.contains("lock timeout"), "{}", ran.error);
            fixture.wait_for_sessions(1, "backend_xid IS NOT NULL").await;
            orphan.release().await;
            assert_eq!(fixture.counter().await, 0);
            break;
        }
    }
}

/// Fails unless the condition holds.
fn check(condition: &str) -> String {
    format!("DO $$ BEGIN ASSERT {condition}; END $$")
}

async fn options_reach_the_transaction_and_end_with_it<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = fixture.db_with::<D>(Witness::Ledger, fast()).await;
    let settings = "concat_ws(',', current_setting('transaction_isolation'), \
        current_setting('transaction_read_only'), current_setting('statement_timeout') <> '0', \
        current_setting('idle_in_transaction_session_timeout') <> '0')";

    for (options, expected) in [
        (db.with().serializable().read_only().deadline(NEVER), "serializable,on,t,t"),
        (db.with().isolation(Isolation::RepeatableRead), "repeatable read,off,f,f"),
        (db.with().attempt_timeout(NEVER), "read committed,off,t,t"),
        (db.with(), "read committed,off,f,f"),
    ] {
        transact(options, &check(&format!("{settings} = '{expected}'"))).await.is(End::Ok, 1);
    }
    transact(db.with().read_only(), PAY).await.is(End::Own, 1);
}

#[tokio::test]
async fn a_sessions_stricter_timeout_is_not_loosened() {
    let fixture = Fixture::new().await;
    let url = fixture.relay.url().replace("options=", "options=-cstatement_timeout%3D5min%20");
    let db = Db::builder(Sqlx::open(&url, 1)).schema(&fixture.schema).build().unwrap();

    let sql = check("current_setting('statement_timeout') = '5min'");
    transact(db.with().deadline(NEVER), &sql).await.is(End::Ok, 1);
}

#[tokio::test]
async fn an_attempt_that_times_out_is_rerun() {
    let fixture = Fixture::new().await;
    let db = fixture.db_with::<Sqlx>(Witness::Ledger, fast().transient_attempts(200)).await;

    let call = db.with().attempt_timeout(Duration::from_millis(400)).transaction(async |tx| {
        Sqlx::execute(tx, PAY).await?;
        if tx.attempt() == 1 {
            std::future::pending::<()>().await;
        }
        Ok(tx.attempt())
    });

    assert!(call.await.unwrap() > 1);
    assert_eq!(fixture.payments().await, 1);
}

#[tokio::test]
async fn commit_is_not_sent_once_the_time_is_up() {
    let fixture = Fixture::new().await;
    let db = fixture.db_with::<Sqlx>(Witness::Ledger, fast()).await;
    let deadline = Duration::from_millis(300);

    // It blocks the thread, so no timer can interrupt it.
    let call = db.with().deadline(deadline).transaction(async |tx| {
        Sqlx::execute(tx, PAY).await.map(|()| std::thread::sleep(deadline))
    });

    assert_eq!((End::of(&call.await), fixture.payments().await), (TOO_LATE, 0));
}

#[tokio::test]
async fn the_retry_window_does_not_interrupt_work() {
    let fixture = Fixture::new().await;
    let policy = fast().retry_window(Duration::from_millis(100)).build().unwrap();
    let db = fixture.builder::<Sqlx>(1).policy(policy).build().unwrap();

    transact(db.with(), &format!("{PAY}; SELECT pg_sleep(0.2)")).await.is(End::Ok, 1);
}

#[tokio::test]
async fn no_connection_is_held_during_a_sleep() {
    let fixture = Fixture::new().await;
    let policy = fast().conflict_first_delay(NEVER).conflict_max_delay(NEVER);
    let db = fixture.db_with::<Sqlx>(Witness::Ledger, policy.retry_window(NEVER * 2)).await;
    let conflict = Fault::Error(ServerError::new("40P01", "deadlock detected"));
    let conflict = fixture.relay.inject(Point::statement(PAY), conflict);

    let other = async {
        wait_until("the first has conflicted", async || conflict.fired() == 1).await.unwrap();
        run(db.with(), Verb::Statement, PAY).await
    };
    tokio::select! {
        ran = transact(db.with(), PAY) => panic!("it should be asleep: {ran:?}"),
        ran = other => assert_eq!(ran.end, End::Ok),
    }
}

#[tokio::test]
async fn a_deadline_beyond_the_servers_range_is_no_error() {
    let fixture = Fixture::new().await;
    let db = fixture.db_with::<Sqlx>(Witness::Ledger, fast()).await;

    for deadline in [NEVER * 24 * 365, Duration::MAX] {
        transact(db.with().deadline(deadline), PAY).await.is(End::Ok, 1);
    }
    transact(db.with().deadline(Duration::ZERO), PAY).await.is(TOO_LATE, 0);
}

#[tokio::test]
async fn a_silent_ping_after_an_error_at_commit_leaves_it_in_doubt() {
    for limit in widening() {
        let fixture = Fixture::new().await;
        let policy = fast().step_timeout(limit).build().unwrap();
        let db = fixture.builder::<Sqlx>(1).witness(Witness::None).policy(policy).build().unwrap();
        if transact(db.with(), "TABLE payment").await.end != End::Ok {
            continue;
        }
        let error = Fault::Error(ServerError::new("40P01", "deadlock detected"));
        fixture.relay.inject(Point::Commit, error);
        let silence = fixture.relay.inject(Point::statement("SELECT 1"), Fault::Silence);

        let ran = transact(db.with(), PAY).await;

        ran.is(End::IN_DOUBT, 1);
        assert_eq!(silence.fired(), 1);
        break;
    }
}
