//! Settings and roles for a call or a `Db`, under row-level security.

use pgretry::{Db, FailureKind, Options, Outcome, Witness};
use pgretry_lab::{Fault, Point, ServerError};
use pgretry_testkit::{
    BLOCKED, Capture, End, Fixture, NEVER, PAY, Pool, SeaOrm, Sqlx, VERBS, Verb, abandon,
    for_each_case, on_each_driver, run, transact, work,
};

on_each_driver!(@and_blocking
    every_verb_sees_only_its_tenants_rows_and_leaves_nothing_behind,
    every_attempt_has_them_and_a_lost_commit_is_settled,
    names_and_values_stay_text,
    what_the_server_refuses_fails_the_call_before_its_work,
    no_snapshot_is_taken_before_the_work,
    a_dropped_call_leaves_them_to_nobody,
);

const SETUP: End = End::not_committed(FailureKind::Setup);

/// Fails unless the condition holds.
fn check(condition: &str) -> String {
    format!("DO $check$ BEGIN ASSERT {condition}; END $check$")
}

/// Gives the login's URL, and a role that has no grants on pgretry's tables. A payment belongs to
/// the tenant in `app.tenant`, and `other` has made one.
async fn with_tenants(fixture: &Fixture) -> (String, String) {
    fixture.install().await;
    let (url, role) = (fixture.login().await, fixture.tenant().await);
    fixture
        .sql(&format!(
            "ALTER TABLE payment ADD tenant text DEFAULT current_setting('app.tenant', true),
             ADD role text DEFAULT current_user, ENABLE ROW LEVEL SECURITY;
         CREATE POLICY own ON payment USING (tenant = current_setting('app.tenant', true));
         GRANT SELECT ON payment TO {role};
         INSERT INTO payment VALUES (1, 'other', '')"
        ))
        .await;
    (url, role)
}

async fn paid_by(fixture: &Fixture, tenant: &str, role: &str) -> i64 {
    fixture
        .number(&format!(
            "SELECT count(*) FROM payment WHERE tenant = '{tenant}' AND role = '{role}'"
        ))
        .await
}

fn verbs_of<D: Pool>() -> &'static [Verb] {
    if D::NAME == "sea-orm" { &VERBS[..2] } else { &VERBS }
}

async fn every_verb_sees_only_its_tenants_rows_and_leaves_nothing_behind<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    let (url, role) = with_tenants(&fixture).await;
    let pool = D::open(&url, 1);
    let plain = fixture.on(pool.clone()).build().unwrap();
    let bound = fixture.on(pool).set_local("App.Tenant", "bound").role(&role).build().unwrap();
    let is_clean = check("current_user = session_user AND current_setting('app.tenant') = ''");

    for (tenant, options) in [
        ("acme", plain.with().set_local("app.tenant", "acme").role(&role)),
        ("bound", bound.with()),
        ("7", bound.with().set_local("app.tenant", 6).set_local("APP.tenant", 7)),
    ] {
        let mut paid = 0;
        for &verb in verbs_of::<D>() {
            let sees = check(&format!("(SELECT count(*) FROM payment) = {paid}"));
            run(options.clone(), verb, &sees).await.is(End::Ok, 1);
            run(options.clone(), verb, work(verb).0).await.is(End::Ok, 1);
            paid += work(verb).1;
            assert_eq!(paid_by(&fixture, tenant, &role).await, paid, "{verb:?}");
            run(plain.with(), Verb::Read, &is_clean).await.is(End::Ok, 1);

            run(options.clone(), verb, "SELECT 1 / 0").await.is(End::Own, 1);
            run(plain.with(), Verb::Read, &is_clean).await.is(End::Ok, 1);
        }
    }
    let login = format!("{}_app", fixture.schema);
    transact(bound.with().role(login), &check("current_user = session_user")).await.is(End::Ok, 1);
}

async fn every_attempt_has_them_and_a_lost_commit_is_settled<D: Pool>() {
    let cases =
        [Witness::Ledger, Witness::Xid].map(|w| verbs_of::<D>().iter().map(move |v| (w, *v)));
    for_each_case(cases.into_iter().flatten(), async |fixture, (witness, verb)| {
        let (url, role) = with_tenants(&fixture).await;
        let db = fixture.on(D::open(&url, 1)).witness(witness).build().unwrap();
        let options = db.with().set_local("app.tenant", "other").role(&role);
        let sql = match verb {
            Verb::Read => check("(SELECT count(*) FROM payment) = 1"),
            _ => PAY.to_owned(),
        };
        transact(db.with(), "SELECT 1").await.is(End::Ok, 1);
        let conflict = Fault::Error(ServerError::new("40001", "could not serialize access"));
        let faults = [(Point::statement(&sql), conflict), (Point::Commit, Fault::CutAfter)]
            .map(|(point, fault)| fixture.relay.inject(point, fault));

        run(options, verb, &sql).await.is(End::Ok, if verb == Verb::Read { 3 } else { 2 });

        assert_eq!(faults.map(|fault| fault.fired()), [1, 1]);
        assert_eq!(paid_by(&fixture, "other", &role).await, work(verb).1, "{verb:?}");
    })
    .await;
}

