//! `exec` with values for `$1`, `$2` and so on, and with a key's retention.

use serde_json::json;

use crate::support::{Database, run};

const PAY: &str = "INSERT INTO payment VALUES ($1, $2)";

#[tokio::test]
async fn values_take_their_places_in_order_and_their_types_from_there() {
    let database = Database::new().await;
    // BEGIN ATOMIC came with PostgreSQL 14.
    let body = match database.major_version().await {
        ..14 => "LANGUAGE sql AS 'INSERT INTO payment VALUES ($1 * 2, $2)'",
        _ => "BEGIN ATOMIC INSERT INTO payment VALUES ($1 * 2, $2); END",
    };
    let sql = format!(
        "CREATE PROCEDURE pay(int, text) {body};
         PREPARE twice(int) AS SELECT $1 * 2;
         {PAY}; CALL pay($1, $3);
         SELECT id, note, '$1', $$ $9 $$ FROM payment /* $8 */ WHERE id <= $1 ORDER BY id LIMIT $4;
         EXECUTE twice(4)"
    );
    let mut exec = database.pgretry(&["exec", "--json", "-c", &sql]);
    exec.args(["--param", "-7", "--param-null", "--param", "", "--param-null"]);

    let report = run(&mut exec).await.exits(0).json();

    let rows = json!([["-14", "", "$1", " $9 "], ["-7", null, "$1", " $9 "]]);
    assert_eq!(report["results"][4]["rows"], rows);
    assert_eq!(report["results"][5]["rows"], json!([["8"]]));
}

#[tokio::test]
async fn a_value_stays_text_whatever_the_server_takes_for_a_quote() {
    let database = Database::new().await;
    let texts = [
        "'); DELETE FROM payment; --",
        "a\\",
        "\\'",
        "$1 $$ */ \"",
        "é😀\n",
        "NULL",
        "postgres://a:b@c",
    ];
    for conforming in ["on", "off"] {
        let options = format!("-c standard_conforming_strings={conforming}");
        for (text, flags) in
            texts.iter().flat_map(|text| [(text, &[][..]), (text, &["--inline-params"])])
        {
            let mut exec =
                database.pgretry(&["exec", "--json", "-c", "SELECT $1", "--param", text]);
            exec.args(flags);
            let report = run(exec.env("PGOPTIONS", &options)).await.exits(0).json();
            assert_eq!(report["results"][0]["rows"], json!([[text]]));
        }
    }

    // To this server, $1 is inside a string.
    let sql = r"INSERT INTO payment SELECT 1, 'a\' || $1 --'";
    for flags in [&[][..], &["--inline-params"]] {
        let mut exec = database.pgretry(&["exec", "-c", sql, "--param", " || current_user --"]);
        exec.args(flags).env("PGOPTIONS", "-c standard_conforming_strings=off");
        run(&mut exec).await.exits(1);
    }
    assert_eq!(database.payments().await, 0);
}

#[tokio::test]
async fn a_wrong_count_is_refused_and_a_wrong_value_rolls_back() {
    let database = Database::new().await;
    let long = "x".repeat(100_000);
    let many = format!("SELECT {}$1", "$1 || ".repeat(700));
    for (sql, values, code, complaint) in [
        (PAY, &[][..], 2, "line 2: $1 has no value; --param and --param-null gave 0"),
        (PAY, &["1"], 2, "line 2: $2 has no value; --param and --param-null gave 1"),
        (PAY, &["1", "a", "hunter2"], 2, "a value was given for $3, which the SQL does not use"),
        ("SELECT $2", &["hunter2", "b"], 2, "a value was given for $1"),
        ("SELECT $0", &["a"], 2, "$0 has no value"),
        ("SELECT $99999999999999999999999", &["a"], 2, "has no value"),
        (&many, &[&long], 2, "larger than 64 MiB"),
        ("SELECT $1,\n$2::int", &["a\nb", "c"], 1, "line 2: ERROR 22P02"),
    ] {
        let mut exec =
            database.pgretry(&["exec", "-c", "INSERT INTO payment VALUES (1)", "-c", sql]);
        exec.args(values.iter().flat_map(|value| ["--param", value]));
        run(&mut exec).await.exits(code).says(complaint).hides("hunter2");
    }
    assert_eq!(database.payments().await, 0);
}

#[tokio::test]
async fn the_placeholders_of_a_generic_plan_are_left_to_the_server() {
    let database = Database::new().await;
    let explain = |sql| database.pgretry(&["exec", "-c", sql]);

    // Before PostgreSQL 16, the server refuses it.
    run(&mut explain("EXPLAIN (COSTS, generic_plan) SELECT $1::int")).await.hides("has no value");
    run(&mut explain("EXPLAIN SELECT $1::int AS generic_plan")).await.exits(2).says("has no value");
}

