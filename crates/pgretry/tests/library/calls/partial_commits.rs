//! A `statement` that commits inside itself, and then fails, is neither repeated nor denied.

use pgretry::Outcome;
use pgretry_lab::{Fault, Plan, Point, ServerError, wait_until};
use pgretry_testkit::{
    BLOCKED, DieselDeadpool, End, FAIL_FUNCTION, Fixture, PAY, PAY_TWICE, Pool, Verb,
    on_each_driver, run,
};

const PAY_THEN_FAIL: &str = "CREATE PROCEDURE pay_then_fail(code text, INOUT paid bigint) \
    LANGUAGE plpgsql AS $$ BEGIN \
    INSERT INTO payment DEFAULT VALUES; COMMIT; PERFORM fail(code); END $$";

async fn an_error_after_an_inner_commit_is_an_unknown_outcome<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    fixture.sql(&format!("{FAIL_FUNCTION}; {PAY_THEN_FAIL}")).await;
    let db = fixture.db::<D>().await;
    let mut paid = 0;
    for code in ["40001", "40P01", "23505"] {
        for sql in [
            format!("CALL pay_then_fail('{code}', 0)"),
            format!("/* SELECT */ call {}.pay_then_fail('{code}', 0)", fixture.schema),
            format!("DO $$ BEGIN {PAY}; COMMIT; PERFORM fail('{code}'); END $$"),
        ] {
            for options in [db.with(), db.with().sql(&sql)] {
                let ran = run(options, Verb::Statement, &sql).await;
                paid += 1;
                assert_eq!(fixture.payments().await, paid, "{sql}");
                assert_eq!(ran.is(End::IN_DOUBT, 1).failure().sqlstate(), Some(code));
            }
        }
    }
}

async fn a_prepared_call_is_no_different<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    fixture.sql(&format!("{FAIL_FUNCTION}; {PAY_THEN_FAIL}")).await;
    let db = fixture.db::<D>().await;
    let sql = "CALL pay_then_fail('40001', 0)";
    for paid in 1..=2 {
        let result = db.statement(async |conn| D::number_on(conn, sql).await).await;
        assert_eq!((End::of(&result), fixture.payments().await), (End::IN_DOUBT, paid));
    }
}

async fn an_error_that_does_not_name_the_procedure_is_no_different<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    fixture.sql(PAY_TWICE).await;
    let db = fixture.db::<D>().await;
    let ran = run(db.with(), Verb::Statement, "CALL pay_twice()").await;
    assert_eq!(ran.is(End::IN_DOUBT, 1).failure().sqlstate(), Some("23505"));
    assert_eq!(fixture.payments().await, 1);
}

async fn a_real_deadlock_after_an_inner_commit_is_not_retried<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    let awaited = "SELECT FROM pg_locks WHERE relation = 'a'::regclass AND NOT granted";
    fixture
        .sql(&format!(
            "CREATE TABLE a (); CREATE TABLE b ();
         CREATE PROCEDURE pay_then_lock() LANGUAGE plpgsql AS $$ BEGIN
             {PAY}; COMMIT; LOCK a;
             WHILE (SELECT count(*) FROM payment) = 1 AND NOT EXISTS ({awaited}) LOOP
                 PERFORM pg_sleep(0.01);
             END LOOP;
             LOCK b;
         END $$"
        ))
        .await;
    let db = fixture.db::<D>().await;
    let rival = fixture.holding("SET deadlock_timeout = '1h'; LOCK b").await;

    let (ran, ()) = tokio::join!(run(db.with(), Verb::Statement, "CALL pay_then_lock()"), async {
        fixture.wait_for_sessions(1, "wait_event = 'PgSleep'").await;
        rival.batch_execute("LOCK a; COMMIT").await.unwrap();
    });
    assert_eq!(fixture.payments().await, 1);
    assert_eq!(ran.is(End::IN_DOUBT, 1).failure().sqlstate(), Some("40P01"));
}

async fn an_index_built_concurrently_is_not_retried_after_a_deadlock<D: Pool>() {
    let named = "CREATE INDEX CONCURRENTLY IF NOT EXISTS by_n ON payment (n)";
    let unnamed = "CREATE INDEX CONCURRENTLY ON payment (n)";
    for (sql, given) in [(named, false), (unnamed, false), (named, true)] {
        let fixture = Fixture::with_passwords().await;
        let db = fixture.db::<D>().await;
        let options = if given { db.with().sql(sql) } else { db.with() };
        let first_writer = fixture.holding(PAY).await;

        // The build waits for the first writer, and then for the second, which waits for the build.
        let (ran, ()) = tokio::join!(run(options, Verb::Statement, sql), async {
            fixture.wait_for_sessions(1, BLOCKED).await;
            let second = fixture.holding(&format!("SET deadlock_timeout = '1h'; {PAY}")).await;
            let queued = "SELECT count(*) FROM pg_locks \
                          WHERE relation = 'payment'::regclass AND NOT granted";
            let (locked, ()) =
                tokio::join!(second.batch_execute("LOCK payment IN SHARE MODE; COMMIT"), async {
                    wait_until(queued, async || fixture.number(queued).await == 1).await.unwrap();
                    first_writer.batch_execute("COMMIT").await.unwrap();
                });
            locked.unwrap();
        });
        assert_eq!(ran.is(End::IN_DOUBT, 1).failure().sqlstate(), Some("40P01"));
        let indexes = "SELECT count(*) FROM pg_index WHERE indrelid = 'payment'::regclass";
        assert_eq!(fixture.number(indexes).await, 1);
    }
}

