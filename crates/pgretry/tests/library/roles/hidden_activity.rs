//! Sessions that start in a tenant's role, from which `pg_stat_activity` hides the login's work.

use std::time::Duration;

use pgretry_testkit::{
    BLOCKED, COUNT, End, Fixture, PAY_TWICE, Pool, Sqlx, Verb, abandon, on_each_driver, run,
};
use tokio::time::timeout;

async fn an_inner_commit_is_still_noticed<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    fixture.sql(PAY_TWICE).await;
    let db = fixture.on(D::open(&fixture.login_as_tenant().await, 1)).build().unwrap();

    let ran = run(db.with(), Verb::Statement, "CALL pay_twice()").await;
    assert_eq!((ran.end, fixture.payments().await), (End::IN_DOUBT, 1));
    run(db.with(), Verb::Statement, "INSERT INTO payment VALUES (NULL)").await.is(End::Own, 1);
}

#[tokio::test]
async fn abandoned_statements_still_do_not_pile_up() {
    let fixture = Fixture::with_passwords().await;
    fixture.create_counter().await;
    let db = fixture.on(Sqlx::open(&fixture.login_as_tenant().await, 1)).build().unwrap();
    fixture.sql(&format!("GRANT ALL ON counter TO {}_tenant", fixture.schema)).await;
    let _lock = fixture.holding(COUNT).await;
    abandon(run(db.with(), Verb::Statement, COUNT), fixture.wait_for_sessions(1, BLOCKED)).await;

    for _ in 0..3 {
        let _ = timeout(Duration::from_millis(500), run(db.with(), Verb::Statement, COUNT)).await;
    }
    assert_eq!(fixture.sessions(BLOCKED).await, 1);
}

on_each_driver!(@autocommit an_inner_commit_is_still_noticed);
