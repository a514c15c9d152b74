//! A commit that the synchronous standby lacks would be lost in a failover.

use pgretry::{Outcome, Witness};
use pgretry_lab::{Cluster, Fault, Replication};
use pgretry_testkit::{Fixture, Sqlx, fast};

#[tokio::test]
async fn no_witness_says_committed_until_the_synchronous_standby_has_it() {
    let primary = Cluster::start().await.unwrap();
    let standby = primary.standby(Replication::Synchronous).await.unwrap();
    let fixture = Fixture::at(&primary.url()).await;
    let db = fixture.db_with::<Sqlx>(Witness::Auto, fast()).await;
    let waiting = "wait_event = 'SyncRep'";

    for witness in [Witness::Ledger, Witness::Xid] {
        let (ticket, late) = fixture.ticket::<Sqlx>(witness, Fault::DeliverLate).await;
        standby.stop().await.unwrap();
        // Cancelling the wait leaves it committed on the primary alone.
        tokio::join!(late.release(), async {
            fixture.wait_for_sessions(1, waiting).await;
            fixture
                .sql(&format!(
                    "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE {waiting}"
                ))
                .await;
        });

        let mut resolving = Box::pin(db.resolve(&ticket));
        tokio::select! {
            outcome = &mut resolving => panic!("{witness} did not wait: {outcome:?}"),
            () = fixture.wait_for_sessions(1, waiting) => {}
        }
        standby.restart().await.unwrap();

        assert_eq!(resolving.await.unwrap(), Outcome::Committed);
    }
    assert_eq!(fixture.payments().await, 2);
}
