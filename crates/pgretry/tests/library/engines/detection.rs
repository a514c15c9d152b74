//! Telling engines apart, and the YugabyteDB and CockroachDB stand-ins.

use pgretry::{Db, Engine, FailureKind, Outcome, Witness};
use pgretry_lab::{Cockroach, Fault, Point, ServerError, Yugabyte, connect, wait_until};
use pgretry_testkit::{
    Fixture, PAY, Pool, Queries, Sqlx, failed, installed, mentions, on_each_driver, on_nodes,
    patient, pay_once, pooled_db, shared_cluster,
};

use super::pgd::report;
use crate::keys::expiry::{add_expired, kept};

const TICKETS: &str = include_str!("../../fixtures/tickets-v1.txt");

on_each_driver!(on_yugabyte_the_ledger_and_keys_settle_a_commit_without_an_xid);

async fn on_yugabyte_the_ledger_and_keys_settle_a_commit_without_an_xid<D: Pool>() {
    let yugabyte = Yugabyte::start(shared_cluster().await).await.unwrap();
    let fixture = Fixture::at(&yugabyte.url()).await;
    let db = pooled_db::<D>(&fixture, patient()).await;

    for (n, fault) in (1..).zip([Fault::CutBefore, Fault::CutAfter, Fault::DeliverLate]) {
        let hit = fixture.relay.inject(Point::Commit, fault);
        Fixture::pay(&db).await.unwrap();
        hit.release().await;
        assert_eq!((hit.fired(), fixture.payments().await), (1, n));
    }
    let cut = fixture.relay.inject(Point::Commit, Fault::CutAfter);
    assert_eq!((pay_once(db.with(), "k").await.unwrap(), cut.fired()), ((4, false), 1));

    let ended = db.transaction(async |tx| D::execute(tx, "ROLLBACK").await).await;
    failed(ended, FailureKind::TransactionEnded, Outcome::Unknown);
    assert_eq!((fixture.payments().await, yugabyte.xid_calls().unwrap()), (4, 0));
}

async fn ledger_key(fixture: &Fixture) -> String {
    let sql = "SELECT pg_get_constraintdef(oid) FROM pg_constraint \
               WHERE conrelid = 'commit_ledger'::regclass AND contype = 'p'";
    fixture.direct.query_one(sql, &[]).await.unwrap().get(0)
}

#[tokio::test]
async fn each_engine_is_recognised_and_gets_its_tables_and_witness() {
    let cluster = shared_cluster().await;
    let yugabyte = Yugabyte::start(cluster).await.unwrap();
    let cockroach = Cockroach::start(cluster).await.unwrap();
    let aurora = cluster.create_database("aurora").await.unwrap();
    let mark = "CREATE FUNCTION aurora_version() RETURNS text LANGUAGE sql AS $$ SELECT '16' $$";
    connect(&aurora).await.unwrap().run(mark).await;

    for (url, told, engine, without_tables, key) in [
        (cluster.url(), None, Engine::Postgres, Witness::Xid, "(expires, token)"),
        (aurora, None, Engine::Postgres, Witness::None, "(expires, token)"),
        (yugabyte.url(), None, Engine::Yugabyte, Witness::None, "(token, expires)"),
        (cockroach.url(), None, Engine::Cockroach, Witness::None, "(token, expires)"),
        (
            cluster.url(),
            Some(Engine::Yugabyte),
            Engine::Yugabyte,
            Witness::None,
            "(token, expires)",
        ),
    ] {
        let fixture = Fixture::at(&url).await;
        let start = || {
            let builder = on_nodes::<Sqlx>(&fixture, &[fixture.relay.url()]);
            told.into_iter().fold(builder, pgretry::Builder::engine).build().unwrap()
        };
        let db = start();
        let before = report(&db).await;
        assert_eq!((before.engine, before.witness), (engine, Ok(without_tables)), "{url}");

        db.install().await.unwrap();
        assert_eq!(report(&db).await.witness, Ok(Witness::Ledger));
        mentions(ledger_key(&fixture).await, key);

        add_expired(&fixture, 1100, 400).await;
        add_expired(&fixture, 2, 10).await;
        let db = start();
        Fixture::pay(&db).await.unwrap();
        wait_until("it has pruned", async || kept(&fixture).await == [3, 2]).await.unwrap();
    }
    assert_eq!((yugabyte.xid_calls().unwrap(), cockroach.xid_calls().unwrap()), (0, 0));
}

