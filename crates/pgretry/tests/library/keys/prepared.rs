//! A key's statements stay prepared on a connection where the application's own do.

use pgretry::Db;
use pgretry_testkit::{End, Fixture, PAY, Pool, Verb, on_each_driver, run};

/// Its own query stays prepared too.
async fn prepared<D: Pool>(db: &Db<D>) -> i64 {
    let sql = "SELECT count(*) FROM pg_prepared_statements WHERE statement ~ '_claim[(]'";
    db.read(async |conn| D::number_on(conn, sql).await).await.unwrap()
}

async fn they_are_prepared_once_and_only_beside_the_applications<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = Fixture::warm(fixture.builder::<D>(1)).await;
    run(db.with(), Verb::Keyed, PAY).await.is(End::Ok, 1);
    assert_eq!(prepared(&db).await, 0);

    for _ in 0..3 {
        run(db.with(), Verb::Keyed, PAY).await.is(End::Ok, 1);
    }

    assert_eq!(prepared(&db).await, 2);
    assert_eq!(fixture.payments().await, 4);
}

async fn a_call_outlives_whatever_deallocates_them<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = Fixture::warm(fixture.builder::<D>(1)).await;
    let in_work = format!("{PAY}; DEALLOCATE ALL");
    let cases = [("DEALLOCATE ALL", PAY), ("DISCARD ALL", PAY), ("SELECT 1", &in_work)];
    for (paid, (reset, work)) in (1..).zip(cases) {
        prepared(&db).await;
        run(db.with(), Verb::Keyed, "SELECT 1").await.is(End::Ok, 1);
        assert_eq!(prepared(&db).await, 2);
        run(db.with(), Verb::Read, reset).await.is(End::Ok, 1);

        let ran = run(db.with(), Verb::Keyed, work).await;

        assert_eq!((ran.end, fixture.payments().await), (End::Ok, paid), "{reset}: {}", ran.error);
    }
}

on_each_driver!(@one on_sqlx Sqlx
    they_are_prepared_once_and_only_beside_the_applications
    a_call_outlives_whatever_deallocates_them
);
on_each_driver!(@one on_tokio_postgres TokioPostgres
    they_are_prepared_once_and_only_beside_the_applications
    a_call_outlives_whatever_deallocates_them
);