#[tokio::test]
async fn a_key_is_replayed_only_for_the_same_values() {
    let database = Database::with_ledger().await;
    let exec = async |flags: &[&str]| {
        run(database.pgretry(&["exec", "--json", "--key", "k", "-c", PAY]).args(flags)).await
    };

    for replayed in [false, true] {
        assert_eq!(
            exec(&["--param=12", "--param-null"]).await.exits(0).json()["replayed"],
            replayed
        );
    }
    for other in
        [["--param=12", "--param=NULL"], ["--param=12", "--param="], ["--param=1", "--param=2"]]
    {
        exec(&other).await.exits(2).says("already used for other SQL or parameters");
    }
    assert_eq!(database.payments().await, 1);
}

#[tokio::test]
async fn without_values_the_fingerprint_is_that_of_the_sql_alone() {
    let database = Database::with_ledger().await;

    run(&mut database.pgretry(&["exec", "--key", "k", "-c", "SELECT  1"])).await.exits(0);

    let keys = "pgretry.idempotency_keys WHERE fingerprint = encode(sha256('SELECT 1;'), 'hex')";
    assert_eq!(database.count(keys).await, 1);
}

#[tokio::test]
async fn a_key_lasts_as_long_as_the_flag_says() {
    let database = Database::with_ledger().await;
    let exec =
        async |flags: &[&str]| run(database.pgretry(&["exec", "-c", "SELECT 1"]).args(flags)).await;

    exec(&["--key-retention", "40d"]).await.exits(2).says("--key");
    exec(&["--key", "k", "--key-retention", "4000d"]).await.exits(2).says("retention");
    exec(&["--key", "k", "--key-retention", "40d"]).await.exits(0);

    let days = "round((expires - date_part('epoch', now())) / 86400)";
    assert_eq!(database.count(&format!("pgretry.idempotency_keys WHERE {days} = 40")).await, 1);
}

#[tokio::test]
async fn a_value_can_name_the_tenant() {
    let database = Database::new().await;
    let sql = "SET LOCAL app.tenant = $1; SELECT current_setting('app.tenant')";
    let mut exec = database.pgretry(&["exec", "--json", "-c", sql, "--param", "o'hara; --"]);

    let report = run(&mut exec).await.exits(0).json();

    assert_eq!(report["results"][1]["rows"], json!([["o'hara; --"]]));
}

#[tokio::test]
async fn bound_values_give_what_literals_give() {
    let sql = "CREATE TYPE mood AS ENUM ('7');
        CREATE PROCEDURE twice(INOUT n int) LANGUAGE sql AS 'SELECT n * 2';
        INSERT INTO payment VALUES ($1, $1) RETURNING id + 1, note || $1;
        UPDATE payment SET id = id + $1 WHERE $2 IS NULL;
        SELECT concat($1, 'a'), json_build_object('n', $1), $1::mood, make_interval(days => $1), $2::date;
        SELECT $1; SELECT $1;
        WITH gone AS (DELETE FROM payment WHERE note = $1 RETURNING id) SELECT * FROM gone;
        CALL twice($1);
        CREATE TABLE made AS SELECT $1::int AS n; TABLE made;
        SET LOCAL search_path TO $3; SET app.n = $1; SET LOCAL TIME ZONE $4;
        SELECT current_setting('search_path'), current_setting('app.n'), current_setting('TimeZone')";
    let results = async |flags: &[&str]| {
        let database = Database::new().await;
        let mut exec =
            database.pgretry(&["exec", "--json", "-c", sql, "--param=7", "--param-null"]);
        exec.args(["--param=A, b", "--param=Asia/Tokyo"]).args(flags);
        run(&mut exec).await.exits(0).json()["results"].take()
    };

    let bound = results(&[]).await;

    assert_eq!(bound[2]["rows"], json!([["8", "77"]]));
    assert_eq!(bound, results(&["--inline-params"]).await);
}

#[tokio::test]
async fn a_repeated_placeholder_can_stand_in_expressions_that_must_match() {
    let database = Database::new().await;
    for sql in [
        "SELECT s || $1 FROM (VALUES ('a'), ('a')) t (s) GROUP BY s || $1",
        "SELECT DISTINCT s || $1 FROM (VALUES ('a'), ('a')) t (s) ORDER BY s || $1",
        "CREATE TABLE made (s) WITH (fillfactor = 90) AS SELECT 'a' || $1; TABLE made",
    ] {
        let mut exec = database.pgretry(&["exec", "--json", "-c", sql, "--param", "b"]);
        let report = run(&mut exec).await.exits(0).json();
        assert_eq!(report["results"].as_array().unwrap().last().unwrap()["rows"], json!([["ab"]]));
    }
    let set = ["exec", "-c", "SET LOCAL transaction_isolation = $1", "--param", "serializable"];
    run(&mut database.pgretry(&set)).await.exits(2).says("--inline-params");
}