#[tokio::test]
async fn nothing_makes_it_call_an_xid_function_on_yugabyte() {
    let yugabyte = Yugabyte::start(shared_cluster().await).await.unwrap();
    let fixture = Fixture::at(&yugabyte.url()).await;
    let builder = || on_nodes::<Sqlx>(&fixture, &[fixture.relay.url()]);
    let ticket = TICKETS.split_whitespace().find(|word| word.starts_with("pgr1.x")).unwrap();

    for (n, engine) in (1..).zip([Engine::Yugabyte, Engine::Postgres]) {
        let db = builder().engine(engine).build().unwrap();
        fixture.relay.inject(Point::Commit, Fault::CutAfter);
        failed(Fixture::pay(&db).await, FailureKind::InDoubt, Outcome::Unknown);
        assert_eq!(db.resolve(&ticket.parse().unwrap()).await.unwrap(), Outcome::Unknown);

        let by_name = builder().engine(engine).witness(Witness::Xid).build().unwrap();
        failed(Fixture::pay(&by_name).await, FailureKind::Setup, Outcome::NotCommitted);
        assert_eq!(fixture.payments().await, n);
    }
    assert_eq!(yugabyte.xid_calls().unwrap(), 0);
}

/// Makes a payment that meets `fault`, and gives the attempt that paid or the outcome, and the rows.
async fn meet(
    fixture: &Fixture,
    db: &Db<Sqlx>,
    at: Point,
    fault: Fault,
) -> (Result<u32, Outcome>, i64) {
    let before = fixture.payments().await;
    let hit = fixture.relay.inject(at, fault);
    let paid = Fixture::pay(db).await.map_err(|error| error.outcome());
    assert_eq!(hit.fired(), 1);
    (paid, fixture.payments().await - before)
}

#[tokio::test]
async fn each_of_yugabytes_errors_leaves_one_payment_at_each_phase() {
    let yugabyte = Yugabyte::start(shared_cluster().await).await.unwrap();
    let fixture = Fixture::at(&yugabyte.url()).await;
    let db = pooled_db::<Sqlx>(&fixture, patient()).await;
    let unwitnessed =
        on_nodes(&fixture, &[fixture.relay.url()]).witness(Witness::None).build().unwrap();

    for error in Yugabyte::errors() {
        for at in [Point::Begin, Point::statement(PAY), Point::Commit] {
            let met = meet(&fixture, &db, at.clone(), Fault::Error(error.clone())).await;
            assert_eq!(met, (Ok(2), 1), "{error:?} at {at:?}");
        }
        if error.code() == "XX000" || error.message().contains("expired") {
            let after = || Fault::ErrorAfter(error.clone());
            assert_eq!(meet(&fixture, &db, Point::Commit, after()).await, (Ok(1), 1), "{error:?}");
            let met = meet(&fixture, &unwitnessed, Point::Commit, after()).await;
            assert_eq!(met, (Err(Outcome::Unknown), 1), "{error:?}");
        }
    }

    let unfamiliar = ServerError::new("XX000", "Corruption: block checksum mismatch");
    for at in [Point::statement(PAY), Point::Commit] {
        let met = meet(&fixture, &db, at, Fault::Error(unfamiliar.clone())).await;
        assert_eq!(met, (Err(Outcome::NotCommitted), 0));
    }
    assert_eq!(yugabyte.xid_calls().unwrap(), 0);
}

#[tokio::test]
async fn each_of_cockroachs_errors_at_commit_gets_a_true_outcome() {
    let cockroach = Cockroach::start(shared_cluster().await).await.unwrap();
    let fixture = Fixture::at(&cockroach.url()).await;
    let db = pooled_db::<Sqlx>(&fixture, patient()).await;

    for error in Cockroach::errors() {
        let (rolled_back, committed) = match error.code() {
            "40001" => (Some((Ok(2), 1)), None),
            "XXA00" => (None, Some((Err(Outcome::Committed), 1))),
            "XXUUU" => (Some((Err(Outcome::NotCommitted), 0)), Some((Ok(1), 1))),
            _ => (Some((Ok(2), 1)), Some((Ok(1), 1))),
        };
        let faults = [Fault::Error(error.clone()), Fault::ErrorAfter(error.clone())];
        for (fault, expected) in faults.into_iter().zip([rolled_back, committed]) {
            if let Some(expected) = expected {
                assert_eq!(meet(&fixture, &db, Point::Commit, fault).await, expected, "{error:?}");
            }
        }
    }
    assert_eq!(cockroach.xid_calls().unwrap(), 0);
}

