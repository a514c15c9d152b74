//! A call inside another call's closure.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context, anyhow};
use pgretry::{Db, FailureKind};
use pgretry_lab::{Fault, Point};
use pgretry_testkit::{End, Fixture, PAY, Pool, Sqlx, Verb, fast, run};

const CONFLICT: &str = "DO $$ BEGIN RAISE serialization_failure; END $$";

async fn db(fixture: &Fixture) -> (Db<Sqlx>, Db<Sqlx, anyhow::Error>) {
    let policy = fast().conflict_attempts(3).build().unwrap();
    let db = Fixture::warm(fixture.builder(2).policy(policy)).await;
    (db.clone(), db.with_error())
}

#[tokio::test]
async fn nested_attempts_do_not_multiply() {
    let fixture = Fixture::new().await;
    let (inner, outer) = db(&fixture).await;
    let runs = AtomicU32::new(0);

    let call = outer.transaction(async |_| {
        let ran = run(inner.with(), Verb::Read, CONFLICT).await;
        runs.fetch_add(ran.runs, SeqCst);
        Err::<(), _>(ran.failure().clone()).context("looking up the price")
    });

    assert_eq!(End::of(&call.await), End::not_committed(FailureKind::Exhausted));
    assert_eq!(runs.load(SeqCst), 3);
}

#[tokio::test]
async fn a_nested_write_is_refused_unless_it_is_safe_to_repeat() {
    let fixture = Fixture::new().await;
    let (inner, outer) = db(&fixture).await;
    let (another, _) = db(&fixture).await;

    let call = outer.transaction(async |_| {
        for verb in [Verb::Transaction, Verb::Statement] {
            run(inner.with(), verb, PAY).await.is(End::not_committed(FailureKind::Nested), 0);
            run(inner.with().idempotent(), verb, PAY).await.is(End::Ok, 1);
            run(another.with(), verb, PAY).await.is(End::Ok, 1);
        }
        inner.keyed("key", async |tx| Sqlx::execute(tx, PAY).await).await?;
        let through_another =
            another.read(async |_| Ok(run(inner.with(), Verb::Statement, PAY).await));
        through_another.await?.is(End::not_committed(FailureKind::Nested), 0);
        Ok(())
    });

    call.await.unwrap();
    assert_eq!(fixture.payments().await, 5);
}

#[tokio::test]
async fn a_nested_calls_lost_link_reruns_the_outer_call_only_if_it_is_passed_on() {
    let fixture = Fixture::new().await;
    let (inner, outer) = db(&fixture).await;

    for (passed_on, end) in [(false, End::Own), (true, End::Ok)] {
        let cut = fixture.relay.inject(Point::statement("TABLE payment"), Fault::CutBefore);
        let call = outer.transaction(async |tx| {
            Sqlx::execute(tx, PAY).await?;
            match run(inner.with(), Verb::Read, "TABLE payment").await.failure {
                Some(failure) if passed_on => Err(failure.into()),
                Some(_) => Err(anyhow!("declined")),
                None => Ok(()),
            }
        });
        assert_eq!((End::of(&call.await), cut.fired()), (end, 1));
    }

    assert_eq!(fixture.payments().await, 1);
}

#[tokio::test]
async fn a_nested_conflict_does_not_rerun_a_statement_that_has_committed() {
    let fixture = Fixture::new().await;
    let (inner, outer) = db(&fixture).await;
    // Not a DO block, whose error would be doubted anyway.
    let body = CONFLICT.trim_start_matches("DO");
    fixture.sql(&format!("CREATE FUNCTION lose() RETURNS void LANGUAGE plpgsql AS {body}")).await;

    let call = outer.statement(async |conn| {
        Sqlx::execute_on(conn, PAY).await?;
        Err::<(), _>(run(inner.with(), Verb::Read, "SELECT lose()").await.failure().clone().into())
    });

    assert_eq!((End::of(&call.await), fixture.payments().await), (End::IN_DOUBT, 1));
}
