//! A superuser's calls, in databases where another role has a twin of every built-in name first on
//! the `search_path`.

use pgretry::{Builder, Db, Engine, Witness, grant_sql, install_sql};
use pgretry_lab::{Cluster, Fault, Pgd, Point, connect};
use pgretry_testkit::{
    End, Fixture, PAY, Pool, Queries, Sqlx, Verb, mentions, on_each_driver, on_nodes, run, transact,
};
use tokio::sync::OnceCell;

use crate::ledger::formats::{RELEASES, install_fixture};

const SPRUNG: &str = "cannot accept a value of type trigger";
const PATH: &str = "trap,pg_catalog";

async fn cluster() -> &'static Cluster {
    static CLUSTER: OnceCell<Cluster> = OnceCell::const_new();
    let start = async || {
        let cluster = Cluster::start().await.unwrap();
        cluster.connect().await.unwrap().run("CREATE ROLE planter").await;
        cluster
    };
    CLUSTER.get_or_init(start).await
}

async fn fixture() -> Fixture {
    let name = format!("trapped_{}", fastrand::u64(..));
    plant(&cluster().await.create_database(&name).await.unwrap()).await
}

async fn plant(url: &str) -> Fixture {
    let fixture = Fixture::at(url).await;
    fixture.sql(include_str!("../../fixtures/look-alikes.sql")).await;
    fixture
}

fn trapped(url: &str) -> String {
    url.replace("search_path%3D", &format!("search_path%3D{PATH},"))
}

fn builder<D: Pool>(fixture: &Fixture) -> Builder<D> {
    on_nodes(fixture, &[trapped(&fixture.relay.url())])
}

/// The log also has the failures that pgretry gets over.
async fn assert_none_was_used() {
    let log = cluster().await.log();
    let hit = log.find(SPRUNG).or(log.find("is not an aggregate")).map(|at| &log[at..]);
    assert_eq!(hit.map(|rest| &rest[..rest.floor_char_boundary(2000)]), None);
}

async fn pay_through_faults<D: Pool>(fixture: &Fixture, db: &Db<D>, verb: Verb, sql: &str) {
    for (fault, runs) in [(Fault::CutAfter, 1), (Fault::CutBefore, 2)] {
        let before = fixture.payments().await;
        let hit = fixture.relay.inject(Point::Commit, fault);
        run(db.with(), verb, sql).await.is(End::Ok, runs);
        assert_eq!((hit.fired(), fixture.payments().await), (1, before + 1));
    }
}

#[tokio::test]
async fn each_kind_of_bare_name_is_caught() {
    let fixture = fixture().await;
    fixture.sql(&format!("SET log_min_messages = panic; SET search_path = {PATH}")).await;
    for sql in [
        "SELECT now()",
        "SELECT json_build_array(1, 'a')",
        "SELECT 1 = 1",
        "SELECT nullif(1, 2)",
        "SELECT 'a'::text",
        "SELECT FROM pg_class",
    ] {
        mentions(
            fixture.direct.batch_execute(sql).await.expect_err(sql).as_db_error().unwrap(),
            SPRUNG,
        );
    }
}

on_each_driver!(@and_blocking no_call_or_recovery_uses_one);

