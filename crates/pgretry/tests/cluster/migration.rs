//! From the tables of each release that had format 1 to today's.

use std::cell::Cell;
use std::net::Ipv4Addr;

use futures_util::future::{LocalBoxFuture, join_all};
use pgretry::proxy::{Config, Proxy};
use pgretry::{Db, Engine, Policy, Witness, install_sql};
use pgretry_lab::{Cluster, Fault, Point, connect, wait_until, with_addr};

use crate::common::*;
use crate::formats::{RELEASES, install_fixture, tickets};
use crate::support::{End, PAY, Pool, Rig, Sqlx, TokioPostgres, Verb, run as call, transact};

const CONTENTS: &str = "SELECT hashtext(concat((SELECT array_agg((id, token_seconds)) FROM installation), \
    (SELECT array_agg(k) FROM idempotency_keys k WHERE expires = 4102444800), \
    (SELECT array_agg(l ORDER BY token) FROM commit_ledger l WHERE expires = 4102444800)))::bigint";

/// The columns, constraints, triggers and routines, without the schema's name.
const DEFINITIONS: &str = "SELECT string_agg(replace(line, current_schema, ''), E'\\n' ORDER BY line) FROM (
    SELECT concat_ws(' ', attrelid::regclass, attname, atttypid::regtype, attnotnull, reloptions)
    FROM pg_attribute JOIN pg_class c ON c.oid = attrelid WHERE relnamespace = current_schema::regnamespace
    UNION SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE connamespace = current_schema::regnamespace
    UNION SELECT pg_get_triggerdef(t.oid) FROM pg_trigger t JOIN pg_class c ON c.oid = tgrelid
    WHERE relnamespace = current_schema::regnamespace
    UNION SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = current_schema::regnamespace
) definitions (line)";

async fn definitions(rig: &Rig) -> String {
    rig.judge.query_one(DEFINITIONS, &[]).await.unwrap().get(0)
}

#[tokio::test]
async fn it_keeps_every_row_and_ticket_and_ends_as_a_new_installation_does() {
    let spread = include_str!("fixtures/tables-v1-distributed.sql");
    for (engine, tables) in [
        (Engine::Postgres, RELEASES[0]),
        (Engine::Postgres, RELEASES[1]),
        (Engine::Pgd, include_str!("fixtures/tables-v1-pgd.sql")),
        (Engine::Yugabyte, spread),
        (Engine::Cockroach, spread),
    ] {
        let new = Rig::new().await;
        new.sql(&install_sql(engine, &new.schema).unwrap()).await;
        for by_script in [false, true] {
            let rig = Rig::new().await;
            install_fixture(&rig, tables).await;
            let before = rig.number(CONTENTS).await;
            let db = rig.builder::<Sqlx>(1).engine(engine).build().unwrap();

            if by_script {
                rig.sql(&install_sql(engine, &rig.schema).unwrap()).await;
            } else {
                db.install().await.unwrap();
            }

            assert_eq!(rig.number(CONTENTS).await, before);
            assert_eq!(definitions(&rig).await, definitions(&new).await, "{engine}");
            assert_eq!(rig.number("SELECT version::bigint FROM installation").await, 2);
            let db = rig.builder::<Sqlx>(1).build().unwrap();
            for (text, expected) in tickets() {
                let outcome = db.resolve(&text.parse().unwrap()).await.unwrap();
                assert!(
                    expected.starts_with(&format!("{outcome:?}:")),
                    "{outcome:?} for {expected}"
                );
            }
            let key = db.with().key_scope("customer 7");
            let stored =
                key.keyed::<serde_json::Value, _>("order-1", async |_| panic!("the work ran"));
            assert_eq!(stored.await.unwrap().value["id"], u64::MAX);
        }
    }
}

on_each_driver!(tables_that_await_it_settle_commits_and_are_reported);

async fn tables_that_await_it_settle_commits_and_are_reported<D: Pool>() {
    for tables in RELEASES {
        let rig = Rig::new().await;
        install_fixture(&rig, tables).await;
        let role = &rig.schema;
        rig.sql(&format!("CREATE ROLE {role} LOGIN; GRANT ALL ON payment TO {role}")).await;
        rig.sql(&pgretry::grant_sql(Engine::Yugabyte, role, role).unwrap()).await;
        let url = rig.relay.url().replacen("postgres@", &format!("{role}@"), 1);
        let db = on_nodes::<D>(&rig, &[url]).witness(Witness::Ledger).build().unwrap();

        // Only the owner migrates.
        db.install().await.unwrap();

        for (payments, verb) in [(1, Verb::Transaction), (2, Verb::Keyed)] {
            let lost = rig.relay.inject(Point::Commit, Fault::CutAfter);
            call(db.with(), verb, PAY).await.is(End::Ok, 1);
            assert_eq!((lost.fired(), rig.payments().await), (1, payments));
        }
        let report = db.inspect().await.remove(0).unwrap();
        assert_eq!(report.tables_version, Some(1));
        mentions(report.protection_problem.unwrap(), "can change or delete a live marker or key");
    }
}

