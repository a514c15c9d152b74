//! Tenants' roles come and go under a running `Db`, and a call is dropped while it is in one.

use pgretry_testkit::{
    End, Fixture, PAY, Pool, Verb, abandon, for_each_case, on_each_driver, run, transact,
};

async fn the_logins_first_tenant_is_served_at_once<D: Pool>() {
    for_each_case([Verb::Transaction, Verb::Keyed], async |fixture, verb| {
        fixture.install().await;
        let db = fixture.on(D::open(&fixture.login().await, 1)).build().unwrap();
        transact(db.with(), "SELECT 1").await.is(End::Ok, 1);

        let sql = format!("SET LOCAL ROLE {}; {PAY}", fixture.tenant().await);
        let ran = run(db.with(), verb, &sql).await;
        assert_eq!((ran.end, fixture.payments().await), (End::Ok, 1), "{verb:?}: {}", ran.error);
    })
    .await;
}

async fn no_call_depends_on_a_tenant_that_has_the_grants<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    fixture.install().await;
    let (url, tenant) = (fixture.login().await, fixture.tenant().await);
    let tables = format!("ALL TABLES IN SCHEMA {}", fixture.schema);
    fixture.sql(&format!("GRANT SELECT, INSERT, UPDATE, DELETE ON {tables} TO {tenant}")).await;
    let db = fixture.on(D::open(&url, 1)).build().unwrap();
    // The node is first inspected on a session that was left in the tenant's role.
    run(db.with(), Verb::Read, &format!("SET ROLE {tenant}")).await.is(End::Ok, 1);
    transact(db.with(), "RESET ROLE").await.is(End::Ok, 1);

    fixture.sql(&format!("DROP OWNED BY {tenant}; DROP ROLE {tenant}")).await;
    for verb in [Verb::Transaction, Verb::Keyed] {
        run(db.with(), verb, PAY).await.is(End::Ok, 1);
    }
}

async fn a_dropped_read_leaves_its_role_to_nobody<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    let (url, tenant) = (fixture.login().await, fixture.tenant().await);
    let db = fixture.on(D::open(&url, 1)).build().unwrap();
    let (set, in_role) = (format!("SET ROLE {tenant}"), tokio::sync::Notify::new());
    let read = db.read(async |conn| {
        D::execute_on(conn, &set).await?;
        in_role.notify_one();
        std::future::pending::<()>().await;
        D::execute_on(conn, "RESET ROLE").await
    });
    abandon(read, in_role.notified()).await;

    let is_login = "SELECT (current_user = session_user)::int::bigint";
    assert_eq!(db.read(async |conn| D::number_on(conn, is_login).await).await.unwrap(), 1);
}

on_each_driver!(
    the_logins_first_tenant_is_served_at_once,
    no_call_depends_on_a_tenant_that_has_the_grants,
);
// SeaORM's `read` has no session of its own.
on_each_driver!(@one on_sqlx Sqlx a_dropped_read_leaves_its_role_to_nobody);
on_each_driver!(@one on_tokio_postgres TokioPostgres a_dropped_read_leaves_its_role_to_nobody);
on_each_driver!(@one on_diesel_bb8 DieselBb8 a_dropped_read_leaves_its_role_to_nobody);