async fn no_call_or_recovery_uses_one<D: Pool>() {
    let fixture = fixture().await;
    let tenant = &fixture.schema;
    fixture.sql(&format!("CREATE ROLE {tenant}; GRANT USAGE ON SCHEMA {tenant} TO {tenant}")).await;
    fixture.sql(&format!("GRANT ALL ON payment TO {tenant}")).await;
    let as_tenant = format!("SET LOCAL ROLE {tenant}; {PAY}");

    let db = builder::<D>(&fixture).build().unwrap();
    transact(db.with(), "SELECT").await.is(End::Ok, 1);
    pay_through_faults(&fixture, &db, Verb::Transaction, PAY).await;
    db.install().await.unwrap();
    for (engine, runs) in [(Engine::Postgres, 1), (Engine::Yugabyte, 2)] {
        let db = builder::<D>(&fixture).engine(engine).witness(Witness::Ledger).build().unwrap();
        // The first switch of roles is found out by a refused message.
        transact(db.with(), &as_tenant).await.is(End::Ok, runs);
        for (verb, sql) in
            [(Verb::Transaction, PAY), (Verb::Transaction, &as_tenant), (Verb::Keyed, PAY)]
        {
            pay_through_faults(&fixture, &db, verb, sql).await;
        }
        let key = format!("é {engine}");
        for replayed in [false, true] {
            let paid = db.keyed(&key, async |tx| D::execute(tx, PAY).await).await;
            assert_eq!(paid.unwrap().replayed, replayed);
        }
        assert!(db.look_up_key(&key).await.unwrap().is_some());
        fixture.sql("INSERT INTO commit_ledger VALUES (1, gen_random_uuid(), true)").await;
        db.prune().await.unwrap();
        assert!(db.inspect().await.remove(0).unwrap().ledger_problem.is_none());
    }

    // After a statement's error, pgretry asks what it was, and whether the node still takes writes.
    for sql in
        ["INSERT INTO payment VALUES (NULL)", "DO $$ BEGIN RAISE read_only_sql_transaction; END $$"]
    {
        assert_ne!(run(db.with(), Verb::Statement, sql).await.end, End::Ok);
    }
    // An interrupted connection is checked before it goes back to its pool.
    let holder = fixture.connect().await;
    holder.run("BEGIN; LOCK payment").await;
    tokio::select! {
        _ = run(db.with(), Verb::Statement, PAY) => panic!("it did not wait"),
        () = fixture.wait_for_sessions(1, "wait_event_type = 'Lock'") => holder.run("COMMIT").await,
    }
    fixture.wait_for_sessions(0, "state <> 'idle'").await;
    transact(db.with(), PAY).await.is(End::Ok, 1);
    assert_none_was_used().await;
}

#[tokio::test]
async fn no_older_table_or_migration_uses_one() {
    for release in RELEASES {
        let fixture = fixture().await;
        install_fixture(&fixture, release).await;
        let db = builder::<Sqlx>(&fixture).build().unwrap();
        for verb in [Verb::Transaction, Verb::Keyed] {
            pay_through_faults(&fixture, &db, verb, PAY).await;
        }
        fixture.sql(&format!("CREATE ROLE {}", fixture.schema)).await;
        db.install_for(&[&fixture.schema]).await.unwrap();
        assert_eq!(fixture.number("SELECT version::bigint FROM installation").await, 2);
    }
    assert_none_was_used().await;
}

#[tokio::test]
async fn no_script_or_routine_uses_one() {
    for engine in [Engine::Cockroach, Engine::Yugabyte, Engine::Postgres] {
        let fixture = fixture().await;
        let (name, session) = (&fixture.schema, connect(&trapped(&fixture.url)).await.unwrap());
        fixture.sql(&format!("CREATE ROLE {name}")).await;
        session.run(&install_sql(engine, name).unwrap()).await;
        session.run(&grant_sql(engine, name, name).unwrap()).await;
        if engine != Engine::Postgres {
            continue;
        }
        let (ticket, _) = fixture.ticket::<Sqlx>(Witness::Ledger, Fault::CutAfter).await;

        session.run(&format!("SET ROLE {name}")).await;
        session.run("SELECT claim_key('k'); SELECT store_result('k', '1')").await;
        session.run("SELECT claim_key('k'); SELECT look_up_key('k')").await;
        session.run(&format!("CALL resolve_ticket('{ticket}')")).await;
        for change in ["DELETE FROM commit_ledger", "UPDATE idempotency_keys SET result = '2'"] {
            let refusal = session.batch_execute(change).await.unwrap_err();
            mentions(refusal.as_db_error().unwrap(), "only the owner");
        }
    }
    assert_none_was_used().await;
}

#[tokio::test]
async fn camo_uses_none() {
    let pgd = Pgd::start(cluster().await).await.unwrap();
    pgd.set_default_scope(Some(Pgd::CAMO)).await.unwrap();
    let fixture = plant(&pgd.direct_url()).await;
    // PGD's own functions are in C.
    let secure = "SELECT string_agg(format('ALTER FUNCTION %s SET search_path = pg_catalog', oid::regprocedure), ';') \
                  FROM pg_proc WHERE pronamespace::regnamespace::text LIKE 'bdr%'";
    fixture.sql(fixture.direct.query_one(secure, &[]).await.unwrap().get(0)).await;
    let urls = [0, 1]
        .map(|node| format!("{}?options=-csearch_path%3D{PATH},{}", pgd.url(node), fixture.schema));
    let db = on_nodes::<Sqlx>(&fixture, &urls).build().unwrap();

    let lost = pgd.relay(0).inject(Point::Commit, Fault::CutAfter);
    transact(db.with(), PAY).await.is(End::Ok, 1);

    assert_eq!((lost.fired(), fixture.payments().await), (1, 1));
    assert_none_was_used().await;
}
