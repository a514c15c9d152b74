//! Creating pgretry's tables.

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use pgretry::{Db, Engine, FailureKind, Outcome, install_sql};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::common::*;
use crate::support::{Pool, Rig, Sqlx};

async fn installation(rig: &Rig) -> String {
    rig.judge.query_one("SELECT id::text FROM installation", &[]).await.unwrap().get(0)
}

#[tokio::test]
async fn many_can_install_at_once_and_installing_again_keeps_the_keys() {
    let rig = Rig::new().await;
    let dbs = join_all((0..6).map(|_| db_with::<Sqlx>(&rig, patient()))).await;
    pay_once(dbs[0].with(), "k").await.unwrap();
    let id = installation(&rig).await;

    let engine = dbs[0].inspect().await.remove(0).unwrap().engine;
    dbs[1].install().await.unwrap();
    run(&rig.judge, &install_sql(engine, &rig.schema).unwrap()).await;

    assert_eq!(installation(&rig).await, id);
    assert_eq!(pay_once(dbs[2].with(), "k").await.unwrap(), (1, true));
}

#[tokio::test]
async fn a_table_that_is_made_anew_changes_the_installations_id() {
    let rig = Rig::new().await;
    let db = rig.db::<Sqlx>().await;
    for table in ["commit_ledger", "idempotency_keys"] {
        let before = installation(&rig).await;
        run(&rig.judge, &format!("DROP TABLE {table}")).await;

        db.install().await.unwrap();

        assert_ne!(installation(&rig).await, before);
        assert_eq!(rows(&rig.judge, table).await, 0);
    }
}

#[tokio::test]
async fn tables_of_a_later_format_are_left_alone() {
    let rig = Rig::new().await;
    rig.db::<Sqlx>().await;
    run(&rig.judge, "UPDATE installation SET version = 3").await;
    let db = rig.builder::<Sqlx>(1).build().unwrap();

    let keyed = failed(pay_once(db.with(), "k").await, FailureKind::Setup, Outcome::Unknown);
    mentions(keyed, "upgrade pgretry");
    mentions(db.install().await.unwrap_err(), "upgrade pgretry");
    let script =
        rig.judge.batch_execute(&install_sql(Engine::Postgres, &rig.schema).unwrap()).await;
    mentions(script.unwrap_err().as_db_error().unwrap(), "upgrade pgretry");
    mentions(db.prune().await.unwrap_err(), "upgrade pgretry");

    let report = db.inspect().await.remove(0).unwrap();
    assert_eq!(report.tables_version, Some(3));
    mentions(report.ledger_problem.unwrap(), "format 3");
    assert_eq!(rig.payments().await, 0);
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

/// Collects the `witness` field of each event.
struct Witnesses(Arc<Mutex<Vec<String>>>);

impl<S: tracing::Subscriber> Layer<S> for Witnesses {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        event.record(&mut |field: &tracing::field::Field, value: &dyn std::fmt::Debug| {
            if field.name() == "witness" && HEARD.get() {
                self.0.lock().unwrap().push(format!("{value:?}"));
            }
        });
    }
}

thread_local! {
    /// The subscriber is global, since other threads would race with a local one for the call sites.
    static HEARD: Cell<bool> = const { Cell::new(false) };
}

#[tokio::test]
async fn a_first_start_logs_only_the_witness_that_it_will_use() {
    let logged = Arc::new(Mutex::new(Vec::new()));
    let subscriber = tracing_subscriber::registry().with(Witnesses(logged.clone()));
    tracing::subscriber::set_global_default(subscriber).unwrap();
    HEARD.set(true);

    Rig::new().await.db::<Sqlx>().await;

    HEARD.set(false);
    assert_eq!(logged.lock().unwrap().concat().trim_matches('"'), "ledger");
}
