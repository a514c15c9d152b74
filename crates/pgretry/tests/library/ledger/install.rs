//! Creating pgretry's tables.

use futures_util::future::join_all;
use pgretry::{Db, Engine, FailureKind, Outcome, install_sql};
use pgretry_testkit::{
    Capture, Fixture, Pool, Queries, Sqlx, failed, mentions, patient, pay_once, pooled_db,
};

async fn installation(fixture: &Fixture) -> String {
    fixture.direct.query_one("SELECT id::text FROM installation", &[]).await.unwrap().get(0)
}

#[tokio::test]
async fn many_can_install_at_once_and_installing_again_keeps_the_keys() {
    let fixture = Fixture::new().await;
    let dbs = join_all((0..6).map(|_| pooled_db::<Sqlx>(&fixture, patient()))).await;
    pay_once(dbs[0].with(), "k").await.unwrap();
    let id = installation(&fixture).await;

    let engine = dbs[0].inspect().await.remove(0).unwrap().engine;
    dbs[1].install().await.unwrap();
    fixture.sql(&install_sql(engine, &fixture.schema).unwrap()).await;

    assert_eq!(installation(&fixture).await, id);
    assert_eq!(pay_once(dbs[2].with(), "k").await.unwrap(), (1, true));
}

#[tokio::test]
async fn a_table_that_is_made_anew_changes_the_installations_id() {
    let fixture = Fixture::new().await;
    let db = fixture.db::<Sqlx>().await;
    for table in ["commit_ledger", "idempotency_keys"] {
        let before = installation(&fixture).await;
        fixture.sql(&format!("DROP TABLE {table}")).await;

        db.install().await.unwrap();

        assert_ne!(installation(&fixture).await, before);
        assert_eq!(fixture.direct.count(table).await, 0);
    }
}

#[tokio::test]
async fn tables_of_a_later_format_are_left_alone() {
    let fixture = Fixture::new().await;
    fixture.db::<Sqlx>().await;
    fixture.sql("UPDATE installation SET version = 3").await;
    let db = fixture.builder::<Sqlx>(1).build().unwrap();

    let keyed = failed(pay_once(db.with(), "k").await, FailureKind::Setup, Outcome::Unknown);
    mentions(keyed, "upgrade pgretry");
    mentions(db.install().await.unwrap_err(), "upgrade pgretry");
    let script = fixture
        .direct
        .batch_execute(&install_sql(Engine::Postgres, &fixture.schema).unwrap())
        .await;
    mentions(script.unwrap_err().as_db_error().unwrap(), "upgrade pgretry");
    mentions(db.prune().await.unwrap_err(), "upgrade pgretry");

    let report = db.inspect().await.remove(0).unwrap();
    assert_eq!(report.tables_version, Some(3));
    mentions(report.ledger_problem.unwrap(), "format 3");
    assert_eq!(fixture.payments().await, 0);
}

#[tokio::test]
async fn a_name_that_is_not_plain_is_refused() {
    let builder = || Db::builder(Sqlx::open("postgres://127.0.0.1/unused", 1));
    for schema in ["", "Pay", "a\"b", "a'; --", "a.b", "pg_x", "é", &"a".repeat(64)] {
        mentions(builder().schema(schema).build().unwrap_err(), "schema: must");
        assert!(install_sql(Engine::Postgres, schema).is_err(), "{schema}");
    }
    for scope in ["", "a\0", "a\n", &"a".repeat(64)] {
        mentions(builder().commit_scope(scope).build().unwrap_err(), "commit_scope: must");
    }
}

#[tokio::test]
async fn a_first_start_logs_only_the_witness_that_it_will_use() {
    let seen = Capture::start();

    Fixture::new().await.db::<Sqlx>().await;

    assert_eq!(seen.values("witness"), ["ledger"]);
}
