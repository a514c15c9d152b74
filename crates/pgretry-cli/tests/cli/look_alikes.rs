//! Each command and the proxy as a superuser, where another role has a twin of every built-in name
//! first on the `search_path`.

use pgretry_lab::{Cluster, Fault, Plan, Point, Relay, ServerError, connect, with_addr};
use tokio_postgres::Client;

use crate::proxy::Running;
use crate::support::{Database, pgretry, run, write};

const LOOK_ALIKES: &str = include_str!("../../../pgretry/tests/fixtures/look-alikes.sql");
const PAY: &str = "INSERT INTO payment VALUES (1)";

async fn trapped(cluster: &Cluster) -> Database {
    let database = Database::on(cluster).await;
    let sql = format!(
        "CREATE ROLE planter; {LOOK_ALIKES};
         CREATE TABLE invoice (id serial PRIMARY KEY); CREATE SEQUENCE numbers;
         CREATE FUNCTION one() RETURNS int LANGUAGE sql AS 'SELECT 1';
         ALTER DATABASE {} SET search_path = trap, pg_catalog, public",
        database.name()
    );
    database.judge.batch_execute(&sql).await.unwrap();
    database
}

/// The log also has the failures that pgretry gets over.
fn assert_none_was_used(cluster: &Cluster) {
    let log = cluster.log();
    let hit = log.find("cannot accept a value of type trigger").or(log.find("is not an aggregate"));
    assert_eq!(hit.map(|at| &log[at..log.floor_char_boundary(at + 2000)]), None);
}

#[tokio::test]
async fn no_command_uses_one() {
    let cluster = Cluster::start().await.unwrap();
    let database = trapped(&cluster).await;
    let relay = Relay::start(&database.url).await.unwrap();
    let command = async |args: &[&str]| run(pgretry(args).env("DATABASE_URL", relay.url())).await;
    let folder = tempfile::tempdir().unwrap();
    let hasty = write(&folder, "retry.toml", "resolution_timeout = \"200ms\"");

    for (setup, question) in [
        (&["doctor"][..], "pg_xact_status("),
        (&["ledger", "install", "--grant", "planter"], "ON CONFLICT"),
    ] {
        command(setup).await.exits(0);
        relay.inject(Point::Commit, Fault::CutAfter);
        let mute =
            relay.inject_with(Plan::new(Point::statement(question), Fault::CutBefore).always());
        let unknown = command(&["exec", "--json", "--policy", &hasty, "-c", PAY]).await.exits(3);
        mute.cancel();
        command(&["resolve", unknown.json()["ticket"].as_str().unwrap()]).await.exits(0);
    }
    database.add_expired_tokens(1).await;
    let with_values = "SET LOCAL search_path = $1; RESET search_path; CREATE TABLE public.t (); SELECT $1 IS NULL";
    for args in [
        &["exec", "--key", "é", "-c", PAY][..],
        &["exec", "--key", "é", "-c", PAY],
        &["exec", "-c", with_values, "--param", "x"],
        &["key", "é"],
        &["ledger", "status"],
        &["ledger", "prune"],
        &["doctor"],
    ] {
        command(args).await.exits(0).hides("could not");
    }
    run(&mut pgretry(&["drill", "--payments", "40", "--url", &database.url])).await.exits(0);

    assert_eq!(database.payments().await, 3);
    assert_none_was_used(&cluster);
}

async fn send(client: &Client, requests: &[&str]) {
    for sql in requests {
        client.batch_execute(sql).await.expect(sql);
    }
}

#[tokio::test]
async fn no_session_or_recovery_of_the_proxy_uses_one() {
    let cluster = Cluster::start().await.unwrap();
    let database = trapped(&cluster).await;
    database.judge.batch_execute("GRANT ALL ON payment TO planter").await.unwrap();
    let relay = Relay::start(&database.url).await.unwrap();
    let conflict = Fault::Error(ServerError::new("40001", "could not serialize access"));
    let mut paid = 0;

    // With xid, with the ledger's function, and with the ledger alone.
    for change in [
        "",
        &pgretry::install_sql(pgretry::Engine::Postgres, "pgretry").unwrap(),
        "DROP FUNCTION pgretry.mark_token",
    ] {
        database.judge.batch_execute(change).await.unwrap();
        let proxy = Running::start(&mut pgretry(&[
            "proxy",
            "--json",
            "--listen",
            "0",
            "--url",
            &relay.url(),
        ]))
        .await;
        let client = connect(&with_addr(&database.url, proxy.address)).await.unwrap();
        send(&client, &["SET work_mem = '5MB'", "SELECT pg_catalog.set_config('a.b', 'c', false)"])
            .await;
        for fault in [Fault::CutAfter, Fault::CutBefore, conflict.clone()] {
            for work in [
                "SELECT one()",
                "INSERT INTO invoice DEFAULT VALUES RETURNING id",
                "SELECT pg_catalog.nextval('numbers')",
                "SET LOCAL ROLE planter",
            ] {
                send(&client, &["BEGIN", work, PAY]).await;
                let hit = relay.inject(Point::Commit, fault.clone());
                send(&client, &["COMMIT"]).await;
                paid += 1;
                assert_eq!((hit.fired(), database.payments().await), (1, paid), "{work}");
            }
        }
        let lost = relay.inject(Point::statement("SELECT 7"), Fault::CutAfter);
        send(&client, &["SELECT 7", PAY]).await;
        client.execute(PAY, &[]).await.unwrap();
        paid += 2;
        // The proxy asks whether the node still takes writes, and whether an operator ended the session.
        client.batch_execute("BEGIN READ ONLY; INSERT INTO payment VALUES (1)").await.unwrap_err();
        send(&client, &["ROLLBACK"]).await;
        let kill = "SELECT pg_catalog.pg_terminate_backend(pg_catalog.pg_backend_pid())";
        client.batch_execute(kill).await.unwrap_err();
        assert_eq!((lost.fired(), database.payments().await), (1, paid));
        proxy.stop().await;
    }
    assert_none_was_used(&cluster);
}
