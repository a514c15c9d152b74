//! Work that crashes the server is not sent again and again.

use pgretry::{FailureKind, Outcome};
use pgretry_lab::{Cluster, Fault, Plan, Point, connect, wait_until};
use pgretry_testkit::{
    DieselBb8, DieselDeadpool, End, Fixture, PAY, Pool, STUCK, SeaOrm, Sqlx, TokioPostgres, Verb,
    fast, on_each_driver, run, transact,
};

/// The backend kills itself, which makes the postmaster end every session and recover.
const CRASH_FUNCTION: &str = "CREATE FUNCTION crash() RETURNS void LANGUAGE plpgsql AS $$ BEGIN \
    EXECUTE format('COPY (SELECT) TO PROGRAM ''kill -KILL %s''', pg_backend_pid()); END $$";

async fn crash_with<D: Pool>(cluster: &Cluster, verb: Verb) {
    let crashes = || cluster.log().matches("was terminated by signal 9").count();
    let fixture = Fixture::at(&cluster.url()).await;
    fixture.sql(CRASH_FUNCTION).await;
    fixture.install().await;
    // Enough attempts to wait out each recovery.
    let policy = fast().transient_attempts(10_000).build().unwrap();
    let db = fixture.builder::<D>(1).policy(policy).build().unwrap();
    let before = crashes();

    let ran = run(db.with().deadline(STUCK), verb, "SELECT crash()").await;
    let crashed = crashes() - before;
    assert!((2..=3).contains(&crashed), "{} {verb:?}: {crashed} crashes", D::NAME);
    let failure = ran.failure();
    assert_eq!(failure.kind(), FailureKind::Exhausted, "{failure}");
    assert!(failure.to_string().contains("crashed"), "{failure}");
    assert_ne!(failure.outcome(), Outcome::Committed);

    assert_eq!(transact(db.with(), PAY).await.end, End::Ok);
    wait_until("the server is up", async || connect(&fixture.url).await.is_ok()).await.unwrap();
}

#[tokio::test]
async fn work_that_crashes_the_server_runs_at_most_three_times() {
    let cluster = Cluster::builder().setting("shared_buffers", "4MB").start().await.unwrap();
    crash_with::<Sqlx>(&cluster, Verb::Transaction).await;
    crash_with::<Sqlx>(&cluster, Verb::Read).await;
    crash_with::<TokioPostgres>(&cluster, Verb::Keyed).await;
    crash_with::<DieselDeadpool>(&cluster, Verb::Statement).await;
    crash_with::<DieselBb8>(&cluster, Verb::Transaction).await;
    crash_with::<SeaOrm>(&cluster, Verb::Transaction).await;
    crash_with::<SeaOrm>(&cluster, Verb::Read).await;
}

async fn a_bad_link_is_not_taken_for_a_crash<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    let db = Fixture::warm(fixture.on(D::open(&fixture.relay.url(), 1))).await;
    let cuts =
        fixture.relay.inject_with(Plan::new(Point::statement(PAY), Fault::CutBefore).times(6));
    transact(db.with(), PAY).await.is(End::Ok, 7);
    assert_eq!((cuts.fired(), fixture.payments().await), (6, 1));
}

on_each_driver!(a_bad_link_is_not_taken_for_a_crash);
