//! `exec` on a healthy server: what it runs, refuses and prints.

use pgretry_lab::Relay;
use serde_json::json;
use tempfile::tempdir;

use crate::support::{Database, finish, pgretry, run, run_with_input, write};

const PAY: &str = "INSERT INTO payment VALUES (1)";

#[tokio::test]
async fn it_prints_the_rows_and_the_outcome() {
    let database = Database::new().await;
    let sql = "INSERT INTO payment VALUES (1, 'one'), (22, NULL); TABLE payment; DO $$ BEGIN RAISE NOTICE 'hi'; END $$";
    let ran = run(&mut database.pgretry(&["exec", "-c", sql])).await.exits(0);
    let table = " id | note\n----+------\n 1  | one\n 22 |\n(2 rows)";
    assert_eq!(ran.stdout, format!("INSERT 2\n{table}\nDO\ncommitted\n"));
    assert_eq!(ran.stderr, "NOTICE: hi\n");

    let ran = run(&mut database.pgretry(&["exec", "--json", "-c", "TABLE payment"])).await;
    let rows = json!([["1", "one"], ["22", null]]);
    let results =
        json!([{ "command": "TABLE", "count": 2, "columns": ["id", "note"], "rows": rows }]);
    let wanted = json!({
        "outcome": "committed", "replayed": false, "attempts": 1, "results": results,
        "truncated": false, "ticket": null, "error": null,
    });
    assert_eq!(ran.json(), wanted);
}

#[tokio::test]
async fn flags_a_file_and_standard_input_give_the_same_sql() {
    let database = Database::new().await;
    let sql = "INSERT INTO payment VALUES (1, 'a\né'); -- paid\n";
    let folder = tempdir().unwrap();
    let from_windows = write(&folder, "pay.sql", format!("\u{feff}{}", sql.replace('\n', "\r\n")));
    run(&mut database.pgretry(&["exec", "-c", "-- first", "-c", sql.trim()])).await.exits(0);
    run(&mut database.pgretry(&["exec", "-f", &from_windows])).await.exits(0);
    run_with_input(&mut database.pgretry(&["exec"]), sql).await.exits(0);
    run_with_input(&mut database.pgretry(&["exec", "-f", "-"]), sql).await.exits(0);
    assert_eq!(database.count("payment WHERE note = E'a\\né'").await, 3);
    assert_eq!(database.count("payment WHERE note = E'a\\r\\né'").await, 1);

    let dumped = "INSERT INTO payment VALUES (2, 'a\r\nb');\n";
    run_with_input(&mut database.pgretry(&["exec"]), dumped).await.exits(0);
    assert_eq!(database.count("payment WHERE note = E'a\\r\\nb'").await, 1);
}

#[tokio::test]
async fn an_error_rolls_everything_back_and_names_its_line() {
    let database = Database::new().await;
    let sql = format!("{PAY};\nSELECT 'é',\n  nothing\nFROM payment");
    let ran = run(&mut database.pgretry(&["exec", "-c", &sql])).await.exits(1);
    assert_eq!(ran.says("line 3: ERROR 42703: column \"nothing\"").stdout, "not committed\n");
    let report = run(&mut database.pgretry(&["exec", "--json", "-c", &sql])).await.json();
    assert_eq!(
        [&report["error"]["line"], &report["error"]["sqlstate"]],
        [&json!(3), &json!("42703")]
    );
    assert_eq!(database.payments().await, 0);
}

#[tokio::test]
async fn the_outer_begin_sets_the_transactions_modes() {
    let database = Database::new().await;
    let show = "SELECT current_setting('transaction_isolation'), \
        current_setting('transaction_read_only'), current_setting('transaction_deferrable')";
    let sql = format!("BEGIN ISOLATION LEVEL SERIALIZABLE READ ONLY DEFERRABLE; {show}; COMMIT");
    let exec =
        |sql: &str, level| database.pgretry(&["exec", "--json", "-c", sql, "--isolation", level]);
    let report = run(&mut exec(&sql, "serializable")).await.exits(0).json();
    assert_eq!(report["results"][0]["rows"], json!([["serializable", "on", "on"]]));
    let report = run(&mut exec(show, "repeatable-read")).await.exits(0).json();
    assert_eq!(report["results"][0]["rows"], json!([["repeatable read", "off", "off"]]));
    run(&mut exec(&sql, "read-committed")).await.exits(2).says("disagree");
}

#[tokio::test]
async fn refused_sql_never_reaches_the_server() {
    let relay = Relay::start(&Database::new().await.url).await.unwrap();
    let exec = || pgretry(&["exec", "--url", &relay.url()]);
    for (rest, why) in [
        (&b"COMMIT; SELECT 1"[..], "line 2: COMMIT without BEGIN"),
        (b"\nrollback", "line 3: ROLLBACK"),
        (b"\\i other.sql", "line 2: \\i is a command of psql"),
        (b"COPY payment FROM stdin;\n1\tit's\n\\.\n", "line 2: COPY"),
        (b"SELECT 'caf\xe9'", "line 2 is not UTF-8"),
        (b"SELECT '\0'", "line 2 is not UTF-8"),
    ] {
        run_with_input(&mut exec(), [PAY.as_bytes(), b";\n", rest].concat())
            .await
            .exits(2)
            .says(why);
    }
    run(&mut exec()).await.exits(2).says("no statement");
    run(exec().args(["-f", "missing.sql"])).await.exits(2).says("missing.sql");
    run(exec().args(["-f", "/dev/zero"])).await.exits(2).says("limit of 16 MiB");
    run(exec().args(["-c", PAY, "--key", ""])).await.exits(2).says("key");
    assert_eq!(relay.connections(), 0);
}