#[tokio::test]
async fn a_look_at_a_node_scans_neither_table() {
    for engine in [Engine::Postgres, Engine::Yugabyte] {
        let fixture = Fixture::at(&shared_cluster().await.url()).await;
        let builder = || on_nodes::<Sqlx>(&fixture, &[fixture.relay.url()]).engine(engine);
        installed(builder()).await;
        add_expired(&fixture, 20_000, -1000).await;
        fixture.sql("ANALYZE commit_ledger, idempotency_keys, installation").await;
        fixture.relay.record();

        let db = builder().build().unwrap();
        db.statement(async |conn| Sqlx::execute_on(conn, "SELECT").await).await.unwrap();

        let count =
            fixture.relay.statements().into_iter().find(|sql| sql.contains("grace_seconds"));
        let count = count.as_ref().unwrap().rsplit(';').next().unwrap();
        let plan = fixture.direct.query(&format!("EXPLAIN ANALYZE {count}"), &[]).await;
        let plan: Vec<String> = plan.unwrap().iter().map(|row| row.get(0)).collect();
        assert!(!plan.concat().contains("Removed by Filter: 20000"), "{engine}: {plan:#?}");
    }
}

#[tokio::test]
async fn a_role_gets_the_best_witness_that_its_rights_allow() {
    let url = shared_cluster().await.create_database("rights").await.unwrap();
    let fixture = Fixture::at(&url).await;
    fixture.db::<Sqlx>().await;
    let role = &fixture.schema;
    fixture.sql(&format!("CREATE ROLE {role} LOGIN; GRANT ALL ON payment TO {role}")).await;
    let url = fixture.relay.url().replacen("postgres@", &format!("{role}@"), 1);
    let db = on_nodes::<Sqlx>(&fixture, &[url]).build().unwrap();
    let tables = "commit_ledger, idempotency_keys";

    for (change, witness) in [
        (format!("GRANT USAGE ON SCHEMA {role} TO {role}"), Witness::Xid),
        ("REVOKE EXECUTE ON FUNCTION pg_control_system FROM PUBLIC".to_owned(), Witness::None),
        (format!("GRANT SELECT, INSERT ON installation, {tables} TO {role}"), Witness::None),
        (format!("GRANT UPDATE, DELETE ON {tables} TO {role}"), Witness::Ledger),
    ] {
        fixture.sql(&change).await;
        let report = report(&db).await;
        assert_eq!(report.witness, Ok(witness), "{change}");
        assert_eq!(report.keys_problem.is_none(), witness == Witness::Ledger, "{change}");
    }

    // It may not create anything, and need not.
    db.install().await.unwrap();
    assert_eq!(pay_once(db.with(), "k").await.unwrap(), (1, false));
}

#[tokio::test]
async fn the_ledger_works_with_its_function_and_without() {
    let fixture = Fixture::at(&shared_cluster().await.url()).await;
    fixture.db::<Sqlx>().await;
    let role = &fixture.schema;
    fixture.sql(&format!("CREATE ROLE {role} LOGIN; GRANT USAGE ON SCHEMA {role} TO {role}")).await;
    fixture.sql(&format!("GRANT ALL ON ALL TABLES IN SCHEMA {role} TO {role}")).await;
    let url = fixture.relay.url().replacen("postgres@", &format!("{role}@"), 1);
    let db = on_nodes::<Sqlx>(&fixture, &[url]).build().unwrap();
    let settles = async |through_function| {
        fixture.relay.record();
        assert_eq!(meet(&fixture, &db, Point::Commit, Fault::CutAfter).await, (Ok(1), 1));
        let called = fixture.relay.statements().iter().any(|sql| sql.contains(".mark_"));
        assert_eq!(called, through_function);
    };

    for change in ["REVOKE ALL ON ROUTINE mark_token FROM PUBLIC", "DROP ROUTINE mark_token"] {
        fixture.sql("GRANT ALL ON ROUTINE mark_token TO PUBLIC").await;
        // This has the node looked at afresh.
        db.install().await.unwrap();
        settles(true).await;

        fixture.sql(change).await;
        assert_eq!(Fixture::pay(&db).await.unwrap(), 2);
        settles(false).await;
    }
}
