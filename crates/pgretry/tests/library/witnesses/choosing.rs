//! Which witness a call gets.

use pgretry::{Engine, FailureKind, Outcome, Witness};
use pgretry_lab::{Fault, Plan, Point, ServerError};
use pgretry_testkit::{
    End, Fixture, PAY, Pool, Sqlx, TokioPostgres, hasty, on_each_driver, transact,
};

on_each_driver!(@and_blocking auto_takes_xid_until_the_ledger_is_installed);

async fn auto_takes_xid_until_the_ledger_is_installed<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = fixture.builder::<D>(1).policy(hasty().build().unwrap()).build().unwrap();

    let (ticket, _) = fixture.ticket_from(&db, Fault::CutAfter).await;
    assert!(ticket.to_string().starts_with("pgr1.x."), "{ticket}");
    let tables = "SELECT count(*) FROM pg_tables WHERE schemaname = current_schema";
    assert_eq!(fixture.number(tables).await, 1, "no table is created unasked");

    db.install().await.unwrap();
    let (ticket, _) = fixture.ticket_from(&db, Fault::CutAfter).await;
    assert!(ticket.to_string().starts_with("pgr1.l."), "{ticket}");
}

#[tokio::test]
async fn a_witness_that_is_named_and_cannot_work_is_an_error_before_the_work() {
    let fixture = Fixture::new().await;
    for (witness, engine, remedy) in [
        (Witness::Ledger, Engine::Postgres, "Db::install"),
        (Witness::Camo, Engine::Postgres, "not PGD"),
        (Witness::Xid, Engine::Yugabyte, "stock PostgreSQL"),
    ] {
        let db = fixture.builder::<Sqlx>(1).witness(witness).engine(engine).build().unwrap();

        let ran = transact(db.with(), PAY).await;

        let message = ran.is(End::not_committed(FailureKind::Setup), 0).failure().to_string();
        assert!(message.contains(witness.as_str()) && message.contains(remedy), "{message}");
    }
}

#[tokio::test]
async fn a_look_that_fails_at_any_step_is_neither_kept_nor_a_downgrade() {
    let fixture = Fixture::new().await;
    fixture.db::<TokioPostgres>().await;
    for step in 0.. {
        let db = fixture.builder::<TokioPostgres>(1).build().unwrap();
        let error = Fault::Error(ServerError::new("53200", "out of memory"));
        let fault = fixture.relay.inject_with(Plan::new(Point::Any, error).skip(step));

        let first = transact(db.with(), PAY).await;
        assert_eq!(fault.fired(), 1);
        transact(db.with(), PAY).await.is(End::Ok, 1);

        assert_eq!(
            fixture.number("SELECT count(*) FROM commit_ledger").await,
            fixture.payments().await
        );
        if first.runs > 0 && first.end != End::Ok {
            assert!(step > 2, "the look has several steps");
            break;
        }
    }
}

#[tokio::test]
async fn no_xid_function_is_called_on_another_engine_even_for_a_ticket() {
    let fixture = Fixture::new().await;
    let (ticket, _) = fixture.ticket::<Sqlx>(Witness::Xid, Fault::CutAfter).await;
    fixture.sql("DROP TABLE commit_ledger").await;
    let db = fixture.builder::<Sqlx>(1).engine(Engine::Yugabyte).build().unwrap();
    fixture.relay.record();

    transact(db.with(), PAY).await.is(End::Ok, 1);
    assert_eq!(db.resolve(&ticket).await.unwrap(), Outcome::Unknown);

    let sent = fixture.relay.statements().join("\n");
    assert!(sent.contains(PAY) && !sent.contains("xact_id(") && !sent.contains("xact_status("));
}
