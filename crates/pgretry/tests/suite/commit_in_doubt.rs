//! The reply to COMMIT does not arrive.

use pgretry::Witness;
use pgretry_lab::{Fault, Point};

use crate::support::{PAY, Pool, Rig};

on_each_driver!(a_lost_commit_or_reply_leaves_one_row, a_key_recovers_its_own_lost_reply);

async fn a_lost_commit_or_reply_leaves_one_row<D: Pool>() {
    for witness in [Witness::Ledger, Witness::Xid] {
        for (fault, attempts) in [(Fault::CutBefore, 2), (Fault::CutAfter, 1)] {
            let rig = Rig::new().await;
            let db = rig.builder::<D>(1).witness(witness).build().unwrap();
            db.install().await.unwrap();
            let cut = rig.relay.inject(Point::Commit, fault);

            assert_eq!(Rig::pay(&db).await.unwrap(), attempts, "{} with {witness}", D::NAME);
            assert_eq!((cut.fired(), rig.payments().await), (1, 1));
        }
    }
}

async fn a_key_recovers_its_own_lost_reply<D: Pool>() {
    let rig = Rig::new().await;
    let db = rig.db::<D>().await;
    let cut = rig.relay.inject(Point::Commit, Fault::CutAfter);
    let sql = format!("{PAY} RETURNING n");

    let first = db.keyed("k", async |tx| D::number(tx, &sql).await).await.unwrap();
    let again = db.keyed("k", async |tx| D::number(tx, &sql).await).await.unwrap();

    assert_eq!((first.value, first.replayed, again.value, again.replayed), (1, false, 1, true));
    assert_eq!((cut.fired(), rig.payments().await), (1, 1));
}