async fn an_ordinary_statement_keeps_its_retries_and_its_own_errors<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    fixture.sql(&format!("{FAIL_FUNCTION}; {PAY_THEN_FAIL}; CREATE SEQUENCE tries")).await;
    let db = fixture.db::<D>().await;
    // A call in the connection's past says nothing of the statement after it.
    run(db.with(), Verb::Statement, "CALL pay_then_fail('23505', 0)").await;

    let third_time = "INSERT INTO payment \
                      SELECT CASE WHEN nextval('tries') < 3 THEN fail('40001') ELSE 1 END";
    run(db.with(), Verb::Statement, third_time).await.is(End::Ok, 3);
    run(db.with(), Verb::Statement, "INSERT INTO payment VALUES (NULL)").await.is(End::Own, 1);
    assert_eq!(fixture.payments().await, 2);

    fixture.relay.record();
    run(db.with(), Verb::Statement, PAY).await.is(End::Ok, 1);
    let mut sent = fixture.relay.statements();
    sent.retain(|sql| !sql.is_empty());
    assert_eq!(sent, [PAY], "only an error pays for the question");
}

async fn without_an_answer_from_the_server_only_the_given_text_removes_doubt<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    let db = fixture.db::<D>().await;
    let denied = Fault::Error(ServerError::new("42501", "permission denied"));
    let asked = Plan::new(Point::statement("pg_stat_activity"), denied).always();
    let asked = fixture.relay.inject_with(asked);
    let sql = "INSERT INTO payment VALUES (NULL)";

    run(db.with().sql(sql), Verb::Statement, sql).await.is(End::Own, 1);
    assert_eq!(asked.fired(), 0);
    let ran = run(db.with(), Verb::Statement, sql).await;
    assert!(ran.is(End::IN_DOUBT, 1).error.contains("the option `sql`"), "{}", ran.error);
    assert!(asked.fired() > 0);
}

async fn a_server_that_tracks_no_activity_leaves_the_doubt<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    let untracked = fixture.relay.url().replace("options=", "options=-ctrack_activities%3Doff%20");
    let db = fixture.on(D::open(&untracked, 1)).build().unwrap();
    fixture.sql(PAY_TWICE).await;

    run(db.with(), Verb::Statement, "CALL pay_twice()").await.is(End::IN_DOUBT, 1);

    assert_eq!(fixture.payments().await, 1);
}

async fn the_errors_context_is_enough_where_the_backend_cannot_be_seen<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    fixture.sql(&format!("{FAIL_FUNCTION}; {PAY_THEN_FAIL}")).await;
    let db = fixture.db::<D>().await;
    // Only for the pool's one connection, as if a pooler had given its backend to another client.
    run(db.with(), Verb::Read, "SET track_activities = off").await.is(End::Ok, 1);

    let block = format!("DO $$ BEGIN {PAY}; COMMIT; PERFORM fail('40001'); END $$");
    for sql in ["CALL pay_then_fail('40001', 0)", &block] {
        run(db.with(), Verb::Statement, sql).await.is(End::IN_DOUBT, 1);
    }
    assert_eq!(fixture.payments().await, 2);
}

async fn an_idempotent_call_that_failed_is_never_said_not_to_have_committed<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    fixture.sql(&format!("{FAIL_FUNCTION}; {PAY_THEN_FAIL}")).await;
    let db = fixture.db::<D>().await;
    for sql in ["CALL pay_then_fail('40001', 0)", "CALL pay_then_fail('23505', 0)"] {
        let ran = run(db.with().idempotent(), Verb::Statement, sql).await;
        assert_eq!(ran.failure().outcome(), Outcome::Unknown, "{}", ran.error);
    }
    assert!(fixture.payments().await >= 2);
}

#[tokio::test]
async fn diesels_statement_is_a_transaction_in_which_nothing_can_commit_early() {
    let fixture = Fixture::with_passwords().await;
    fixture.sql(&format!("{FAIL_FUNCTION}; {PAY_THEN_FAIL}")).await;
    let db = fixture.db::<DieselDeadpool>().await;
    for sql in ["CALL pay_then_fail('40001', 0)", "CREATE INDEX CONCURRENTLY ON payment (n)"] {
        run(db.with(), Verb::Statement, sql).await.is(End::Own, 1);
    }
    assert_eq!(fixture.payments().await, 0);
}

on_each_driver!(
    @autocommit
    an_error_after_an_inner_commit_is_an_unknown_outcome,
    a_prepared_call_is_no_different,
    an_error_that_does_not_name_the_procedure_is_no_different,
    a_real_deadlock_after_an_inner_commit_is_not_retried,
    an_index_built_concurrently_is_not_retried_after_a_deadlock,
    an_ordinary_statement_keeps_its_retries_and_its_own_errors,
    without_an_answer_from_the_server_only_the_given_text_removes_doubt,
    a_server_that_tracks_no_activity_leaves_the_doubt,
    the_errors_context_is_enough_where_the_backend_cannot_be_seen,
    an_idempotent_call_that_failed_is_never_said_not_to_have_committed,
);
