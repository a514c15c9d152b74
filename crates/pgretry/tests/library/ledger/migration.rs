//! From the tables of each release that had format 1 to today's.

use std::cell::Cell;
use std::net::Ipv4Addr;

use futures_util::future::{LocalBoxFuture, join_all};
use pgretry::{Db, Engine, Policy, Witness, install_sql};
use pgretry_lab::{Cluster, Fault, Point, connect, wait_until, with_addr};
use pgretry_proxy::{Config, Proxy};
use pgretry_testkit::{
    End, Fixture, PAY, Pool, Queries, Sqlx, TokioPostgres, Verb, mentions, on_each_driver,
    on_nodes, pay_once, run, transact,
};

use crate::ledger::formats::{RELEASES, install_fixture, tickets};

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

async fn definitions(fixture: &Fixture) -> String {
    fixture.direct.query_one(DEFINITIONS, &[]).await.unwrap().get(0)
}

#[tokio::test]
async fn it_keeps_every_row_and_ticket_and_ends_as_a_new_installation_does() {
    let spread = include_str!("../../fixtures/tables-v1-distributed.sql");
    for (engine, tables) in [
        (Engine::Postgres, RELEASES[0]),
        (Engine::Postgres, RELEASES[1]),
        (Engine::Pgd, include_str!("../../fixtures/tables-v1-pgd.sql")),
        (Engine::Yugabyte, spread),
        (Engine::Cockroach, spread),
    ] {
        let new = Fixture::new().await;
        new.sql(&install_sql(engine, &new.schema).unwrap()).await;
        for by_script in [false, true] {
            let fixture = Fixture::new().await;
            install_fixture(&fixture, tables).await;
            let before = fixture.number(CONTENTS).await;
            let db = fixture.builder::<Sqlx>(1).engine(engine).build().unwrap();

            if by_script {
                fixture.sql(&install_sql(engine, &fixture.schema).unwrap()).await;
            } else {
                db.install().await.unwrap();
            }

            assert_eq!(fixture.number(CONTENTS).await, before);
            assert_eq!(definitions(&fixture).await, definitions(&new).await, "{engine}");
            assert_eq!(fixture.number("SELECT version::bigint FROM installation").await, 2);
            let db = fixture.builder::<Sqlx>(1).build().unwrap();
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
        let fixture = Fixture::new().await;
        install_fixture(&fixture, tables).await;
        let role = &fixture.schema;
        fixture.sql(&format!("CREATE ROLE {role} LOGIN; GRANT ALL ON payment TO {role}")).await;
        fixture.sql(&pgretry::grant_sql(Engine::Yugabyte, role, role).unwrap()).await;
        let url = fixture.relay.url().replacen("postgres@", &format!("{role}@"), 1);
        let db = on_nodes::<D>(&fixture, &[url]).witness(Witness::Ledger).build().unwrap();

        // Only the owner migrates.
        db.install().await.unwrap();

        for (payments, verb) in [(1, Verb::Transaction), (2, Verb::Keyed)] {
            let lost = fixture.relay.inject(Point::Commit, Fault::CutAfter);
            run(db.with(), verb, PAY).await.is(End::Ok, 1);
            assert_eq!((lost.fired(), fixture.payments().await), (1, payments));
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
    cluster.connect().await.unwrap().run(slow).await;
    for tables in RELEASES {
        let fixture = Fixture::at(&cluster.url()).await;
        install_fixture(&fixture, tables).await;
        let (role, before) = (&fixture.schema, fixture.number(CONTENTS).await);
        fixture.sql(&format!("CREATE ROLE {role} LOGIN; GRANT ALL ON payment TO {role}")).await;
        fixture.sql(&pgretry::grant_sql(Engine::Yugabyte, role, role).unwrap()).await;
        let url = fixture.url.replacen("postgres@", &format!("{role}@"), 1);
        let config =
            Config { schema: role.clone(), replay: false, ..Config::new([cluster.addr()]) };
        let proxy = Proxy::start(config, (Ipv4Addr::LOCALHOST, 0).into()).await.unwrap();
        let proxied = connect(&with_addr(&url, proxy.address())).await.unwrap();
        let direct = connect(&url).await.unwrap();
        let db = Db::builder(TokioPostgres::open(&url, 4)).schema(role).build().unwrap();

        let (is_over, paid) = (Cell::new(false), [const { Cell::new(0) }; 4]);
        let pay = async |kind| match kind {
            0 => drop(transact(db.with(), PAY).await.is(End::Ok, 1)),
            1 => drop(run(db.with(), Verb::Keyed, PAY).await.is(End::Ok, 1)),
            2 => {
                for sql in ["BEGIN", PAY, "COMMIT"] {
                    proxied.run(sql).await;
                }
            }
            _ if tables == RELEASES[0] => direct.run(PAY).await,
            _ => {
                let key = fastrand::u64(..);
                direct.run(&format!("BEGIN; SELECT claim_key('{key}'); {PAY}")).await;
                direct.run(&format!("SELECT store_result('{key}', '1'); COMMIT")).await;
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
            let owners = [(); 3].map(|()| fixture.builder::<Sqlx>(1).build().unwrap());
            join_all(owners.iter().map(async |owner| owner.install().await.unwrap())).await;
            all_go_on().await;
            is_over.set(true);
        });

        assert_eq!(fixture.payments().await, paid.iter().map(Cell::get).sum::<i64>());
        assert_eq!(fixture.number(CONTENTS).await, before);
        assert_eq!(db.inspect().await.remove(0).unwrap().protection_problem, None);
    }
}

#[tokio::test]
async fn it_gives_way_to_traffic_while_an_old_claim_holds_the_keys() {
    let fixture = Fixture::new().await;
    install_fixture(&fixture, RELEASES[1]).await;
    let db = fixture.builder::<Sqlx>(1).build().unwrap();
    let holder = fixture.connect().await;
    holder.run("BEGIN; SELECT claim_key('held')").await;
    let policy = Policy::builder().transient_attempts(1000).build().unwrap();
    let owner = fixture.builder::<Sqlx>(1).policy(policy).build().unwrap();

    let (installed, ()) = tokio::join!(owner.install(), async {
        for payments in 1..=3 {
            fixture.wait_for_sessions(1, "wait_event_type = 'Lock'").await;
            assert_eq!(
                pay_once(db.with(), &payments.to_string()).await.unwrap(),
                (payments, false)
            );
        }
        // No wait of the migration's is long enough to fail a writer with a usual limit.
        let impatient = fixture.connect().await;
        fixture.wait_for_sessions(1, "wait_event_type = 'Lock'").await;
        impatient.run("SET lock_timeout = '2s'; DELETE FROM idempotency_keys WHERE false").await;
        holder.run("SELECT store_result('held', '7'); COMMIT").await;
    });

    installed.unwrap();
    assert_eq!(pay_once(db.with(), "held").await.unwrap(), (7, true));
    assert_eq!(fixture.number("SELECT version::bigint FROM installation").await, 2);
}
