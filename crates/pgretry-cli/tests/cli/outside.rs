//! `exec` runs nothing again that can have had an effect outside its transaction.

use pgretry_lab::{Fault, Point, Relay, ServerError};
use serde_json::json;

use crate::support::{Database, pgretry, run, shared_cluster};

/// `clash()` conflicts the first time, and the rest reach `payment` as if it were on another server.
const SCHEMA: &str = "
    CREATE SEQUENCE clashes; CREATE TABLE x (a int); CREATE TABLE plain (a int);
    CREATE FUNCTION clash() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
        IF nextval('clashes') = 1 THEN RAISE serialization_failure; END IF; END $$;
    CREATE EXTENSION dblink; CREATE EXTENSION postgres_fdw;
    CREATE SERVER s FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '127.0.0.1', port '{port}', dbname '{name}');
    CREATE USER MAPPING FOR postgres SERVER s OPTIONS (user 'postgres');
    CREATE FOREIGN TABLE remote (id int) SERVER s OPTIONS (table_name 'payment');
    CREATE FUNCTION send() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        PERFORM dblink_exec('s', 'INSERT INTO payment VALUES (1)'); RETURN NEW; END $$;
    CREATE TRIGGER send BEFORE INSERT ON x EXECUTE FUNCTION send()";

async fn database() -> Database {
    let database = Database::with_ledger().await;
    let port = shared_cluster().await.addr().port().to_string();
    let schema = SCHEMA.replace("{port}", &port).replace("{name}", database.name());
    database.judge.batch_execute(&schema).await.unwrap();
    database
}

#[tokio::test]
async fn a_conflict_does_not_repeat_an_outside_effect() {
    let database = database().await;
    let send = "SELECT dblink_exec('s', 'INSERT INTO payment VALUES (1)')";
    let defined =
        format!("CREATE FUNCTION f() RETURNS text LANGUAGE sql AS $$ {send} $$; SELECT f()");
    let direct = format!("{send}; SELECT clash()");
    for (sql, key, exit, payments) in [
        (&*direct, &[][..], 1, 1),
        (&direct, &["--key", "k"], 1, 1),
        ("INSERT INTO x VALUES (1); SELECT clash()", &[], 1, 1),
        (&format!("{defined}; SELECT clash()"), &[], 1, 1),
        ("SELECT clash(); INSERT INTO x VALUES (1)", &[], 0, 1),
        ("INSERT INTO plain VALUES (1); SELECT clash()", &[], 0, 0),
    ] {
        database
            .judge
            .batch_execute("ALTER SEQUENCE clashes RESTART; TRUNCATE payment")
            .await
            .unwrap();
        let args = [&["exec", "--json", "-c", sql], key].concat();
        let report = run(&mut database.pgretry(&args)).await.exits(exit).json();
        assert_eq!(database.payments().await, payments, "{sql}");
        let told =
            json!([report["attempts"], report["error"]["kind"], report["error"]["sqlstate"]]);
        let wanted =
            if exit == 0 { json!([2, null, null]) } else { json!([1, "not_rerun", "40001"]) };
        assert_eq!(told, wanted, "{sql}");
    }
}

#[tokio::test]
async fn a_foreign_write_is_not_repeated_when_the_local_commit_fails() {
    let database = database().await;
    let relay = Relay::start(&database.url).await.unwrap();
    // The other server commits first, so this is how a conflict at COMMIT can end.
    let conflict = ServerError::new("40001", "could not serialize access");
    let fault = relay.inject(Point::Commit, Fault::ErrorAfter(conflict));
    let args = ["exec", "--url", &relay.url(), "-c", "INSERT INTO remote VALUES (1)"];
    run(&mut pgretry(&args)).await.exits(1).says("no rollback undoes");
    assert_eq!((fault.fired(), database.payments().await), (1, 1));
}

#[tokio::test]
async fn nothing_is_run_again_if_the_catalog_cannot_be_read() {
    let database = database().await;
    let relay = Relay::start(&database.url).await.unwrap();
    let denied = Fault::Error(ServerError::new("42501", "permission denied"));
    let fault =
        relay.inject_with(pgretry_lab::Plan::new(Point::statement("'edges'"), denied).always());
    let args = ["exec", "--url", &relay.url(), "-c", "INSERT INTO x VALUES (1); SELECT clash()"];
    run(&mut pgretry(&args)).await.exits(1).says("could not be read");
    assert_eq!((fault.fired() > 0, database.payments().await), (true, 1));
}

#[tokio::test]
async fn ddl_in_a_routine_is_not_repeated_where_it_commits_at_once() {
    let database = database().await;
    let wipe =
        "CREATE FUNCTION wipe() RETURNS void LANGUAGE plpgsql AS 'BEGIN TRUNCATE plain; END'";
    database.judge.batch_execute(wipe).await.unwrap();
    for (engine, exit) in [("postgresql", 0), ("yugabytedb", 1)] {
        database.judge.batch_execute("ALTER SEQUENCE clashes RESTART").await.unwrap();
        let args = ["exec", "--json", "--engine", engine, "-c", "SELECT wipe(); SELECT clash()"];
        let report = run(&mut database.pgretry(&args)).await.exits(exit).json();
        assert_eq!(report["attempts"], 2 - exit, "{report}");
    }
}

#[tokio::test]
async fn a_routine_that_is_not_utf8_stops_no_retry() {
    let cluster = shared_cluster().await;
    let create = "CREATE DATABASE legacy ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0";
    cluster.connect().await.unwrap().batch_execute(create).await.unwrap();
    let url = cluster.database_url("legacy");
    let schema = "CREATE SEQUENCE clashes;
        CREATE FUNCTION clash() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
            IF nextval('clashes') = 1 THEN RAISE serialization_failure; END IF; END $$;
        DO $$ BEGIN EXECUTE format('CREATE FUNCTION old() RETURNS int LANGUAGE sql AS %L',
            'SELECT 1 -- caf' || chr(233)); END $$";
    pgretry_lab::connect(&url).await.unwrap().batch_execute(schema).await.unwrap();
    let args = ["exec", "--json", "--url", &url, "-c", "SELECT clash()"];
    assert_eq!(run(&mut pgretry(&args)).await.exits(0).json()["attempts"], 2);
}