/// Each of its transactions succeeds at the first attempt. The proxy replays nothing here.
#[tokio::test]
async fn traffic_does_not_notice_it() {
    let cluster = Cluster::start().await.unwrap();
    // Holds the migration's locks for long enough that each kind of traffic meets them.
    let slow = "CREATE FUNCTION slow() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.04); END';
        CREATE EVENT TRIGGER slow ON ddl_command_end WHEN TAG IN ('CREATE TRIGGER') EXECUTE FUNCTION slow()";
    run(&cluster.connect().await.unwrap(), slow).await;
    for tables in RELEASES {
        let rig = Rig::at(&cluster.url()).await;
        install_fixture(&rig, tables).await;
        let (role, before) = (&rig.schema, rig.number(CONTENTS).await);
        rig.sql(&format!("CREATE ROLE {role} LOGIN; GRANT ALL ON payment TO {role}")).await;
        rig.sql(&pgretry::grant_sql(Engine::Yugabyte, role, role).unwrap()).await;
        let url = rig.url.replacen("postgres@", &format!("{role}@"), 1);
        let config =
            Config { schema: role.clone(), replay: false, ..Config::new([cluster.addr()]) };
        let proxy = Proxy::start(config, (Ipv4Addr::LOCALHOST, 0).into()).await.unwrap();
        let proxied = connect(&with_addr(&url, proxy.address())).await.unwrap();
        let direct = connect(&url).await.unwrap();
        let db = Db::builder(TokioPostgres::open(&url, 4)).schema(role).build().unwrap();

        let (is_over, paid) = (Cell::new(false), [const { Cell::new(0) }; 4]);
        let pay = async |kind| match kind {
            0 => drop(transact(db.with(), PAY).await.is(End::Ok, 1)),
            1 => drop(call(db.with(), Verb::Keyed, PAY).await.is(End::Ok, 1)),
            2 => {
                for sql in ["BEGIN", PAY, "COMMIT"] {
                    run(&proxied, sql).await;
                }
            }
            _ if tables == RELEASES[0] => run(&direct, PAY).await,
            _ => {
                let key = fastrand::u64(..);
                run(&direct, &format!("BEGIN; SELECT claim_key('{key}'); {PAY}")).await;
                run(&direct, &format!("SELECT store_result('{key}', '1'); COMMIT")).await;
            }
        };
        let traffic = join_all(paid.iter().enumerate().map(|(kind, count)| {
            let (pay, is_over) = (&pay, &is_over);
            Box::pin(async move {
                while !is_over.get() {
                    pay(kind).await;
                    count.set(count.get() + 1);
                }
            }) as LocalBoxFuture<'_, ()>
        }));
        let all_go_on = async || {
            let earlier = paid.clone();
            let moved =
                async || paid.iter().zip(&earlier).all(|(now, then)| now.get() > then.get() + 3);
            wait_until("each kind of traffic has paid", moved).await.unwrap();
        };
        tokio::join!(traffic, async {
            all_go_on().await;
            let owners = [(); 3].map(|()| rig.builder::<Sqlx>(1).build().unwrap());
            join_all(owners.iter().map(async |owner| owner.install().await.unwrap())).await;
            all_go_on().await;
            is_over.set(true);
        });

        assert_eq!(rig.payments().await, paid.iter().map(Cell::get).sum::<i64>());
        assert_eq!(rig.number(CONTENTS).await, before);
        assert_eq!(db.inspect().await.remove(0).unwrap().protection_problem, None);
    }
}

#[tokio::test]
async fn it_gives_way_to_traffic_while_an_old_claim_holds_the_keys() {
    let rig = Rig::new().await;
    install_fixture(&rig, RELEASES[1]).await;
    let db = rig.builder::<Sqlx>(1).build().unwrap();
    let holder = rig.connect().await;
    run(&holder, "BEGIN; SELECT claim_key('held')").await;
    let policy = Policy::builder().transient_attempts(1000).build().unwrap();
    let owner = rig.builder::<Sqlx>(1).policy(policy).build().unwrap();

    let (installed, ()) = tokio::join!(owner.install(), async {
        for payments in 1..=3 {
            rig.wait_for_sessions(1, "wait_event_type = 'Lock'").await;
            assert_eq!(
                pay_once(db.with(), &payments.to_string()).await.unwrap(),
                (payments, false)
            );
        }
        // No wait of the migration's is long enough to fail a writer with a usual limit.
        let impatient = rig.connect().await;
        rig.wait_for_sessions(1, "wait_event_type = 'Lock'").await;
        run(&impatient, "SET lock_timeout = '2s'; DELETE FROM idempotency_keys WHERE false").await;
        run(&holder, "SELECT store_result('held', '7'); COMMIT").await;
    });

    installed.unwrap();
    assert_eq!(pay_once(db.with(), "held").await.unwrap(), (7, true));
    assert_eq!(rig.number("SELECT version::bigint FROM installation").await, 2);
}
