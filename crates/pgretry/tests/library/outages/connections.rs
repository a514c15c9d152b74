//! The connections that pgretry opens for itself, and what they leave behind.

use std::time::Duration;

use futures_util::future::join_all;
use pgretry::{Db, FailureKind, Outcome};
use pgretry_lab::{Fault, Plan, Point, Relay, ServerError, wait_until};
use pgretry_testkit::{
    Fixture, LONG_TIMEOUT, Pool, Queries, Sqlx, TokioPostgres, failed, installed, patient,
    pay_once, pooled_db,
};

const SHORT: Duration = Duration::from_millis(500);

fn sent(fixture: &Fixture, text: &str) -> usize {
    fixture.relay.statements().iter().filter(|sql| sql.contains(text)).count()
}

#[tokio::test]
async fn at_most_eight_resolvers_connect_beside_the_pool() {
    const QUESTION: &str = "SET token = k.token";
    let fixture = Fixture::new().await;
    let db =
        installed(fixture.builder::<TokioPostgres>(12).policy(patient().build().unwrap())).await;
    let unheard =
        fixture.relay.inject_with(Plan::new(Point::Commit, Fault::SilenceAfter).times(12));
    fixture.relay.record();

    let calls = join_all((0..12).map(async |n| pay_once(db.with(), &n.to_string()).await));
    let (paid, ()) = tokio::join!(calls, async {
        wait_until("all have committed", async || fixture.payments().await == 12).await.unwrap();
        fixture.sql("BEGIN; SELECT FROM idempotency_keys FOR UPDATE").await;
        let before = fixture.relay.connections();
        unheard.release().await;
        wait_until("the resolvers wait", async || sent(&fixture, QUESTION) >= 8).await.unwrap();
        // The watch may have up to three.
        assert!(fixture.relay.connections() - before < 12 && sent(&fixture, QUESTION) == 8);
        fixture.sql("ROLLBACK").await;
    });

    assert!(paid.into_iter().all(|paid| !paid.unwrap().1));
    assert_eq!(fixture.payments().await, 12);
}

#[tokio::test]
async fn a_resolver_falls_back_on_the_pool_when_the_server_is_full() {
    let fixture = Fixture::new().await;
    let db = pooled_db::<TokioPostgres>(&fixture, patient()).await;
    let full = ServerError::new("53300", "sorry, too many clients already").fatal();
    let refusals =
        fixture.relay.inject_with(Plan::new(Point::Connect, Fault::Error(full)).always());
    // This leaves the outcome in doubt, and the pooled connection usable.
    let ambiguous = ServerError::new("40003", "result is ambiguous");
    fixture.relay.inject(Point::Commit, Fault::ErrorAfter(ambiguous));

    assert_eq!(pay_once(db.with(), "k").await.unwrap(), (1, false));
    assert!(refusals.fired() > 0);
}

#[tokio::test]
async fn the_server_ends_a_stranded_attempt_and_a_stranded_resolver() {
    let fixture = Fixture::new().await;
    let policy = patient().commit_timeout(SHORT).step_timeout(2 * SHORT).build().unwrap();
    // A result that is stored before COMMIT is sent limits the wait for that COMMIT.
    let db = installed(fixture.builder::<Sqlx>(4).policy(policy)).await;

    let attempt = fixture.relay.inject(Point::Commit, Fault::Strand);
    assert_eq!(pay_once(db.with(), "a").await.unwrap(), (1, false));

    fixture.relay.inject(Point::Commit, Fault::CutAfter);
    let resolver = fixture.relay.inject(Point::Commit, Fault::Strand);
    assert_eq!(pay_once(db.with(), "b").await.unwrap(), (2, false));

    assert_eq!((attempt.fired(), resolver.fired(), fixture.payments().await), (1, 1, 2));
}

#[tokio::test]
async fn a_resolver_that_gave_up_does_not_stay_in_the_lock_queue() {
    let fixture = Fixture::new().await;
    let policy = patient().step_timeout(2 * SHORT).resolution_timeout(2 * SHORT);
    let db = pooled_db::<Sqlx>(&fixture, policy).await;
    let _strand = fixture.relay.inject(Point::Commit, Fault::Strand);

    failed(pay_once(db.with(), "k").await, FailureKind::InDoubt, Outcome::Unknown);

    let active = format!(
        "pg_stat_activity WHERE application_name = '{}' AND state = 'active'",
        fixture.schema
    );
    let count = async || fixture.direct.count(&active).await;
    // The stranded attempt ends by itself after `LONG_TIMEOUT`, and would empty the queue too.
    let gone = wait_until("the resolver has left", async || count().await == 0);
    tokio::time::timeout(LONG_TIMEOUT / 2, gone).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_replay_reads_at_read_committed_whatever_the_sessions_default() {
    let fixture = Fixture::new().await;
    let policy = patient().conflict_attempts(1).build().unwrap();
    let db = installed(fixture.builder::<Sqlx>(1).policy(policy)).await;
    let strict = "SET default_transaction_isolation = serializable";
    db.read(async |conn| Sqlx::execute_on(conn, strict).await).await.unwrap();
    pay_once(db.with(), "k").await.unwrap();
    fixture.sql("BEGIN; SELECT FROM idempotency_keys FOR UPDATE").await;

    let (replay, ()) = tokio::join!(pay_once(db.with(), "k"), async {
        fixture.wait_for_a_blocked_backend().await;
        fixture.sql("UPDATE idempotency_keys SET token = token; COMMIT").await;
    });

    assert_eq!(replay.unwrap(), (1, true));
}

#[tokio::test]
async fn a_pool_in_full_use_is_no_outage() {
    let fixture = Fixture::new().await;
    let pool = Sqlx::open(&fixture.relay.url(), 1);
    let _held = pool.acquire().await.unwrap();
    let policy = patient().checkout_timeout(SHORT).transient_attempts(1).build().unwrap();
    let db = Db::builder(pool.clone()).policy(policy).build().unwrap();

    failed(Fixture::pay(&db).await, FailureKind::PoolBusy, Outcome::NotCommitted);
    fixture.relay.set_down(true);
    // The latest check is believed for a second.
    let kind = async || Fixture::pay(&db).await.unwrap_err().failure().unwrap().kind();
    wait_until("the outage shows", async || kind().await == FailureKind::Exhausted).await.unwrap();
}

#[tokio::test]
async fn the_idle_connections_of_a_node_that_was_left_are_closed() {
    let fixture = Fixture::new().await;
    let other = Relay::start(&fixture.relay.url()).await.unwrap();
    let first = TokioPostgres::open(&other.url(), 2);
    let builder = Db::builder(first.clone()).node(TokioPostgres::open(&fixture.relay.url(), 1));
    let db = installed(builder.schema(&fixture.schema).policy(patient().build().unwrap())).await;
    drop((first.get().await.unwrap(), first.get().await.unwrap()));
    let asked_if_writable = Point::statement("pg_is_in_recovery");
    other.inject_with(Plan::new(asked_if_writable, Fault::CutBefore).always());
    let cut = other.inject(Point::Begin, Fault::CutBefore);

    assert_eq!((Fixture::pay(&db).await.unwrap(), cut.fired()), (2, 1));

    assert_eq!(first.status().size, 0);
}
