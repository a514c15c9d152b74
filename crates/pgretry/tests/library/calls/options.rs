//! No option is silently ignored.

use pgretry::{Outcome, Witness};
use pgretry_lab::Fault;
use pgretry_testkit::{Capture, End, Fixture, PAY, Pool, SeaOrm, Sqlx, Verb, on_each_driver, run};

/// Each warning about an option, as the option and where it was used.
fn ignored(capture: &Capture) -> Vec<String> {
    let events = capture.events("the option has no effect here");
    assert!(events.iter().all(|event| event.level == tracing::Level::WARN));
    events.iter().map(|event| format!("{} {}", event.get("option"), event.get("verb"))).collect()
}

async fn a_read_only_read_cannot_write<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    let db = fixture.db::<D>().await;
    let prepared = "INSERT INTO payment DEFAULT VALUES RETURNING n";

    let ran = run(db.with().read_only(), Verb::Read, PAY).await;
    assert!(ran.is(End::Own, 1).error.contains("read-only transaction"), "{}", ran.error);
    let result = db.with().read_only().read(async |conn| D::number_on(conn, prepared).await).await;
    assert_eq!((End::of(&result), fixture.payments().await), (End::Own, 0));

    let seven =
        db.with().read_only().read(async |conn| D::number_on(conn, "SELECT 7::bigint").await);
    assert_eq!(seven.await.unwrap(), 7);
    // The pool's one connection is left as it was found.
    run(db.with(), Verb::Statement, PAY).await.is(End::Ok, 1);
    assert_eq!(fixture.payments().await, 1);
}

on_each_driver!(@one read_only_sqlx Sqlx a_read_only_read_cannot_write);
on_each_driver!(@one read_only_tokio_postgres TokioPostgres a_read_only_read_cannot_write);
on_each_driver!(@one read_only_diesel_deadpool DieselDeadpool a_read_only_read_cannot_write);
on_each_driver!(@one read_only_diesel_bb8 DieselBb8 a_read_only_read_cannot_write);

#[tokio::test]
async fn sea_orm_warns_once_that_it_cannot_make_a_read_read_only() {
    let (capture, fixture) = (Capture::start(), Fixture::with_passwords().await);
    let db = fixture.db::<SeaOrm>().await;
    for _ in 0..2 {
        run(db.with().read_only(), Verb::Read, "SELECT 1").await.is(End::Ok, 1);
    }
    assert_eq!(ignored(&capture), ["read_only read"]);
}

async fn an_idempotent_keyed_call_warns_once_and_keeps_to_its_key<D: Pool>() {
    let (capture, fixture) = (Capture::start(), Fixture::with_passwords().await);
    let db = fixture.db::<D>().await;
    run(db.with().idempotent(), Verb::Transaction, "SELECT 1").await.is(End::Ok, 1);
    run(db.with(), Verb::Keyed, "SELECT 1").await.is(End::Ok, 1);
    assert_eq!(ignored(&capture), [""; 0]);

    for replayed in [false, true] {
        let paid = db.with().idempotent().keyed("order", async |tx| D::execute(tx, PAY).await);
        assert_eq!(paid.await.unwrap().replayed, replayed);
    }
    assert_eq!(fixture.payments().await, 1);
    assert_eq!(ignored(&capture), ["idempotent keyed"]);
}

#[tokio::test]
async fn resolve_warns_of_each_option_that_is_meant_for_work() {
    let (capture, fixture) = (Capture::start(), Fixture::with_passwords().await);
    let (ticket, _) = fixture.ticket::<Sqlx>(Witness::Ledger, Fault::CutAfter).await;
    let db = fixture.elsewhere::<Sqlx>();
    let outcome = db.with().name("late").serializable().key_scope(7).resolve(&ticket).await;
    assert_eq!(outcome.unwrap(), Outcome::Committed);
    assert_eq!(ignored(&capture), ["isolation resolve", "key_scope resolve"]);
}

on_each_driver!(an_idempotent_keyed_call_warns_once_and_keeps_to_its_key);
