//! A lock on one of pgretry's tables holds up only the calls that cannot do without it.

use pgretry::Witness;
use pgretry_lab::{Fault, Point, wait_until};
use pgretry_testkit::{
    BLOCKED, End, Fixture, PAY, Pool, STUCK, TABLES, Verb, fast, for_each_case, on_each_driver,
    run, transact, work,
};

async fn calls_without_a_key_go_on<D: Pool>() {
    let cases = TABLES.into_iter().flat_map(|table| [(table, false), (table, true)]);
    for_each_case(cases, async |fixture, (table, warm)| {
        let db = fixture.db::<D>().await;
        let _lock = fixture.holding(&format!("LOCK {table}")).await;
        for verb in [Verb::Read, Verb::Statement, Verb::Transaction] {
            let db = if warm { db.clone() } else { fixture.cold(1) };
            let ran = run(db.with().deadline(STUCK), verb, work(verb).0).await;
            assert_eq!(ran.end, End::Ok, "{verb:?}, {table}, warm: {warm}: {}", ran.error);
        }
        assert_eq!(fixture.payments().await, 2);
    })
    .await;
}

/// A login that can take no other role sends no probe, so the marker itself meets the lock.
async fn a_plain_logins_marker_does_not_wait_either<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    fixture.install().await;
    let db = fixture.on(D::open(&fixture.login().await, 1)).build().unwrap();
    transact(db.with(), PAY).await.is(End::Ok, 1);
    let _lock = fixture.holding("LOCK commit_ledger IN SHARE MODE").await;

    transact(db.with().deadline(STUCK), PAY).await.is(End::Ok, 2);
    assert_eq!(fixture.payments().await, 2);
}

async fn a_lost_commit_is_still_settled_and_the_ledger_returns_afterwards<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    let db = fixture.db::<D>().await;
    let lock = fixture.holding("LOCK commit_ledger IN SHARE MODE").await;
    transact(db.with().deadline(STUCK), PAY).await.is(End::Ok, 2);
    for (fault, runs) in [(Fault::CutAfter, 1), (Fault::CutBefore, 2)] {
        let lost = fixture.relay.inject(Point::Commit, fault);
        transact(db.with().deadline(STUCK), PAY).await.is(End::Ok, runs);
        assert_eq!(lost.fired(), 1);
    }
    assert_eq!(fixture.payments().await, 3);

    lock.batch_execute("ROLLBACK").await.unwrap();
    let is_marked = async || {
        transact(db.with(), PAY).await.is(End::Ok, 1);
        fixture.number("SELECT count(*) FROM commit_ledger").await > 0
    };
    wait_until("the ledger is the witness again", is_marked).await.unwrap();
}

async fn calls_that_need_the_table_wait_for_it<D: Pool>() {
    let cases = [(Verb::Transaction, "commit_ledger"), (Verb::Keyed, "idempotency_keys")];
    for_each_case(cases, async |fixture, (verb, table)| {
        let db = fixture.db_with::<D>(Witness::Ledger, fast().key_wait(STUCK)).await;
        let lock = fixture.holding(&format!("LOCK {table}")).await;
        let (ran, ()) = tokio::join!(run(db.with(), verb, PAY), async {
            fixture.wait_for_sessions(1, BLOCKED).await;
            lock.batch_execute("ROLLBACK").await.unwrap();
        });
        ran.is(End::Ok, 1);
        assert_eq!(fixture.number(&format!("SELECT count(*) FROM {table}")).await, 1);
    })
    .await;
}

on_each_driver!(
    calls_without_a_key_go_on,
    a_plain_logins_marker_does_not_wait_either,
    a_lost_commit_is_still_settled_and_the_ledger_returns_afterwards,
    calls_that_need_the_table_wait_for_it,
);
