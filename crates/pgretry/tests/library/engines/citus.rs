//! On Citus a worker commits before the coordinator, where pgretry's rows are.

use pgretry::{Cause, Engine, FailureKind, Policy, ServerError, Witness};
use pgretry_lab::Citus;
use pgretry_testkit::{End, Fixture, PAY, Sqlx, Verb, installed, run, shared_cluster, transact};

async fn start() -> (Citus, Fixture) {
    let citus = Citus::start(shared_cluster().await).await.unwrap();
    let fixture = Fixture::at(&citus.url()).await;
    citus.distribute(&format!("{}.payment", fixture.schema)).await.unwrap();
    (citus, fixture)
}

#[tokio::test]
async fn a_commit_that_only_the_worker_has_made_is_unknown() {
    let (citus, fixture) = start().await;
    let db = installed(fixture.builder::<Sqlx>(2)).await;
    citus.fail_after_next_row().await.unwrap();

    transact(db.with(), PAY).await.is(End::IN_DOUBT, 1);

    assert_eq!(citus.worker_rows().await.unwrap(), 1);
    let report = db.inspect().await.remove(0).unwrap();
    assert_eq!((report.engine, report.witness), (Engine::Citus, Ok(Witness::None)));
}

#[tokio::test]
async fn keys_and_named_witnesses_are_refused_unless_the_engine_is_declared() {
    let (_citus, fixture) = start().await;
    let refused = End::not_committed(FailureKind::Setup);
    let db = installed(fixture.builder::<Sqlx>(2)).await;
    let keyed = run(db.with(), Verb::Keyed, PAY).await;
    assert_eq!((keyed.failure().kind(), keyed.runs), (FailureKind::Setup, 0));
    for witness in [Witness::Ledger, Witness::Xid] {
        let db = fixture.builder::<Sqlx>(2).witness(witness).build().unwrap();
        transact(db.with(), PAY).await.is(refused, 0);
    }

    let db = fixture.builder::<Sqlx>(2).engine(Engine::Postgres).build().unwrap();
    run(db.with(), Verb::Keyed, PAY).await.is(End::Ok, 1);
}

#[test]
fn a_conflict_that_the_coordinator_finds_during_the_commit_is_in_doubt() {
    let error = ServerError::new("40001", "could not serialize access").with_detail(Some(
        "Reason code: Canceled on identification as a pivot, during commit attempt.",
    ));
    let at_commit = |engine| Policy::default().judge(Cause::Server(&error), engine).at_commit();
    assert_eq!(at_commit(Engine::Citus), pgretry::AtCommit::InDoubt);
    assert_eq!(at_commit(Engine::Postgres), pgretry::AtCommit::RolledBack);
}
