//! Someone drops pgretry's tables and installs them again, under a running `Db`.

use pgretry::{Isolation, Outcome, Witness};
use pgretry_lab::{Fault, Point};
use pgretry_testkit::{
    End, Fixture, PAY, Pool, Verb, WITHOUT_ROUTINES, for_each_case, hasty, on_each_driver, run,
    transact,
};

async fn replace(fixture: &Fixture, table: &str) {
    fixture.sql(&format!("DROP TABLE {table}")).await;
    fixture.install().await;
}

async fn a_late_commit_is_refused_although_its_fence_has_gone<D: Pool>() {
    let levels = [Isolation::ReadCommitted, Isolation::RepeatableRead];
    let cases = levels.into_iter().flat_map(|level| WITHOUT_ROUTINES.map(|drop| (level, drop)));
    for_each_case(cases, async |fixture, (level, drop)| {
        fixture.install().await;
        fixture.sql(drop).await;
        let db = fixture.cold::<D>(2);
        // The server has planned the marker by the time that the late one arrives.
        transact(db.with(), "SELECT 1").await.is(End::Ok, 1);
        let late = fixture.relay.inject(Point::Commit, Fault::DeliverLate);
        transact(db.with().isolation(level), PAY).await.is(End::Ok, 2);

        replace(&fixture, "commit_ledger").await;
        late.release().await;
        assert_eq!(fixture.payments().await, 1, "{level:?}, {drop}");
        assert_eq!(late.late_errors(), ["22P02"]);
    })
    .await;
}

async fn a_lost_commit_is_settled_against_the_new_tables<D: Pool>() {
    let tables = [
        (Verb::Transaction, "commit_ledger"),
        (Verb::Transaction, "idempotency_keys"),
        (Verb::Keyed, "idempotency_keys"),
    ];
    let cases = tables.into_iter().flat_map(|t| [(t, Fault::CutAfter), (t, Fault::CutBefore)]);
    for_each_case(cases, async |fixture, ((verb, table), fault)| {
        let db = fixture.db::<D>().await;
        replace(&fixture, table).await;
        let lost = fixture.relay.inject(Point::Commit, fault);
        let ran = run(db.with(), verb, PAY).await;
        // The first COMMIT names the old ledger, so its fate may be beyond telling.
        let paid = fixture.payments().await;
        assert_eq!(lost.fired(), 1);
        assert!((ran.end, paid) == (End::Ok, 1) || ran.end == End::IN_DOUBT, "{}", ran.error);

        assert_eq!(run(db.with(), verb, PAY).await.end, End::Ok);
        for fault in [Fault::CutAfter, Fault::CutBefore] {
            let lost = fixture.relay.inject(Point::Commit, fault);
            let ran = run(db.with(), verb, PAY).await;
            assert_eq!((ran.end, lost.fired()), (End::Ok, 1), "{verb:?} {table}: {}", ran.error);
        }
        assert_eq!(fixture.payments().await, paid + 3);
    })
    .await;
}

async fn later_tickets_name_the_new_ledger<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    let db = fixture.db_with::<D>(Witness::Ledger, hasty()).await;
    replace(&fixture, "commit_ledger").await;
    transact(db.with(), PAY).await.is(End::Ok, 2);

    let (ticket, _) = fixture.ticket_from(&db, Fault::CutAfter).await;
    assert_eq!(fixture.elsewhere::<D>().resolve(&ticket).await.unwrap(), Outcome::Committed);
    assert_eq!(fixture.payments().await, 2);
}

async fn with_the_ledger_gone_the_default_witness_moves_on<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    let db = fixture.db::<D>().await;
    fixture.sql("DROP TABLE commit_ledger").await;
    transact(db.with(), PAY).await.is(End::Ok, 2);

    let lost = fixture.relay.inject(Point::Commit, Fault::CutAfter);
    transact(db.with(), PAY).await.is(End::Ok, 1);
    assert_eq!((lost.fired(), fixture.payments().await), (1, 2));
}

on_each_driver!(
    a_late_commit_is_refused_although_its_fence_has_gone,
    a_lost_commit_is_settled_against_the_new_tables,
    later_tickets_name_the_new_ledger,
    with_the_ledger_gone_the_default_witness_moves_on,
);
