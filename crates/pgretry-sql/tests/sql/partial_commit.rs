use pgretry_core::Engine;
use pgretry_sql::{Effects, changes_schema, commits_inside, commits_inside_on, copies};

fn check(function: fn(&[u8]) -> bool, wanted: bool, texts: &[&str]) {
    for text in texts {
        assert_eq!(function(text.as_bytes()), wanted, "{text}");
    }
}

#[test]
fn statements_that_commit_inside_themselves_are_found() {
    let texts = [
        "call p()",
        "/* a /* b */ */ -- c\rDO $$ BEGIN END $$",
        "CREATE UNIQUE INDEX CONCURRENTLY ON t (a)",
        "DROP INDEX CONCURRENTLY i",
        "ALTER TABLE t DETACH PARTITION p CONCURRENTLY",
        "ALTER DATABASE d SET TABLESPACE s",
        "DROP DATABASE d",
        "DROP SUBSCRIPTION s",
        "VACUUM",
        "analyse t, u",
        "CLUSTER",
        "REINDEX SCHEMA s",
        "INSERT INTO t VALUES (1); COMMIT; SELECT 1/0",
        "BEGIN; SELECT 1;END",
        "BEGIN; PREPARE TRANSACTION 'x'",
        "CREATE PROCEDURE p() BEGIN ATOMIC SELECT 1; END; END",
        r"SELECT '\'; COMMIT; --'",
        r"SELECT '\''; COMMIT; --'",
    ];
    check(commits_inside, true, &texts);
}

#[test]
fn statements_that_only_mention_a_commit_are_not() {
    let texts = [
        "",
        "INSERT INTO t VALUES ('; COMMIT') ON CONFLICT DO NOTHING",
        "SELECT CASE WHEN true THEN 1 END AS concurrently; -- CALL",
        "SELECT $a$ $$; CALL p() $a$, \"; do\"",
        "EXPLAIN ANALYZE SELECT 1",
        "CREATE INDEX ON t (a)",
        "ALTER TABLE t DETACH PARTITION p",
        "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1; END",
        "PREPARE transaction AS SELECT 1",
    ];
    check(commits_inside, false, &texts);
}

#[test]
fn a_text_with_no_statement_in_sight_may_commit() {
    check(commits_inside, true, &["/* a", "-- a", "/* a */ ", "SELECT 1; /* a"]);
}

#[test]
fn a_cut_anywhere_in_a_committing_statement_does_not_hide_it() {
    for statement in [
        "CALL p()",
        "CREATE UNIQUE INDEX CONCURRENTLY i ON t (a)",
        "ALTER TABLE t DETACH PARTITION p CONCURRENTLY",
        "PREPARE TRANSACTION 'x'",
    ] {
        for seen in 0..statement.len() {
            let text = format!("/*{}*/{}", " ".repeat(1019 - seen), &statement[..seen]);
            assert!(commits_inside(text.as_bytes()), "{}", &statement[..seen]);
        }
    }
}

#[test]
fn a_long_plain_statement_that_is_cut_does_not_commit() {
    for start in ["INSERT INTO t VALUES ('", "SELECT '", "UPDATE t /* ", "CREATE TABLE t (a"] {
        assert!(!commits_inside(format!("{start:a<1023}").as_bytes()), "{start}");
    }
}

#[test]
fn schema_changes_are_found_in_any_statement() {
    let changes = [
        "SELECT 1; truncate t",
        "CREATE TEMP TABLE t ()",
        "GRANT ALL ON t TO u",
        "COMMENT ON TABLE t IS ''",
        "SELECT * INTO u FROM t",
        "WITH a AS (SELECT 1) SELECT 1 INTO u",
        "EXPLAIN ANALYZE CREATE TABLE u AS SELECT 1",
    ];
    check(changes_schema, true, &changes);
    let others = [
        "",
        "INSERT INTO t SELECT 'DROP TABLE t' -- ; DROP",
        "WITH a AS (INSERT INTO t VALUES (1)) MERGE INTO u USING a ON true WHEN MATCHED THEN DELETE",
        "SELECT comment, t.create, 1 AS into FROM t",
    ];
    check(changes_schema, false, &others);
}

#[test]
fn copy_is_found_in_any_statement() {
    check(copies, true, &["copy t FROM STDIN", "SELECT 1; /* */ COPY t TO '/f'"]);
    check(copies, false, &["", "SELECT copy FROM t", "SELECT '; COPY'"]);
}

#[test]
fn distributed_engines_also_commit_inside_ddl_and_yugabyte_inside_copy() {
    let engines = [Engine::Postgres, Engine::Pgd, Engine::Cockroach, Engine::Yugabyte];
    for (sql, wanted) in [
        ("INSERT INTO t VALUES (1)", [false; 4]),
        ("COPY t FROM STDIN", [false, false, false, true]),
        ("TRUNCATE t", [false, false, true, true]),
        ("CALL p()", [true; 4]),
    ] {
        assert_eq!(
            engines.map(|engine| commits_inside_on(sql.as_bytes(), engine)),
            wanted,
            "{sql}"
        );
    }
}

#[test]
fn an_engine_adds_only_the_effect_that_it_has() {
    let ddl = Effects::CHANGES_SCHEMA;
    assert_eq!(ddl.on(Engine::Cockroach, Effects::empty()), ddl | Effects::MAY_COMMIT);
    let copy_in = Effects::COPIES | Effects::WRITES;
    assert_eq!(copy_in.on(Engine::Yugabyte, Effects::empty()), copy_in | Effects::STANDS_ALONE);
    let copy_out = Effects::COPIES | Effects::READS;
    assert_eq!(copy_out.on(Engine::Yugabyte, Effects::empty()), copy_out);
}
