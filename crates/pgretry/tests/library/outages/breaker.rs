//! The circuit breaker and the pool, with a real server behind them.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;
use pgretry::{BreakerState, Db, FailureKind, Witness};
use pgretry_lab::{Fault, Point, wait_until};
use pgretry_testkit::{
    COUNT, End, Fixture, NEVER, PAY, Pool, SeaOrm, Sqlx, Verb, fast, on_each_driver, run, transact,
    widening,
};

on_each_driver!(@and_blocking a_busy_pool_is_not_an_outage, a_connection_that_turned_read_only_is_replaced);

const OPEN: End = End::not_committed(FailureKind::BreakerOpen);

async fn opened(fixture: &Fixture, open_for: Duration) -> Db<Sqlx> {
    let policy = fast().breaker_min_attempts(1).breaker_threshold(0.01).transient_attempts(1);
    let db = fixture.db_with(Witness::Ledger, policy.breaker_open_for(open_for)).await;
    fixture.relay.inject(Point::statement(PAY), Fault::CutBefore);
    transact(db.with(), PAY).await.is(End::not_committed(FailureKind::Exhausted), 1);
    assert_ne!(db.breaker(), BreakerState::Closed);
    db
}

async fn half_open(fixture: &Fixture) -> Db<Sqlx> {
    let db = opened(fixture, Duration::from_millis(200)).await;
    wait_until("it is half open", async || db.breaker() == BreakerState::HalfOpen).await.unwrap();
    db
}

#[tokio::test]
async fn an_open_breaker_fails_calls_without_touching_the_database() {
    let fixture = Fixture::new().await;
    let db = opened(&fixture, NEVER).await;
    let traffic = || (fixture.relay.connections(), fixture.relay.round_trips());
    let before = traffic();

    for verb in [Verb::Transaction, Verb::Read, Verb::Statement] {
        let ran = run(db.with(), verb, PAY).await;
        assert!(ran.is(OPEN, 0).failure().retry_after().unwrap() > NEVER / 2);
    }

    assert_eq!(traffic(), before);
}

#[tokio::test]
async fn a_probe_that_meets_a_constraint_closes_the_breaker() {
    let fixture = Fixture::new().await;
    fixture.sql("ALTER TABLE payment ADD UNIQUE (n)").await;
    let db = half_open(&fixture).await;

    transact(db.with(), &format!("{PAY}; {PAY}")).await.is(End::Own, 1);

    assert_eq!(db.breaker(), BreakerState::Closed);
}

#[tokio::test]
async fn a_probe_that_is_dropped_frees_its_slot_at_once() {
    let fixture = Fixture::new().await;
    let db = half_open(&fixture).await;

    assert!(transact(db.with(), PAY).now_or_never().is_none());

    transact(db.with(), PAY).await.is(End::Ok, 1);
    assert_eq!(db.breaker(), BreakerState::Closed);
}

#[tokio::test]
async fn a_probe_that_panics_frees_its_slot_at_once() {
    let fixture = Fixture::new().await;
    let db = half_open(&fixture).await;

    let probe = db.transaction::<(), _>(async |_| std::panic::resume_unwind(Box::new("a bug")));
    assert!(AssertUnwindSafe(probe).catch_unwind().await.is_err());

    transact(db.with(), PAY).await.is(End::Ok, 1);
    assert_eq!(db.breaker(), BreakerState::Closed);
}

#[tokio::test]
async fn a_probe_that_hangs_loses_its_slot() {
    let fixture = Fixture::new().await;
    let db = half_open(&fixture).await;
    let mut hanging = transact(db.with(), PAY);
    assert!((&mut hanging).now_or_never().is_none());

    // The probe is not polled again. It may hold the one connection, so admission is what counts.
    let admitted = wait_until("another probe is admitted", async || {
        transact(db.with().deadline(Duration::from_millis(50)), PAY).await.end != OPEN
    });

    admitted.await.unwrap();
}

async fn a_busy_pool_is_not_an_outage<D: Pool>() {
    for patience in widening() {
        let fixture = Fixture::new().await;
        fixture.create_counter().await;
        let policy = fast().breaker_min_attempts(1).breaker_threshold(0.01).breaker_open_for(NEVER);
        let policy = policy.checkout_timeout(patience * 3).build().unwrap();
        let db = fixture.builder::<D>(1).policy(policy).build().unwrap();
        let holder = fixture.connect().await;
        holder.batch_execute("BEGIN; LOCK counter").await.unwrap();

        let others = async {
            fixture.wait_for_sessions(1, "wait_event_type = 'Lock'").await;
            let hurried = transact(db.with().deadline(Duration::from_millis(30)), PAY).await;
            (hurried, transact(db.with(), PAY).await)
        };
        tokio::select! {
            // It could not even connect in that time.
            _ = transact(db.with(), COUNT) => continue,
            (hurried, patient) = others => {
                hurried.is(End::not_committed(FailureKind::DeadlineExceeded), 0);
                patient.is(End::not_committed(FailureKind::PoolBusy), 0);
            }
        }
        assert_eq!(db.breaker(), BreakerState::Closed);
        break;
    }
}

async fn a_connection_that_turned_read_only_is_replaced<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = fixture.db_with::<D>(Witness::Ledger, fast()).await;

    for verb in [Verb::Transaction, Verb::Statement] {
        run(db.with(), Verb::Read, "SET default_transaction_read_only = on").await.is(End::Ok, 1);
        let ran = run(db.with(), verb, PAY).await;
        // SeaORM's connection can only be closed once it is back in the pool.
        assert!(ran.end == End::Ok && ran.runs > 1, "{ran:?}");
    }
    transact(db.with(), &format!("SET TRANSACTION READ ONLY; {PAY}")).await.is(End::Own, 1);

    assert_eq!(fixture.payments().await, 2);
}

#[tokio::test]
async fn sea_orms_statement_that_got_no_connection_did_not_commit() {
    for patience in widening() {
        let fixture = Fixture::new().await;
        let options = ::sqlx::postgres::PgPoolOptions::new().max_connections(1);
        let pool =
            options.acquire_timeout(patience * 3).connect_lazy(&fixture.relay.url()).unwrap();
        let builder = Db::builder(SeaOrm::from(pool.clone())).schema(&fixture.schema);
        let db = builder.policy(fast().build().unwrap()).build().unwrap();
        let looked = run(db.with(), Verb::Statement, "SELECT 1").await.end == End::Ok;
        let (true, Ok(_in_use)) = (looked, pool.acquire().await) else { continue };

        run(db.with(), Verb::Statement, PAY).await.is(End::not_committed(FailureKind::PoolBusy), 1);
        break;
    }
}
