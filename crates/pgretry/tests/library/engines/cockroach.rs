//! Where CockroachDB differs: DDL commits, savepoints do not guard, and locks can be lost.

use pgretry::{Db, Engine, FailureKind, Outcome, Witness};
use pgretry_lab::{Cockroach, Fault, Plan, Point, ServerError};
use pgretry_testkit::{
    End, Fixture, PAY, Pool, Queries, Sqlx, failed, on_each_driver, patient, pay_once, pooled_db,
    shared_cluster, transact,
};

const DDL: &str = "CREATE TABLE IF NOT EXISTS note ()";

on_each_driver!(
    ddl_does_not_commit_the_work_before_it,
    a_closure_that_rolls_back_is_not_reported_as_committed,
    a_swallowed_error_commits_nothing,
);

/// The stand-in must outlive the fixture.
async fn start() -> (Cockroach, Fixture) {
    let cockroach = Cockroach::start(shared_cluster().await).await.unwrap();
    let fixture = Fixture::at(&cockroach.url()).await;
    (cockroach, fixture)
}

/// The guard travels differently with the ledger and without.
async fn each_witness<D: Pool>(fixture: &Fixture) -> [Db<D>; 2] {
    [
        fixture.db_with(Witness::Ledger, patient()).await,
        fixture.db_with(Witness::None, patient()).await,
    ]
}

async fn ddl_does_not_commit_the_work_before_it<D: Pool>() {
    let (_cockroach, fixture) = start().await;
    let db = pooled_db::<D>(&fixture, patient()).await;
    let restart = Fault::Error(ServerError::new("40001", "restart transaction"));
    let hit = fixture.relay.inject(Point::statement("'last'"), restart);

    let retried = db.transaction(async |tx| {
        for sql in [PAY, DDL, "SELECT 'last'"] {
            D::execute(tx, sql).await?;
        }
        Ok(tx.attempt())
    });
    assert_eq!((retried.await.unwrap(), hit.fired(), fixture.payments().await), (2, 1, 1));

    transact(db.with(), &format!("{PAY}; {DDL}; SELECT 1 / 0")).await.is(End::Own, 1);
    assert_eq!(fixture.payments().await, 1);

    let keyed =
        db.keyed("k", async |tx| D::execute(tx, &format!("{PAY}; {DDL}; SELECT 1 / 0")).await);
    assert_eq!(End::of(&keyed.await), End::Own);
    assert_eq!((fixture.payments().await, fixture.direct.count("idempotency_keys").await), (1, 0));
}

async fn a_closure_that_rolls_back_is_not_reported_as_committed<D: Pool>() {
    let (_cockroach, fixture) = start().await;
    let ended = End::Failed(FailureKind::TransactionEnded, Outcome::Unknown);
    let sql = format!("{PAY}; ROLLBACK");
    for db in each_witness::<D>(&fixture).await {
        transact(db.with(), &sql).await.is(ended, 1);
        // A token that committed alone would vouch for work that was rolled back.
        assert_eq!((fixture.payments().await, fixture.direct.count("commit_ledger").await), (0, 0));
    }

    let db = pooled_db::<D>(&fixture, patient()).await;
    let keyed = db.keyed("k", async |tx| D::execute(tx, &sql).await).await;
    assert_eq!(End::of(&keyed), ended);
    let results = fixture.direct.count("idempotency_keys WHERE result IS NOT NULL").await;
    assert_eq!((fixture.payments().await, results), (0, 0));
}

async fn a_swallowed_error_commits_nothing<D: Pool>() {
    let (_cockroach, fixture) = start().await;
    let sql = format!("{PAY}; SELECT 1 / 0");
    for db in each_witness::<D>(&fixture).await {
        let swallowed = db.transaction(async |tx| Ok(D::execute(tx, &sql).await.is_ok())).await;
        failed(swallowed, FailureKind::AbortedTransaction, Outcome::NotCommitted);
    }
    assert_eq!(fixture.payments().await, 0);
}

#[tokio::test]
async fn a_missing_key_allows_another_run() {
    let (_cockroach, fixture) = start().await;
    let db = pooled_db::<Sqlx>(&fixture, patient()).await;
    let cut = fixture.relay.inject(Point::Commit, Fault::CutBefore);

    assert_eq!(pay_once(db.with(), "k").await.unwrap(), (1, false));
    assert_eq!((cut.fired(), fixture.payments().await), (1, 1));
}

/// The key's lock may have been lost, so the first COMMIT may still be on its way.
#[tokio::test]
async fn a_missing_key_does_not_prove_that_nothing_committed() {
    let postgres = Fixture::at(&shared_cluster().await.url()).await;
    let (_cockroach, cockroach) = start().await;
    for (fixture, engine, outcome) in [
        (postgres, Engine::Postgres, Outcome::NotCommitted),
        (cockroach, Engine::Cockroach, Outcome::Unknown),
    ] {
        let db = pooled_db::<Sqlx>(&fixture, patient().transient_attempts(2)).await;

        let cut = fixture.relay.inject(Point::Commit, Fault::CutBefore);
        let then_fails = db.keyed("a", async |tx| {
            let sql = format!("{PAY}; SELECT 1 / (2 - {})", tx.attempt());
            Sqlx::execute(tx, &sql).await
        });
        let error = then_fails.await.unwrap_err();
        assert_eq!((error.outcome(), cut.fired()), (outcome, 1), "{engine}: {error:?}");

        let cuts = fixture.relay.inject_with(Plan::new(Point::Commit, Fault::CutBefore).times(2));
        let error = pay_once(db.with(), "b").await.unwrap_err();
        assert_eq!((error.outcome(), cuts.fired()), (outcome, 2), "{engine}: {error:?}");
        assert_eq!(fixture.payments().await, 0);
    }
}
