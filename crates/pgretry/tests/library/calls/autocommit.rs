//! `read` and `statement`, which have no witness.

use anyhow::anyhow;
use pgretry::{FailureKind, Witness};
use pgretry_lab::{Fault, Point, ServerError};
use pgretry_testkit::{
    COUNT, DieselBb8, DieselDeadpool, End, Fixture, PAY, Pool, SeaOrm, Sqlx, TokioPostgres, Verb,
    fast, on_each_driver, run,
};

on_each_driver!(@and_blocking a_conflict_that_follows_the_returned_row_is_rerun);
on_each_driver!(@autocommit
    a_lost_reply_is_unknown_and_replayed_only_if_idempotent,
    a_fatal_error_is_unknown_whatever_its_code,
    a_row_that_does_not_decode_follows_a_commit,
);

async fn a_lost_reply_is_unknown_and_replayed_only_if_idempotent<D: Pool>() {
    let fixture = Fixture::new().await;
    fixture.create_counter().await;
    let db = fixture.db_with::<D>(Witness::Auto, fast()).await;

    fixture.relay.inject(Point::statement(COUNT), Fault::CutAfter);
    let ran = run(db.with(), Verb::Statement, COUNT).await;
    assert_eq!(ran.is(End::IN_DOUBT, 1).failure().ticket(), None);
    assert_eq!(fixture.counter().await, 1);

    fixture.relay.inject(Point::statement(COUNT), Fault::CutAfter);
    run(db.with().idempotent(), Verb::Statement, COUNT).await.is(End::Ok, 2);
    assert_eq!(fixture.counter().await, 3);
}

async fn a_fatal_error_is_unknown_whatever_its_code<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = fixture.db_with::<D>(Witness::Auto, fast()).await;
    let error = ServerError::new("40001", "could not serialize access").fatal();
    fixture.relay.inject(Point::statement(PAY), Fault::ErrorAfter(error));

    run(db.with(), Verb::Statement, PAY).await.is(End::IN_DOUBT, 1);

    assert_eq!(fixture.payments().await, 1);
}

async fn a_row_that_does_not_decode_follows_a_commit<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = fixture.db_with::<D>(Witness::Auto, fast()).await;

    let result = returning(&db, "'text'::text").await;

    assert_eq!((result, fixture.payments().await), (End::IN_DOUBT, 1));
}

async fn a_conflict_that_follows_the_returned_row_is_rerun<D: Pool>() {
    let fixture = Fixture::new().await;
    fixture.sql("CREATE SEQUENCE commits").await;
    fixture.at_commit("IF nextval('commits') = 1 THEN RAISE serialization_failure; END IF").await;
    let db = fixture.db_with::<D>(Witness::Auto, fast()).await;

    assert_eq!(returning(&db, "n").await, End::Ok);

    assert_eq!(
        (fixture.number("SELECT last_value FROM commits").await, fixture.payments().await),
        (2, 1)
    );
}

async fn returning<D: Pool>(db: &pgretry::Db<D>, column: &str) -> End {
    let sql = format!("{PAY} RETURNING {column}");
    End::of(&db.statement(async |conn| D::number_on(conn, &sql).await).await)
}

#[tokio::test]
async fn calls_that_want_one_row_see_an_error_that_follows_it() {
    use ::sea_orm::{ConnectionTrait, DbBackend, Statement};

    const SQL: &str = "INSERT INTO payment DEFAULT VALUES RETURNING n";
    let fixture = Fixture::new().await;
    fixture.at_commit("RAISE check_violation").await;

    let db = fixture.db::<Sqlx>().await;
    assert_eq!(returning(&db, "n").await, End::Own);
    let optional = db.statement(async |conn| ::sqlx::query(SQL).fetch_optional(conn).await);
    assert_eq!(End::of(&optional.await), End::Own);

    let db = fixture.db::<TokioPostgres>().await;
    assert_eq!(returning(&db, "n").await, End::Own);
    assert_eq!(End::of(&db.statement(async |conn| conn.query_opt(SQL, &[]).await).await), End::Own);

    // What an entity's `insert` and `one` come down to.
    let db = fixture.db::<SeaOrm>().await;
    let statement = Statement::from_string(DbBackend::Postgres, SQL);
    let one = db.statement(async |conn| conn.query_one_raw(statement).await);
    assert_eq!(End::of(&one.await), End::Own);

    let rejected = End::not_committed(FailureKind::Rejected);
    assert_eq!(returning(&fixture.db::<DieselDeadpool>().await, "n").await, rejected);
    assert_eq!(fixture.payments().await, 0);
}

#[tokio::test]
async fn diesels_statement_is_a_transaction_with_a_witness() {
    let fixture = Fixture::new().await;
    let db = fixture.db_with::<DieselBb8>(Witness::Auto, fast()).await;
    let cut = fixture.relay.inject(Point::Commit, Fault::CutAfter);

    run(db.with(), Verb::Statement, PAY).await.is(End::Ok, 1);
    assert_eq!(returning(&db, "'text'::text").await, End::Own);
    let second_row_fails = "SELECT 1::bigint / (2 - n) FROM generate_series(1, 2) n";
    let first_row = db.statement(async |conn| DieselBb8::number_on(conn, second_row_fails).await);
    assert_eq!(End::of(&first_row.await), End::not_committed(FailureKind::AbortedTransaction));
    assert_eq!((cut.fired(), fixture.payments().await), (1, 1));
}

#[tokio::test]
async fn the_closures_own_error_is_unknown_in_a_statement_and_returned_from_a_read() {
    let fixture = Fixture::new().await;
    let db = fixture.db::<Sqlx>().await.with_error::<anyhow::Error>();

    let write = db.statement(async |conn| {
        Sqlx::execute_on(conn, PAY).await?;
        Err::<(), _>(anyhow!("declined"))
    });
    let read = db.read(async |_| Err::<(), _>(anyhow!("declined")));

    assert_eq!((End::of(&write.await), End::of(&read.await)), (End::IN_DOUBT, End::Own));
    assert_eq!(fixture.payments().await, 1);
}

#[tokio::test]
async fn a_read_whose_error_became_a_string_is_rerun_if_the_link_is_lost() {
    let fixture = Fixture::new().await;
    let db = fixture.db::<Sqlx>().await.with_error::<anyhow::Error>();
    let cut = fixture.relay.inject(Point::statement("payment"), Fault::CutBefore);

    db.read(async |conn| Sqlx::execute_on(conn, "TABLE payment").await.map_err(|e| anyhow!("{e}")))
        .await
        .unwrap();

    assert_eq!(cut.fired(), 1);
}

#[tokio::test]
async fn a_lost_prepared_statement_may_be_the_drivers_own_lookup_after_the_commit() {
    let fixture = Fixture::new().await;
    let db = fixture.db_with::<TokioPostgres>(Witness::Auto, fast()).await;
    for (paid, code) in (1..).zip(["26000", "42P05"]) {
        let error = ServerError::new(code, "prepared statement \"s0\"");
        fixture.relay.inject(Point::statement(PAY), Fault::ErrorAfter(error));

        run(db.with(), Verb::Statement, PAY).await.is(End::IN_DOUBT, 1);

        assert_eq!(fixture.payments().await, paid);
    }
}
