//! Cancelling a wait for a standby would show others a commit that a failover can still lose.

use pgretry_lab::{Cluster, wait_until};
use pgretry_testkit::{Fixture, PAY, Pool, TokioPostgres, Verb, abandon, run};

#[tokio::test]
async fn a_dropped_statement_keeps_waiting_for_its_standby() {
    let builder = Cluster::builder().setting("synchronous_standby_names", "absent");
    let cluster = builder.setting("synchronous_commit", "local").start().await.unwrap();
    let fixture = Fixture::at(&cluster.url()).await;
    let url = fixture.relay.url().replace("options=", "options=-csynchronous_commit%3Don%20");
    let db = fixture.on(TokioPostgres::open(&url, 1)).build().unwrap();
    let waiting = "wait_event = 'SyncRep'";
    fixture.relay.record();
    abandon(run(db.with(), Verb::Statement, PAY), fixture.wait_for_sessions(1, waiting)).await;

    let asked =
        || fixture.relay.statements().iter().filter(|s| s.contains("pg_stat_activity")).count();
    let decided = async || asked() > 1 || fixture.payments().await > 0;
    wait_until("pgretry has decided about a cancel", decided).await.unwrap();
    assert_eq!((fixture.sessions(waiting).await, fixture.payments().await), (1, 0));
}
