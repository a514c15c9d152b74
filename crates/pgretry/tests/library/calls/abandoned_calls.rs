//! Callers that go away leave neither backends nor places in the pool behind.

use std::time::Duration;

use futures_util::future::join_all;
use pgretry::Witness;
use pgretry_lab::{Fault, Plan, Point};
use pgretry_testkit::{
    BLOCKED, COUNT, EXTRA_CONNECTIONS, End, Fixture, PAY, Pool, Queries, STUCK, Sqlx, VERBS, Verb,
    abandon, fast, for_each_case, on_each_driver, run, transact,
};
use tokio::time::timeout;

fn needs_the_row(verb: Verb) -> &'static str {
    if verb == Verb::Read { "SELECT n FROM counter FOR SHARE" } else { COUNT }
}

async fn backends_behind_a_lock_stay_near_the_pools_size<D: Pool>() {
    const POOL: u32 = 2;
    // Longer than a login, so that a call on a new connection reaches the lock.
    let patience = Duration::from_millis(600);
    let cases = VERBS.into_iter().flat_map(|verb| [(verb, false), (verb, true)]);
    for_each_case(cases, async |fixture, (verb, by_deadline)| {
        fixture.create_counter().await;
        let db = Fixture::warm(fixture.on(D::open(&fixture.relay.url(), POOL))).await;
        let lock = fixture.holding(COUNT).await;
        let sql = needs_the_row(verb);
        abandon(run(db.with(), verb, sql), fixture.wait_for_sessions(1, BLOCKED)).await;

        let caller = async |_| {
            for _ in 0..8 {
                match by_deadline {
                    true => drop(run(db.with().deadline(patience), verb, sql).await),
                    false => drop(timeout(patience, run(db.with(), verb, sql)).await),
                }
            }
        };
        let (_, most) = fixture.most_sessions(join_all((0..POOL * 2).map(caller))).await;
        assert!(most <= i64::from(POOL) + EXTRA_CONNECTIONS, "{verb:?}: {most} backends");

        lock.batch_execute("ROLLBACK").await.unwrap();
        assert_eq!(run(db.with().deadline(STUCK), Verb::Transaction, PAY).await.end, End::Ok);
        if matches!(verb, Verb::Transaction | Verb::Keyed) {
            assert_eq!(fixture.counter().await, 0);
        }
    })
    .await;
}

async fn the_statement_of_a_dropped_call_is_stopped_on_the_server<D: Pool>() {
    // sqlx cannot send a cancel request, so only its transactions can be stopped.
    let verbs = if D::NAME == Sqlx::NAME { &VERBS[..2] } else { &VERBS };
    for_each_case(verbs, async |fixture, &verb| {
        // That takes `client_connection_check_interval`, which came with PostgreSQL 14.
        if D::NAME == Sqlx::NAME && fixture.direct.major_version().await < 14 {
            return;
        }
        fixture.create_counter().await;
        let db = fixture.db::<D>().await;
        let _lock = fixture.holding(COUNT).await;
        let pid = "SELECT pg_backend_pid()::bigint";
        let pid = db.read(async |conn| D::number_on(conn, pid).await).await.unwrap();
        abandon(run(db.with(), verb, needs_the_row(verb)), fixture.wait_for_sessions(1, BLOCKED))
            .await;
        // The session ends too, since a cancel request may reach it late.
        let stopped = timeout(STUCK, fixture.wait_for_sessions(0, &format!("pid = {pid}"))).await;
        stopped.unwrap_or_else(|_| panic!("{verb:?} still runs"));
        transact(db.with().deadline(STUCK), PAY).await.is(End::Ok, 1);
    })
    .await;
}

async fn a_dropped_commit_is_left_to_finish<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    fixture.create_counter().await;
    fixture
        .sql(&format!(
            "CREATE FUNCTION count_it() RETURNS trigger LANGUAGE plpgsql
             AS $$ BEGIN {COUNT}; RETURN NULL; END $$;
         CREATE CONSTRAINT TRIGGER counted AFTER INSERT ON payment INITIALLY DEFERRED
             FOR EACH ROW EXECUTE FUNCTION count_it()"
        ))
        .await;
    let db = fixture.db::<D>().await;
    let lock = fixture.holding(COUNT).await;
    let question = Plan::new(Point::statement("pg_stat_activity"), Fault::Delay(Duration::ZERO));
    let asked_again = fixture.relay.inject_with(question.skip(1));

    abandon(transact(db.with(), PAY), fixture.wait_for_sessions(1, BLOCKED)).await;
    timeout(STUCK, asked_again.wait()).await.expect("the COMMIT is still running");
    lock.batch_execute("ROLLBACK").await.unwrap();

    transact(db.with().deadline(STUCK), PAY).await.is(End::Ok, 1);
    assert_eq!(fixture.payments().await, 2);
}

async fn a_dropped_call_does_not_keep_an_advisory_lock<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    let db = fixture.db::<D>().await;
    let holds = "pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory')";
    let call = db.transaction(async |tx| {
        D::execute(tx, "SELECT pg_advisory_lock(pg_backend_pid())").await?;
        std::future::pending::<Result<(), _>>().await
    });

    abandon(call, fixture.wait_for_sessions(1, holds)).await;

    transact(db.with().deadline(STUCK), PAY).await.is(End::Ok, 1);
    timeout(STUCK, fixture.wait_for_sessions(0, holds)).await.expect("the lock is freed");
}

async fn a_dropped_call_on_a_silent_link_frees_its_place<D: Pool>() {
    for_each_case(VERBS, async |fixture, verb| {
        let db = fixture.db::<D>().await;
        let silence = fixture.relay.inject(Point::statement("'unheard'"), Fault::Silence);
        abandon(run(db.with(), verb, "SELECT 'unheard'"), silence.wait()).await;
        transact(db.with().deadline(STUCK), PAY).await.is(End::Ok, 1);
        assert_eq!(fixture.payments().await, 1);
    })
    .await;
}

/// SeaORM keeps its connections to itself, so it does as it would without pgretry.
macro_rules! on_each_driver_that_lends_connections {
    ($($test:ident)+) => {
        on_each_driver!(@one on_sqlx Sqlx $($test)+);
        on_each_driver!(@one on_tokio_postgres TokioPostgres $($test)+);
        on_each_driver!(@one on_diesel_deadpool DieselDeadpool $($test)+);
        on_each_driver!(@one on_diesel_bb8 DieselBb8 $($test)+);
    };
}

#[tokio::test]
async fn a_link_that_goes_silent_while_sqlx_takes_a_connection_back_frees_its_place() {
    for_each_case([Verb::Transaction, Verb::Keyed], async |fixture, verb| {
        let policy = fast().step_timeout(Duration::from_secs(1));
        let db = fixture.db_with::<Sqlx>(Witness::Auto, policy).await;
        // Nothing else sends ROLLBACK after a call that succeeds.
        let silence = fixture.relay.inject(Point::Rollback, Fault::Silence);
        assert_eq!(run(db.with(), verb, PAY).await.end, End::Ok);
        silence.wait().await;
        let next = transact(db.with().deadline(STUCK), PAY).await;
        assert_eq!((next.end, fixture.payments().await), (End::Ok, 2), "{}", next.error);
    })
    .await;
}

on_each_driver!(backends_behind_a_lock_stay_near_the_pools_size);
on_each_driver_that_lends_connections!(
    the_statement_of_a_dropped_call_is_stopped_on_the_server
    a_dropped_commit_is_left_to_finish
    a_dropped_call_does_not_keep_an_advisory_lock
    a_dropped_call_on_a_silent_link_frees_its_place
);
