//! A commit that the synchronous standby lacks would be lost in a failover.

use pgretry::{Outcome, Witness};
use pgretry_lab::{Cluster, Fault, Replication};

use crate::support::{Rig, Sqlx, brisk};

#[tokio::test]
async fn no_witness_says_committed_until_the_synchronous_standby_has_it() {
    let primary = Cluster::start().await.unwrap();
    let standby = primary.standby(Replication::Synchronous).await.unwrap();
    let rig = Rig::at(&primary.url()).await;
    let db = rig.db_with::<Sqlx>(Witness::Auto, brisk()).await;
    let waiting = "wait_event = 'SyncRep'";

    for witness in [Witness::Ledger, Witness::Xid] {
        let (ticket, late) = rig.ticket::<Sqlx>(witness, Fault::DeliverLate).await;
        standby.stop().await.unwrap();
        // Cancelling the wait leaves it committed on the primary alone.
        tokio::join!(late.release(), async {
            rig.wait_for_sessions(1, waiting).await;
            rig.sql(&format!(
                "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE {waiting}"
            ))
            .await;
        });

        let mut resolving = Box::pin(db.resolve(&ticket));
        tokio::select! {
            outcome = &mut resolving => panic!("{witness} did not wait: {outcome:?}"),
            () = rig.wait_for_sessions(1, waiting) => {}
        }
        standby.restart().await.unwrap();

        assert_eq!(resolving.await.unwrap(), Outcome::Committed);
    }
    assert_eq!(rig.payments().await, 2);
}
