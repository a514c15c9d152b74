//! What only the whole server shows: its log, and its absence.

use pgretry::{BreakerState, Db, FailureKind, Witness};
use pgretry_lab::Cluster;
use pgretry_testkit::{
    DieselBb8, DieselDeadpool, End, Fixture, NEVER, PAY, Pool, SeaOrm, Sqlx, TokioPostgres, Verb,
    fast, run, transact,
};

async fn succeed_in_every_way<D: Pool>(fixture: &Fixture) {
    for witness in [Witness::Ledger, Witness::Xid, Witness::None] {
        let db = fixture.db_with::<D>(witness, fast()).await;
        transact(db.with(), PAY).await.is(End::Ok, 1);
        transact(db.with().serializable().deadline(NEVER), PAY).await.is(End::Ok, 1);
        transact(db.with().read_only(), "SELECT 1").await.is(End::Ok, 1);
        // On the one connection, so whatever the driver sends on release has arrived by then.
        run(db.with(), Verb::Statement, PAY).await.is(End::Ok, 1);
    }
}

#[tokio::test]
async fn successful_calls_leave_no_warning_in_the_log() {
    let cluster = Cluster::start().await.unwrap();
    let fixture = Fixture::at(&cluster.url()).await;
    let complaints =
        || cluster.log().matches("WARNING:").count() + cluster.log().matches("ERROR:").count();

    succeed_in_every_way::<Sqlx>(&fixture).await;
    succeed_in_every_way::<TokioPostgres>(&fixture).await;
    succeed_in_every_way::<DieselDeadpool>(&fixture).await;
    succeed_in_every_way::<DieselBb8>(&fixture).await;
    succeed_in_every_way::<SeaOrm>(&fixture).await;

    assert_eq!(complaints(), 0, "{}", cluster.log());
    fixture.sql("ROLLBACK").await;
    assert_eq!(complaints(), 1, "a stray ROLLBACK would have shown");
}

async fn find_it_down<D: Pool>(url: &str) {
    let policy = fast().transient_attempts(2).breaker_min_attempts(2).breaker_window(NEVER);
    let policy = policy.breaker_open_for(NEVER).build().unwrap();
    let db = Db::builder(D::open(url, 1)).policy(policy).build().unwrap();

    let ran = transact(db.with(), PAY).await;

    let failure = ran.is(End::not_committed(FailureKind::Exhausted), 0).failure();
    assert_eq!(failure.rule(), Some("connection_lost"), "{}", D::NAME);
    assert!(matches!(db.breaker(), BreakerState::Open { .. }), "{}", D::NAME);
}

#[tokio::test]
async fn a_server_that_is_down_is_a_lost_connection_and_opens_the_breaker() {
    let cluster = Cluster::start().await.unwrap();
    cluster.stop().await.unwrap();
    let url = cluster.url();

    tokio::join!(
        find_it_down::<Sqlx>(&url),
        find_it_down::<TokioPostgres>(&url),
        find_it_down::<DieselDeadpool>(&url),
        find_it_down::<DieselBb8>(&url),
        find_it_down::<SeaOrm>(&url),
    );
}
