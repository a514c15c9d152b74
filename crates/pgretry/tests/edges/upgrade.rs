//! `install` on the tables of the first release, whose processes may still be running.

use pgretry::{Db, Outcome, Witness};
use pgretry_lab::{Fault, Point};

use crate::common::*;
use crate::support::{End, PAY, Pool, Rig, transact};

const FIRST_TABLES: &str = include_str!("../cluster/fixtures/tables-v1.sql");
const FIRST_ROWS: &str = include_str!("../cluster/fixtures/rows-v1.sql");
const FIRST_TICKETS: &str = include_str!("../cluster/fixtures/tickets-v1.txt");

/// How the first release marks a commit.
const OLD_MARKER: &str = "CALL record_commit(4102444800, gen_random_uuid())";

async fn rig_of_the_first_release() -> Rig {
    let rig = rig().await;
    let [name, text] = ['"', '\''].map(|quote| format!("{quote}{}{quote}", rig.schema));
    rig.sql(&FIRST_TABLES.replace("\"pgretry\"", &name).replace("'pgretry'", &text)).await;
    rig.sql(FIRST_ROWS).await;
    rig
}

/// Pays through a lost reply, and tells whether the new function made the marker.
async fn uses_the_function<D: Pool>(rig: &Rig, db: &Db<D>) -> bool {
    let before = rig.payments().await;
    rig.relay.record();
    let lost = rig.relay.inject(Point::Commit, Fault::CutAfter);
    transact(db.with(), PAY).await.is(End::Ok, 1);
    assert_eq!((lost.fired(), rig.payments().await), (1, before + 1));
    rig.relay.statements().iter().any(|sql| sql.contains(".mark_token("))
}

async fn install_upgrades_in_place_without_waiting_for_a_running_commit<D: Pool>() {
    let rig = rig_of_the_first_release().await;
    let db = rig.builder::<D>(1).witness(Witness::Ledger).build().unwrap();
    assert!(!uses_the_function(&rig, &db).await);
    let contents = "SELECT hashtext(concat((SELECT array_agg(i) FROM installation i), \
                    (SELECT array_agg(k) FROM idempotency_keys k), \
                    (SELECT array_agg(l ORDER BY token) FROM commit_ledger l)))::bigint";
    let before = rig.number(contents).await;

    let old_process = rig.holding(OLD_MARKER).await;
    for _ in 0..2 {
        tokio::time::timeout(STUCK, db.install()).await.unwrap().unwrap();
    }
    assert_eq!(rig.number(contents).await, before);
    old_process.batch_execute(&format!("COMMIT; {OLD_MARKER}")).await.unwrap();

    assert!(uses_the_function(&rig, &db).await);
    let committed = FIRST_TICKETS.split(' ').next().unwrap().parse().unwrap();
    assert_eq!(db.resolve(&committed).await.unwrap(), Outcome::Committed);
}

async fn a_role_that_does_not_own_the_tables_does_without_the_upgrade<D: Pool>() {
    let rig = rig_of_the_first_release().await;
    let db = rig.on(D::open(&rig.login().await, 1)).witness(Witness::Ledger).build().unwrap();
    db.install().await.unwrap();
    assert!(!uses_the_function(&rig, &db).await);
}

on_each_driver!(
    install_upgrades_in_place_without_waiting_for_a_running_commit,
    a_role_that_does_not_own_the_tables_does_without_the_upgrade,
);