#[tokio::test]
async fn words_in_strings_comments_and_bodies_are_not_transaction_control() {
    let database = Database::new().await;
    if database.major_version().await < 14 {
        // It has no BEGIN ATOMIC.
        return;
    }
    let sql = r"
        BEGIN; -- COMMIT;
        CREATE FUNCTION pay(n int) RETURNS void LANGUAGE sql BEGIN ATOMIC
            INSERT INTO payment VALUES (n, CASE WHEN n > 0 THEN E'\'; COMMIT;' END);
            INSERT INTO payment VALUES ($1, 'ROLLBACK; \q');
        END;
        /* /* ABORT; */ END; */
        DO $body$ BEGIN PERFORM pay(1); END; $body$;
        COMMIT;";
    run_with_input(&mut database.pgretry(&["exec"]), sql).await.exits(0);
    assert_eq!(database.payments().await, 2);
}

#[tokio::test]
async fn the_server_refuses_a_commit_that_the_lexer_took_for_text() {
    let database = Database::new().await;
    let mut exec = database.pgretry(&["exec", "-c", PAY, "-c", r"SELECT '\''; COMMIT; --'"]);
    exec.env("PGOPTIONS", "-c standard_conforming_strings=off");
    run(&mut exec).await.exits(1).says("cannot insert multiple commands");
    run(&mut database.pgretry(&["exec", "-c", PAY, "-c", "DO 'BEGIN COMMIT; END'"])).await.exits(1);
    assert_eq!(database.payments().await, 0);
}

#[tokio::test]
async fn a_script_can_turn_standard_conforming_strings_off() {
    let database = Database::new().await;
    let off = "SET standard_conforming_strings = off";
    let exec = |sql| database.pgretry(&["exec", "-c", off, "-c", sql]);
    run(&mut exec(r"INSERT INTO payment VALUES (1, 'it\'s; paid')")).await.exits(0);
    assert_eq!(database.count("payment WHERE note = 'it''s; paid'").await, 1);
    run(&mut exec(r"SELECT '\''; COMMIT; --'")).await.exits(2).says("COMMIT without BEGIN");
}

#[tokio::test]
async fn control_characters_in_rows_notices_and_errors_are_spelled_out() {
    let database = Database::new().await;
    for sql in [
        r#"SELECT E'\x1b[2J\r' AS U&"\001b""#,
        r"DO $$ BEGIN RAISE NOTICE E'\x1b[2J\r'; END $$",
        r"DO $$ BEGIN RAISE E'\x1b[2J\r' USING DETAIL = E'\x1b'; END $$",
    ] {
        run(&mut database.pgretry(&["exec", "-c", sql])).await.says(r"\u{1b}[2J\r").hides("\x1b");
    }
}

#[tokio::test]
async fn the_exit_code_gives_the_outcome_when_nobody_reads_the_output() {
    let database = Database::new().await;
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut exec = database.pgretry(&["exec", "-c", PAY]);
    finish(exec.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap()).await.exits(0);
    assert_eq!(database.payments().await, 1);
}

#[tokio::test]
async fn eight_processes_with_one_key_apply_the_work_once() {
    let database = Database::with_ledger().await;
    database.judge.batch_execute("BEGIN; LOCK payment").await.unwrap();
    let folder = tempdir().unwrap();
    let patient = write(&folder, "retry.toml", "key_wait = '2m'");
    let sql = "INSERT INTO payment VALUES (pg_backend_pid()) RETURNING id";
    let mut exec =
        database.pgretry(&["exec", "--json", "--policy", &patient, "--key", "rent", "-c", sql]);
    let children: Vec<_> = (0..8).map(|_| exec.spawn().unwrap()).collect();
    database.until_waiting("Lock", 8).await;
    database.judge.batch_execute("COMMIT").await.unwrap();

    let mut reports = Vec::new();
    for child in children {
        reports.push(finish(child).await.exits(0).json());
    }
    assert_eq!(database.payments().await, 1);
    assert_eq!(reports.iter().filter(|report| report["replayed"] == false).count(), 1);
    assert!(reports.iter().all(|report| report["results"] == reports[0]["results"]));
}

#[tokio::test]
async fn a_key_belongs_to_its_sql_and_its_scope() {
    let database = Database::new().await;
    let exec = |sql: &str| database.pgretry(&["exec", "--key", "rent'; --", "-c", sql]);
    run(&mut exec(PAY)).await.says("pgretry ledger install");
    run(&mut database.pgretry(&["ledger", "install"])).await.exits(0);

    run(&mut exec(&format!("{PAY}; SELECT 1 / 0"))).await.exits(1);
    run(&mut exec(PAY)).await.exits(0).hides("earlier run");
    run(&mut exec(&format!("/* again */ {PAY};"))).await.exits(0).says("earlier run");
    run(&mut exec("INSERT INTO payment VALUES (2)")).await.exits(2).says("other SQL");
    assert_eq!(database.payments().await, 1);
    run(exec(PAY).args(["--key-scope", "flat 2"])).await.exits(0);
    assert_eq!(database.payments().await, 2);
}

#[tokio::test]
async fn more_rows_than_a_key_can_store_are_cut_and_the_work_commits() {
    let database = Database::with_ledger().await;
    let sql = format!("SELECT repeat('\"', 1000) FROM generate_series(1, 1000); {PAY}");
    let ran = run(&mut database.pgretry(&["exec", "--json", "--key", "k", "-c", &sql])).await;
    let report = ran.exits(0).json();
    assert_eq!(
        [&report["truncated"], &report["results"][0]["count"]],
        [&json!(true), &json!(1000)]
    );
    assert_eq!(database.payments().await, 1);
}
