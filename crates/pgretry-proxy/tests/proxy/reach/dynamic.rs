//! SQL that a routine builds: a template reaches what fits it, and other text reaches anything.

use pgretry_testkit::Queries;

use super::{
    ENDS, GOES_ON, TAKES_LOCK, TRIGGER, after_a_cut, after_losing_a_lock, fixture_with,
    restart_proxy,
};

fn routine(body: &str) -> String {
    format!(
        "CREATE OR REPLACE FUNCTION run(given text) RETURNS void LANGUAGE plpgsql AS $run$
         DECLARE q text; part text := 'lo' || 'g'; r record; n int := 1; BEGIN {body}; END $run$"
    )
}

#[tokio::test]
async fn text_that_can_be_anything_can_call_a_built_in_function() {
    let lock = "SELECT pg_advisory_lock(1)";
    let schema = format!(
        "CREATE EXTENSION tablefunc; CREATE TABLE job AS SELECT '{lock}' AS sql;
         CREATE VIEW xml AS SELECT query_to_xml(sql, true, true, '') FROM job"
    );
    let mut fixture = fixture_with("NULL", &schema).await;
    for (body, given) in [
        ("EXECUTE given", lock),
        ("EXECUTE $1", lock),
        ("q := 'SELECT 1'; IF n = 1 THEN q := given; END IF; EXECUTE q", lock),
        ("q := 'SELECT 1'; FOR i IN 1..2 LOOP EXECUTE q; q = given; END LOOP", lock),
        ("q := 'SELECT 1'; SELECT 1, sql INTO n, q FROM job; EXECUTE q", ""),
        ("FOR q IN TABLE job LOOP EXECUTE q; END LOOP", ""),
        ("FOR r IN TABLE job LOOP EXECUTE r.sql; END LOOP", ""),
        ("EXECUTE (SELECT sql FROM job)", ""),
        ("EXECUTE 'SELECT 1 FROM job WHERE ' || given", "pg_try_advisory_lock(1)"),
        ("EXECUTE format('SELECT 1 FROM %s', given)", "pg_try_advisory_lock(1)"),
        ("EXECUTE 'INSERT INTO ' || given", "t SELECT pg_try_advisory_lock(1)::int"),
        ("EXECUTE format('SELECT %I(1)', given)", "pg_advisory_lock"),
        ("EXECUTE format('SELECT pg_%I(1)', given)", "advisory_lock"),
        ("EXECUTE 'SELECT pg_advisory' || '_lock(1)'", ""),
        ("EXECUTE format('DO %L', given)", "BEGIN PERFORM pg_advisory_lock(1); END"),
        ("PERFORM query_to_xml(given, true, true, '')", lock),
        ("PERFORM FROM xml", ""),
    ] {
        fixture.direct.run(&routine(body)).await;
        restart_proxy(&mut fixture).await;
        let request = format!("Q SELECT run('{given}')");
        assert_eq!(after_losing_a_lock(&fixture, &request).await, ENDS, "{body}");
    }
    for request in [
        &format!("Q SELECT query_to_xml('{lock}', true, true, '')"),
        &format!("P SELECT query_to_xml($1, true, true, '') | B ={lock} | E | S"),
        "Q SELECT * FROM crosstab('SELECT 1, 1, pg_try_advisory_lock(1)') AS (a int, b bool)",
        "Q DO $$ BEGIN EXECUTE (SELECT sql FROM job); END $$",
    ] {
        assert_eq!(after_losing_a_lock(&fixture, request).await, ENDS, "{request}");
    }
}

