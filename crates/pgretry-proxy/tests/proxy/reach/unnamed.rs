//! Rarer ways for code to run unnamed. The server confirms that each one does.

use pgretry_testkit::Queries;

use super::{ENDS, GOES_ON, TAKES_LOCK, after_a_cut, after_losing_a_lock, fixture_with, routines};

/// What the server takes for free of effects, and a type with a default ordering that calls it.
const PURE: &str = "
    CREATE FUNCTION pure(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN public.hidden() * $1; END';
    CREATE TYPE mood AS ENUM ('sad', 'glad')";

const ORDERING: &str = "
    CREATE FUNCTION compare(point, point) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT pure($1[0]::int) - 1';
    CREATE FUNCTION same(point, point) RETURNS bool IMMUTABLE LANGUAGE sql AS 'SELECT true';
    CREATE OPERATOR === (function = same, leftarg = point, rightarg = point, commutator = ===);
    CREATE OPERATOR CLASS by_x FOR TYPE point USING btree AS OPERATOR 3 ===, FUNCTION 1 compare(point, point);
    ALTER TABLE x ADD p point DEFAULT '(1,1)'";

const INSERT: &str = "Q INSERT INTO x VALUES (1)";
const TWO_ROWS: &str = "Q INSERT INTO x VALUES (1), (2)";

const PLACES: [(&str, &str); 23] = [
    (
        "CREATE FUNCTION of_int(int) RETURNS mood LANGUAGE sql AS 'SELECT hidden(); SELECT ''sad''::mood';
         CREATE CAST (int AS mood) WITH FUNCTION of_int AS ASSIGNMENT; ALTER TABLE x ADD m mood",
        "Q INSERT INTO x VALUES (1, 1)",
    ),
    (
        "CREATE FUNCTION to_int(mood) RETURNS int LANGUAGE sql AS 'SELECT hidden()';
         CREATE CAST (mood AS int) WITH FUNCTION to_int; ALTER TABLE x ADD m mood; INSERT INTO x VALUES (1, 'sad')",
        "Q SELECT m::int FROM x",
    ),
    (
        "CREATE FUNCTION to_int(date) RETURNS int LANGUAGE sql AS 'SELECT hidden()';
         CREATE CAST (date AS int) WITH FUNCTION to_int AS ASSIGNMENT",
        "Q INSERT INTO x VALUES (current_date)",
    ),
    (
        "CREATE FUNCTION on_ddl() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN PERFORM hidden(); END';
         CREATE EVENT TRIGGER e ON ddl_command_end WHEN TAG IN ('COMMENT') EXECUTE FUNCTION on_ddl()",
        "Q COMMENT ON TABLE t IS NULL",
    ),
    ("CREATE INDEX ON x (pure(a))", INSERT),
    ("CREATE INDEX ON x (a) WHERE pure(a) = 1", INSERT),
    ("INSERT INTO x VALUES (1); CREATE INDEX i ON x (pure(a))", "Q REINDEX INDEX i"),
    ("INSERT INTO x VALUES (1); CREATE INDEX ON x (pure(a))", "Q ANALYZE"),
    ("ALTER TABLE x ADD b int GENERATED ALWAYS AS (pure(a)) STORED", INSERT),
    ("ALTER TABLE x ADD EXCLUDE (pure(a) WITH =)", INSERT),
    ("{ordering}; CREATE INDEX ON x (p by_x)", TWO_ROWS),
    (
        "CREATE FUNCTION step(int, int) RETURNS int LANGUAGE sql AS 'SELECT hidden()';
         CREATE AGGREGATE total(int) (sfunc = step, stype = int)",
        "Q SELECT total(1)",
    ),
    (
        "CREATE FUNCTION same(mood, int) RETURNS bool LANGUAGE sql AS 'SELECT hidden() = 1';
         CREATE OPERATOR = (function = same, leftarg = mood, rightarg = int)",
        "Q SELECT 'sad'::mood IN (1)",
    ),
    (
        "CREATE DOMAIN d int CHECK (hidden() = 1); CREATE DOMAIN e d; CREATE TYPE pair AS (e e[]);
         ALTER TABLE x ADD pairs pair[]",
        r#"Q INSERT INTO x VALUES (1, '{"({1})"}')"#,
    ),
    (
        "CREATE DOMAIN d int CHECK (hidden() = 1); CREATE FUNCTION f(d) RETURNS int LANGUAGE sql AS 'SELECT $1'",
        "Q SELECT f(1)",
    ),
    ("CREATE FUNCTION f(int = hidden()) RETURNS int LANGUAGE sql AS 'SELECT $1'", "Q SELECT f()"),
    (
        "CREATE FUNCTION f(x) RETURNS int LANGUAGE sql AS 'SELECT hidden()'; INSERT INTO x VALUES (1)",
        "Q SELECT x.f FROM x",
    ),
    (
        r"SET check_function_bodies = off;
          CREATE OR REPLACE FUNCTION f() RETURNS void SET standard_conforming_strings = off
              LANGUAGE plpgsql AS $$ BEGIN PERFORM '\'', hidden(), '\''; END $$",
        "Q SELECT f()",
    ),
    (
        "CREATE VIEW v AS SELECT 1 AS a;
         CREATE TRIGGER fire INSTEAD OF INSERT ON v FOR EACH ROW EXECUTE FUNCTION fire()",
        "Q INSERT INTO v VALUES (1)",
    ),
    (
        "CREATE TABLE p (a int) PARTITION BY LIST (a); ALTER TABLE p ATTACH PARTITION x DEFAULT;
         CREATE TRIGGER fire AFTER INSERT ON p FOR EACH ROW EXECUTE FUNCTION fire()",
        INSERT,
    ),
    (
        "CREATE TABLE p (a int) PARTITION BY LIST (pure(a)); ALTER TABLE p ATTACH PARTITION x FOR VALUES IN (1)",
        INSERT,
    ),
    (
        "CREATE TABLE p (a int PRIMARY KEY); ALTER TABLE x ADD FOREIGN KEY (a) REFERENCES p;
         CREATE TRIGGER fire BEFORE TRUNCATE ON x EXECUTE FUNCTION fire()",
        "Q TRUNCATE p CASCADE",
    ),
    (
        "INSERT INTO x VALUES (1); ALTER TABLE x ADD CONSTRAINT c CHECK (hidden() = 1) NOT VALID",
        "Q ALTER TABLE x VALIDATE CONSTRAINT c",
    ),
];

#[tokio::test]
async fn each_ends_a_session_only_if_it_leaves_state() {
    let mut wrong = Vec::new();
    for (schema, request) in PLACES {
        let schema = format!("{PURE}; {}", schema.replace("{ordering}", ORDERING));
        let fixture = fixture_with("NULL", &schema).await;
        let harmless = after_a_cut(&fixture, request).await;
        let fixture = fixture_with(TAKES_LOCK, &schema).await;
        if (&*harmless, &*after_losing_a_lock(&fixture, request).await) != (GOES_ON, ENDS) {
            wrong.push((schema, harmless));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[tokio::test]
async fn a_built_in_function_counts_under_any_name() {
    for (schema, request) in [
        (
            "CREATE OPERATOR @@@ (function = pg_try_advisory_lock, leftarg = int, rightarg = int)",
            "Q SELECT 1 @@@ 1",
        ),
        (
            "CREATE FUNCTION f(bool = pg_try_advisory_lock(1)) RETURNS int LANGUAGE sql AS 'SELECT $1::int'",
            "Q SELECT f()",
        ),
        (
            "CREATE FUNCTION f(bigint) RETURNS void LANGUAGE internal AS 'pg_advisory_lock_int8'",
            "Q SELECT f(1)",
        ),
    ] {
        let fixture = fixture_with("NULL", schema).await;
        assert_eq!(after_losing_a_lock(&fixture, request).await, ENDS, "{schema}");
    }
}

#[tokio::test]
async fn what_newer_servers_run_counts_too() {
    for (version, schema, request) in [
        (14, "INSERT INTO x VALUES (1); CREATE STATISTICS s ON (pure(a)) FROM x", "Q ANALYZE x"),
        (
            17,
            "CREATE FUNCTION on_login() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN PERFORM hidden(); END';
             CREATE EVENT TRIGGER e ON login EXECUTE FUNCTION on_login()",
            "Q SELECT 2",
        ),
    ] {
        let fixture = fixture_with("NULL", PURE).await;
        if fixture.direct.major_version().await >= version {
            fixture.direct.run(schema).await;
            assert_eq!(after_a_cut(&fixture, request).await, GOES_ON, "{schema}");
            fixture.direct.run(&routines(TAKES_LOCK)).await;
            assert_eq!(after_losing_a_lock(&fixture, request).await, ENDS, "{schema}");
        }
    }
}

#[tokio::test]
async fn a_program_or_a_file_is_not_written_twice() {
    let foreign = "CREATE EXTENSION file_fdw; CREATE SERVER s FOREIGN DATA WRAPPER file_fdw;
        CREATE FOREIGN TABLE piped (a int) SERVER s OPTIONS (program 'true');
        CREATE FOREIGN TABLE filed (a text) SERVER s OPTIONS (filename 'PG_VERSION')";
    for (body, is_replayed) in [
        ("COPY x TO PROGRAM 'cat >/dev/null'", false),
        ("EXECUTE format('COPY x TO %L', current_setting('data_directory') || '/copied')", false),
        ("PERFORM FROM piped", false),
        ("PERFORM FROM filed", true),
    ] {
        let fixture =
            fixture_with(body, &format!("{foreign}; CREATE VIEW v AS SELECT hidden()")).await;
        let replies = fixture.client().await.ask("Q BEGIN; TABLE v; SELECT clash(); COMMIT").await;
        assert_eq!(!replies.contains("E 40001"), is_replayed, "{body}: {replies}");
        assert!(replies.starts_with("C BEGIN | T | D 1"), "{body}: {replies}");
    }
}
