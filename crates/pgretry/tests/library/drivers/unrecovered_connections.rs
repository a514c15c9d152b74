//! Two connections are let go when they are interrupted: SeaORM's, and the one that pgretry keeps
//! for its own questions.

use std::time::Duration;

use pgretry::Witness;
use pgretry_lab::{Fault, Point};
use pgretry_testkit::{
    End, Fixture, Pool, STUCK, SeaOrm, Verb, abandon, fast, on_each_driver, run,
};

async fn later_questions_get_another_connection<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    let db = fixture.db_with::<D>(Witness::Auto, fast().step_timeout(Duration::from_secs(2))).await;
    let fails = "INSERT INTO payment VALUES (NULL)";
    let silence = fixture.relay.inject(Point::statement("pg_stat_activity"), Fault::Silence);
    run(db.with(), Verb::Statement, fails).await.is(End::IN_DOUBT, 1);
    assert_eq!(silence.fired(), 1);

    run(db.with().deadline(STUCK), Verb::Statement, fails).await.is(End::Own, 1);
}

#[tokio::test]
async fn a_dropped_sea_orm_call_costs_its_pool_no_other_connection() {
    let fixture = Fixture::with_passwords().await;
    let db = fixture.db::<SeaOrm>().await;
    fixture.relay.record();
    let started = tokio::sync::Notify::new();
    let idle = db.read(async |_| {
        started.notify_one();
        std::future::pending::<Result<(), _>>().await
    });
    abandon(idle, started.notified()).await;

    // The pool serves its waiters in turn.
    for _ in 0..2 {
        run(db.with(), Verb::Read, "SELECT 1").await.is(End::Ok, 1);
    }
    let sent = fixture.relay.statements();
    assert!(!sent.iter().any(|sql| sql.contains("ROLLBACK")), "{sent:?}");
}

on_each_driver!(@autocommit later_questions_get_another_connection);