#[tokio::test]
async fn a_template_is_not_taken_to_call_what_the_database_has() {
    let schema = "CREATE EXTENSION dblink; CREATE EXTENSION pg_trgm; CREATE EXTENSION tablefunc;
        CREATE TABLE log (a int); CREATE TABLE log_1 (a int)";
    let mut fixture = fixture_with(TAKES_LOCK, schema).await;
    for body in [
        "EXECUTE format('INSERT INTO %I.%I (a) VALUES (%L)', 'public', given, n)",
        "EXECUTE 'INSERT INTO ' || quote_ident(given) || ' (a) VALUES ($1)' USING n",
        "EXECUTE 'INSERT INTO ' || given || ' SELECT ' || quote_literal(n)",
        "EXECUTE format('UPDATE %s SET %I = %s', given::regclass, 'a', n)",
        "q := 'UPDATE ' || part; q := q || ' SET a = 1'; IF n = 1 THEN q := q || ' WHERE a = 2'; END IF; EXECUTE q",
        "part := given || '_' || n; EXECUTE format('CREATE TABLE IF NOT EXISTS %1$I (LIKE log); INSERT INTO %1$I VALUES (1)', part)",
        "SELECT string_agg(quote_ident(attname), ', ') INTO q FROM pg_attribute WHERE attrelid = given::regclass AND attnum > 0;
         EXECUTE format('INSERT INTO log SELECT %s FROM %I', q, given)",
        "EXECUTE 'SELECT 1 FROM log WHERE a::text = ''' || given || ''''",
        "PERFORM * FROM crosstab('SELECT a, a, a FROM log') AS (a int, b int)",
    ] {
        fixture.direct.run(&routine(body)).await;
        restart_proxy(&mut fixture).await;
        fixture.direct.run("ALTER SEQUENCE clashes RESTART").await;
        let replies = after_a_cut(&fixture, "Q SELECT run('log'); SELECT clash()").await;
        assert_eq!(replies, GOES_ON, "{body}");
    }
}

#[tokio::test]
async fn a_hole_reaches_each_object_that_fits_it() {
    let schema = format!(
        "{TRIGGER}; CREATE TABLE log_x (a int); CREATE TABLE x_log (a int); CREATE VIEW v AS SELECT hidden();
         CREATE FUNCTION on_x() RETURNS void LANGUAGE sql AS ''"
    );
    let mut fixture = fixture_with(TAKES_LOCK, &schema).await;
    for (body, given, takes_lock) in [
        ("EXECUTE format('INSERT INTO %I VALUES (1)', given)", "x", true),
        ("EXECUTE format('INSERT INTO %I VALUES (1)', 'log_' || given)", "x", false),
        ("EXECUTE 'INSERT INTO ' || given || '_log VALUES (1)'", "x", false),
        ("EXECUTE format('SELECT * FROM log_x RIGHT JOIN %I ON true', given)", "v", true),
        ("EXECUTE format('SELECT * FROM (SELECT) s, public.%I', given)", "v", true),
        ("EXECUTE format('SELECT %I FROM log_x', given)", "a", false),
        ("EXECUTE format('SELECT %I()', 'hid' || given)", "den", true),
        ("EXECUTE format('SELECT %I()', 'on_' || given)", "x", false),
        ("PERFORM table_to_xml(given::regclass, true, true, '')", "v", true),
    ] {
        fixture.direct.run(&routine(body)).await;
        restart_proxy(&mut fixture).await;
        let request = format!("Q SELECT run('{given}')");
        if takes_lock {
            assert_eq!(after_losing_a_lock(&fixture, &request).await, ENDS, "{body}");
        } else {
            assert_eq!(after_a_cut(&fixture, &request).await, GOES_ON, "{body}");
        }
    }
}

#[tokio::test]
async fn a_triggers_arguments_count_as_its_sql() {
    let schema = "
        CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN EXECUTE 'SELECT ' || TG_ARGV[0]; RETURN NEW; END $$;
        CREATE TRIGGER s BEFORE INSERT ON x EXECUTE FUNCTION stamp('pg_advisory_lock(1)');
        CREATE TRIGGER s BEFORE INSERT ON t EXECUTE FUNCTION stamp('now()')";
    let fixture = fixture_with("NULL", schema).await;
    assert_eq!(after_losing_a_lock(&fixture, "Q INSERT INTO x VALUES (1)").await, ENDS);
    assert_eq!(after_a_cut(&fixture, "Q INSERT INTO t VALUES (1)").await, GOES_ON);
}

#[tokio::test]
async fn a_triggers_column_can_be_any_text_only_if_its_type_can() {
    let schema = "
        CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN EXECUTE format('SELECT %s, %s', NEW.a, TG_NARGS % 2); RETURN NEW; END $$;
        CREATE TRIGGER s BEFORE INSERT ON x FOR EACH ROW EXECUTE FUNCTION stamp()";
    let fixture = fixture_with("NULL", schema).await;
    assert_eq!(after_a_cut(&fixture, "Q INSERT INTO x VALUES (1)").await, GOES_ON);
    fixture.direct.run("ALTER TABLE x ALTER a TYPE text").await;
    let request = "Q INSERT INTO x VALUES ('pg_advisory_lock(1)')";
    assert_eq!(after_losing_a_lock(&fixture, request).await, ENDS);
}