/// What `setting` is inside the transaction.
async fn shown<D: Pool>(fixture: &Fixture, options: Options<'_, D>, setting: &str) -> String {
    let sql = format!("DELETE FROM seen; INSERT INTO seen SELECT current_setting('{setting}')");
    let sql = sql.replace("seen", &format!("{}.seen", fixture.schema));
    transact(options, &sql).await.is(End::Ok, 1);
    fixture.direct.query_one("TABLE seen", &[]).await.unwrap().get(0)
}

async fn names_and_values_stay_text<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    let role = format!("{} 'A\\\";$1 é", fixture.schema);
    let quoted = format!("\"{}\"", role.replace('"', "\"\""));
    fixture.sql(&format!("CREATE ROLE {quoted} SUPERUSER; CREATE TABLE seen (value text)")).await;
    let db = fixture.db::<D>().await;
    let texts =
        ["", "'; DROP TABLE payment; --", "\\'", "a\\", "$1 $$ \"", "é😀\n\t", "a, B", "DEFAULT"];

    for conforming in ["on", "off"] {
        let set = format!("SET standard_conforming_strings = {conforming}");
        run(db.with(), Verb::Read, &set).await.is(End::Ok, 1);
        for text in texts {
            assert_eq!(
                shown(&fixture, db.with().set_local("app.user", text), "app.user").await,
                text
            );
        }
        assert_eq!(shown(&fixture, db.with().role(&role), "role").await, role);
    }
    for (list, path) in [
        ("Tenant_1 ,public", "tenant_1, public"),
        (r#""$user", "A, ""b"";'\", pg_temp"#, r#""$user", "A, ""b"";'\", pg_temp"#),
        (" ", r#""""#),
    ] {
        assert_eq!(
            shown(&fixture, db.with().set_local("search_path", list), "search_path").await,
            path
        );
    }
    assert_eq!(fixture.payments().await, 0);
}

async fn what_the_server_refuses_fails_the_call_before_its_work<D: Pool>() {
    let (capture, fixture) = (Capture::start(), Fixture::with_passwords().await);
    let (url, _) = with_tenants(&fixture).await;
    let db = fixture.on(D::open(&url, 1)).build().unwrap();

    for &verb in verbs_of::<D>() {
        for options in [
            db.with().role("hunter2"),
            db.with().role("postgres"),
            db.with().set_local("no_such_setting", "hunter2"),
            db.with().set_local("work_mem", "hunter2"),
            db.with().set_local("log_statement", "none"),
            db.with().set_local("shared_buffers", "1GB"),
        ] {
            assert!(!format!("{options:?}").contains("hunter2"));
            let ran = run(options, verb, PAY).await;
            // Another call may have committed the key.
            let outcome =
                if verb == Verb::Keyed { Outcome::Unknown } else { Outcome::NotCommitted };
            let failure = ran.is(End::Failed(FailureKind::Rejected, outcome), 0).failure();
            let message = failure.to_string();
            assert!(message.contains("`set_local`") && !message.contains("hunter2"), "{message}");
        }
    }
    transact(db.with().set_local("app.tenant", "hunter2"), PAY).await.is(End::Ok, 1);
    assert_eq!(fixture.payments().await, 2);
    let builder = fixture.on(D::open(&url, 1)).set_local("app.tenant", "hunter2");
    assert!(!format!("{builder:?}").contains("hunter2"));
    assert!(!capture.our_log().contains("hunter2"), "{}", capture.our_log());
}

async fn no_snapshot_is_taken_before_the_work<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    let (url, role) = with_tenants(&fixture).await;
    let db = fixture.on(D::open(&url, 1)).build().unwrap();
    let options = db.with().serializable().set_local("app.tenant", "other").role(role);

    let seen = options.set_local("search_path", &fixture.schema).transaction(async |tx| {
        D::execute(tx, "SET LOCAL work_mem = '1MB'").await?;
        fixture.sql("INSERT INTO payment VALUES (1, 'other', '')").await;
        D::number(tx, "SELECT count(*) FROM payment").await
    });

    assert_eq!(seen.await.unwrap(), 2);
}

