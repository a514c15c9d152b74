//! Code that is gone by the time of the fault.

use pgretry_testkit::Queries;

use super::{ENDS, GOES_ON, TAKES_LOCK, TRIGGER, after_losing_a_lock, fixture_with, routines};

const INSERT: &str = "Q INSERT INTO x VALUES (1)";

#[tokio::test]
async fn code_that_has_run_counts_after_it_is_replaced_or_dropped() {
    let view = "CREATE VIEW v AS SELECT hidden()";
    for (schema, request, change) in [
        (TRIGGER, INSERT, &*routines("NULL")),
        (TRIGGER, INSERT, "DROP TRIGGER fire ON x"),
        (TRIGGER, INSERT, "ALTER TABLE x RENAME TO y"),
        (view, "Q TABLE v", "CREATE OR REPLACE VIEW v AS SELECT 1 AS hidden"),
        (view, "Q TABLE v", "DROP FUNCTION hidden CASCADE"),
        (
            "ALTER TABLE x ADD b int; ALTER TABLE x ALTER b SET DEFAULT hidden()",
            INSERT,
            "ALTER TABLE x ALTER b DROP DEFAULT",
        ),
        (
            "INSERT INTO x VALUES (1); ALTER TABLE x ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON x USING (hidden() = a)",
            "Q BEGIN; SET LOCAL ROLE pg_monitor; TABLE x; COMMIT",
            "ALTER POLICY p ON x USING (true)",
        ),
    ] {
        let fixture = fixture_with(TAKES_LOCK, schema).await;
        let (mut holder, mut other) = (fixture.client().await, fixture.client().await);
        holder.ask(request).await;
        other.ask("Q TABLE t").await;
        fixture.direct.run(change).await;
        fixture.cut().await;
        // The first reading after the change is not the holder's.
        assert_eq!(other.ask("Q SELECT 1").await, GOES_ON, "{change}");
        assert_eq!(holder.ask("Q SELECT 1").await, ENDS, "{change}");

        let mut later = fixture.client().await;
        later.ask(request).await;
        fixture.cut().await;
        assert_eq!(later.ask("Q SELECT 1").await, GOES_ON, "{change}");
    }
}

#[tokio::test]
async fn a_routine_that_has_changed_may_have_done_whatever_its_database_does() {
    let elect = "CREATE FUNCTION elect() RETURNS void LANGUAGE sql AS 'SELECT pg_advisory_lock(2)'";
    for (schema, between, replies) in
        [(elect, "PERFORM elect()", ENDS), ("CREATE EXTENSION dblink", "PERFORM 1", GOES_ON)]
    {
        let fixture = fixture_with("NULL", &format!("{TRIGGER}; {schema}")).await;
        let mut client = fixture.client().await;
        fixture.direct.run(&routines(between)).await;
        client.ask(INSERT).await;
        fixture.direct.run(&routines("NULL")).await;
        fixture.cut().await;
        assert_eq!(client.ask("Q SELECT 1").await, replies, "{schema}");
    }
}

#[tokio::test]
async fn an_outside_effect_that_is_gone_stops_only_the_transactions_that_may_have_had_it() {
    let fixture = fixture_with("COPY x TO PROGRAM 'cat >/dev/null'", TRIGGER).await;
    let mut client = fixture.client().await;
    client.ask("Q BEGIN; INSERT INTO x VALUES (1)").await;
    fixture.direct.run(&routines("NULL")).await;
    assert_eq!(client.ask("Q SELECT clash()").await, "T | E 40001 | Z E");
    client.ask("Q ROLLBACK").await;

    fixture.direct.run("ALTER SEQUENCE clashes RESTART").await;
    let replies = client.ask("Q INSERT INTO x VALUES (1); SELECT clash()").await;
    assert_eq!(replies, "C INSERT 0 1 | T | D 0 | C SELECT 1 | Z I");
}

#[tokio::test]
async fn a_routine_that_the_session_defines_counts_once_it_is_called() {
    let fixture = fixture_with("NULL", "").await;
    let define = "CREATE FUNCTION f() RETURNS void LANGUAGE sql AS 'SELECT pg_advisory_lock(1)'";
    let called = format!("Q BEGIN; {define}; SELECT f(); DROP FUNCTION f; COMMIT");
    assert_eq!(after_losing_a_lock(&fixture, &called).await, ENDS);
    let migration =
        format!("Q BEGIN; {define}; GRANT ALL ON FUNCTION public.f() TO PUBLIC; COMMIT");
    assert_eq!(super::after_a_cut(&fixture, &migration).await, GOES_ON);
}

#[tokio::test]
async fn a_definition_that_was_rolled_back_counts() {
    let wrapper = "CREATE EXTENSION file_fdw; CREATE SERVER s FOREIGN DATA WRAPPER file_fdw";
    let fixture = fixture_with("NULL", &format!("{TRIGGER}; {wrapper}")).await;
    let piped = "CREATE FOREIGN TABLE f (a int) SERVER s OPTIONS (program 'true'); TABLE f";
    let replace = |body| {
        format!(
            "CREATE OR REPLACE FUNCTION hidden() RETURNS int LANGUAGE plpgsql AS $$ BEGIN {body}; RETURN 1; END $$"
        )
    };
    for (definition, is_replayed) in [
        (&*replace("COPY t TO PROGRAM 'cat >/dev/null'"), false),
        (piped, false),
        (&replace("PERFORM 1"), true),
    ] {
        fixture.direct.run("ALTER SEQUENCE clashes RESTART").await;
        let request = format!("Q BEGIN; {definition}; INSERT INTO x VALUES (1); SELECT clash()");
        let replies = fixture.client().await.ask(&request).await;
        let end = if is_replayed { "C SELECT 1 | Z T" } else { "E 40001 | Z E" };
        assert!(replies.ends_with(end), "{definition}: {replies}");
    }
}