async fn a_dropped_call_leaves_them_to_nobody<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    let (url, role) = with_tenants(&fixture).await;
    let db = fixture.on(D::open(&url, 1)).build().unwrap();
    let options = db.with().set_local("app.tenant", "other").role(&role);
    let is_clean = check("current_user = session_user AND NOT EXISTS (TABLE payment)");

    for &verb in verbs_of::<D>() {
        let lock = fixture.holding("LOCK payment").await;
        abandon(run(options.clone(), verb, PAY), fixture.wait_for_sessions(1, BLOCKED)).await;
        lock.batch_execute("ROLLBACK").await.unwrap();

        run(db.with(), Verb::Read, &is_clean).await.is(End::Ok, 1);
    }
    assert_eq!(fixture.payments().await, 1);
}

#[tokio::test]
async fn what_cannot_be_sent_or_would_undo_a_guard_is_refused_without_a_connection() {
    let fixture = Fixture::with_passwords().await;
    let db = fixture.cold::<Sqlx>(1);
    let (long, huge) = ("x".repeat(64), "x".repeat((1 << 20) + 1));
    let malformed = ["", "a.", "1a.b", "a b", "a\"; SELECT 1; --", "a\0.b", &long];
    let reserved = [
        "ROLE",
        "session_authorization",
        "pgretry.open",
        "pgretry.role",
        "transaction_read_only",
        "transaction_isolation",
        "bdr.commit_scope",
        "autocommit_before_ddl",
        "yb_disable_transactional_writes",
        "client_encoding",
        "client_connection_check_interval",
    ];
    let bad_values = [
        ("app.tenant", "hunter2\0"),
        ("app.tenant", &huge),
        ("search_path", "hunter2 b"),
        ("search_path", "\"hunter2"),
        ("search_path", "a,,b"),
        ("search_path", &long),
        ("lock_timeout", "hunter2"),
        ("lock_timeout", "-1"),
        ("statement_timeout", "25d"),
    ];

    let names = malformed.into_iter().chain(reserved).map(|name| (name, "hunter2"));
    for (name, value) in names.chain(bad_values) {
        for verb in VERBS {
            let ran = run(db.with().set_local(name, value), verb, PAY).await;
            assert!(
                ran.is(SETUP, 0).error.contains("set_local: ") && !ran.error.contains("hunter2")
            );
        }
        assert!(fixture.builder::<Sqlx>(1).set_local(name, value).build().is_err(), "{name}");
    }
    for role in ["", "none", "a\0", &long] {
        assert!(transact(db.with().role(role), PAY).await.is(SETUP, 0).error.contains("role: "));
        assert!(fixture.builder::<Sqlx>(1).role(role).build().is_err(), "{role}");
    }
    assert_eq!(fixture.relay.connections(), 0);
}

#[tokio::test]
async fn of_two_timeouts_the_shorter_holds() {
    let fixture = Fixture::with_passwords().await;
    let url = fixture.relay.url().replace("options=", "options=-cstatement_timeout%3D5min%20");
    let db = fixture.on(Sqlx::open(&url, 1)).build().unwrap();

    for (own, holds) in [
        ("1.5 min", "= '90s'"),
        ("0", "BETWEEN '59min' AND '61min'"),
        ("2h", "BETWEEN '59min' AND '61min'"),
    ] {
        let sql = check(&format!("current_setting('statement_timeout')::interval {holds}"));
        transact(db.with().deadline(NEVER).set_local("statement_timeout", own), &sql)
            .await
            .is(End::Ok, 1);
    }
}

#[tokio::test]
async fn sea_orm_refuses_the_verbs_that_have_no_connection() {
    let fixture = Fixture::with_passwords().await;
    let bound: Db<SeaOrm> = fixture.builder(1).role("postgres").build().unwrap();
    let plain = fixture.cold::<SeaOrm>(1);

    for verb in [Verb::Read, Verb::Statement] {
        for options in [bound.with(), plain.with().set_local("app.tenant", 7)] {
            assert!(run(options, verb, PAY).await.is(SETUP, 0).error.contains("use `transaction`"));
        }
    }
}

async fn a_read_that_ends_its_transaction_gives_no_rows<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    let db = fixture.db::<D>().await;

    let ran = run(db.with().set_local("app.tenant", 7), Verb::Read, "COMMIT; TABLE payment").await;

    ran.is(End::not_committed(FailureKind::TransactionEnded), 1);
}

on_each_driver!(@one ended_sqlx Sqlx a_read_that_ends_its_transaction_gives_no_rows);
on_each_driver!(@one ended_tokio_postgres TokioPostgres a_read_that_ends_its_transaction_gives_no_rows);
