//! Work under a role that has no grants on pgretry's tables, as row-level security has it.

use ::sqlx::postgres::PgPoolOptions;
use ::sqlx::{AssertSqlSafe, Executor};
use pgretry::{Builder, Db, FailureKind, Witness};
use pgretry_lab::{Fault, Point};
use pgretry_testkit::{
    End, Fixture, PAY, Pool, Sqlx, Verb, WITHOUT_ROUTINES, fast, for_each_case, on_each_driver,
    run, transact,
};

/// A login that may use pgretry's tables, and a tenant that may only pay.
struct Tenancy {
    url: String,
    login: String,
    tenant: String,
    /// pgretry's schema, into which the tenant cannot even look.
    own: String,
}

impl Tenancy {
    async fn new(fixture: &Fixture) -> Self {
        let schema = &fixture.schema;
        let [login, tenant, own] = ["app", "tenant", "own"].map(|name| format!("{schema}_{name}"));
        let url = fixture.login().await;
        fixture.sql(&pgretry::install_sql(pgretry::Engine::Postgres, &own).unwrap()).await;
        fixture
            .sql(&format!(
                "CREATE ROLE {tenant} ROLE {login};
             GRANT USAGE ON SCHEMA {schema} TO {tenant};
             GRANT INSERT ON payment TO {tenant};
             GRANT USAGE ON SCHEMA {own} TO {login};
             GRANT SELECT ON {own}.installation TO {login};
             GRANT SELECT, INSERT, UPDATE, DELETE
             ON {own}.commit_ledger, {own}.idempotency_keys TO {login};
             ALTER TABLE payment ADD payer name DEFAULT current_user"
            ))
            .await;
        // A deferred trigger runs under whichever role is in force at COMMIT.
        fixture
            .at_commit("IF current_user <> NEW.payer THEN RAISE 'now %', current_user; END IF")
            .await;
        Self { url, login, tenant, own }
    }

    /// With the ledger named, so that no other witness can stand in for it.
    fn builder<D: Pool>(&self, fixture: &Fixture, pool: D) -> Builder<D> {
        fixture.on(pool).schema(&self.own).witness(Witness::Ledger)
    }

    fn db<D: Pool>(&self, fixture: &Fixture) -> Db<D> {
        self.builder(fixture, D::open(&self.url, 1)).build().unwrap()
    }

    /// Runs `sql` in transactions and keyed calls, also with lost commits. Each must pay as `payer`.
    async fn pay_in_every_way<D: Pool>(
        &self,
        fixture: &Fixture,
        db: &Db<D>,
        sql: &str,
        payer: &str,
    ) {
        for verb in [Verb::Transaction, Verb::Keyed] {
            for _ in 0..2 {
                run(db.with(), verb, sql).await.is(End::Ok, 1);
            }
            for (fault, runs) in [(Fault::CutAfter, 1), (Fault::CutBefore, 2)] {
                let lost = fixture.relay.inject(Point::Commit, fault);
                run(db.with(), verb, sql).await.is(End::Ok, runs);
                assert_eq!(lost.fired(), 1);
            }
        }
        for replayed in [false, true] {
            let paid = db.keyed("order", async |tx| D::execute(tx, sql).await).await;
            assert_eq!(paid.unwrap().replayed, replayed);
        }
        let by_payer = format!("SELECT count(*) FROM payment WHERE payer = '{payer}'");
        assert_eq!((fixture.number(&by_payer).await, fixture.payments().await), (9, 9));

        fixture.sql(&format!("UPDATE {}.idempotency_keys SET expires = 1", self.own)).await;
        assert_eq!(db.prune().await.unwrap(), 5);
    }
}

async fn assert_role<D: Pool>(db: &Db<D>, role: &str) {
    let sql = format!("SELECT (current_user = '{role}')::int::bigint");
    assert_eq!(db.read(async |conn| D::number_on(conn, &sql).await).await.unwrap(), 1, "{role}");
}

async fn the_closure_may_set_a_role<D: Pool>() {
    let cases = ["SET LOCAL ROLE", "SET ROLE"]
        .into_iter()
        .flat_map(|s| WITHOUT_ROUTINES.map(|drop| (s, drop)));
    for_each_case(cases, async |fixture, (set, drop)| {
        let roles = Tenancy::new(&fixture).await;
        fixture.sql(&drop.replace("mark_", &format!("{}.mark_", roles.own))).await;
        let db = roles.db::<D>(&fixture);
        let sql = format!("{set} {}; {PAY}", roles.tenant);
        roles.pay_in_every_way(&fixture, &db, &sql, &roles.tenant).await;

        // The session is left in the role that it would have without pgretry.
        for verb in [Verb::Transaction, Verb::Keyed] {
            run(db.with(), verb, &sql).await.is(End::Ok, 1);
            assert_role(&db, if set == "SET ROLE" { &roles.tenant } else { &roles.login }).await;
        }
    })
    .await;
}

/// Until a `Db` has met a tenant, it writes its rows in whatever role the session is in.
async fn the_first_tenant_costs_no_attempt_and_the_next_is_expected<D: Pool>() {
    let cases = [Verb::Transaction, Verb::Keyed].map(|verb| [(verb, true), (verb, false)]);
    for_each_case(cases.into_iter().flatten(), async |fixture, (verb, is_left_in_role)| {
        let roles = Tenancy::new(&fixture).await;
        let once = fast().transient_attempts(1).conflict_attempts(1).build().unwrap();
        let db = roles.builder(&fixture, D::open(&roles.url, 1)).policy(once).build().unwrap();
        let set = format!("SET ROLE {}", roles.tenant);
        let sent = |text| fixture.relay.statements().iter().any(|sql| sql.contains(text));
        fixture.relay.record();
        run(db.with(), verb, PAY).await.is(End::Ok, 1);
        assert!(!sent("SET LOCAL role"));
        if is_left_in_role {
            run(db.with(), Verb::Read, &set).await.is(End::Ok, 1);
        }

        run(db.with(), verb, &format!("{set}; {PAY}")).await.is(End::Ok, 1);
        fixture.relay.record();
        run(db.with(), verb, PAY).await.is(End::Ok, 1);
        assert_eq!((sent("pgretry_probe"), fixture.payments().await), (false, 3));
    })
    .await;
}

async fn a_denial_that_is_not_the_probes_commits_nothing_twice<D: Pool>() {
    for_each_case([Verb::Transaction, Verb::Keyed], async |fixture, verb| {
        let roles = Tenancy::new(&fixture).await;
        let Tenancy { tenant, own, .. } = &roles;
        // This passes the probe, and does not let the tenant write.
        fixture
            .sql(&format!(
                "GRANT USAGE ON SCHEMA {own} TO {tenant};
             GRANT DELETE ON {own}.commit_ledger, {own}.idempotency_keys TO {tenant}"
            ))
            .await;
        let sql = format!("SET LOCAL ROLE {tenant}; {PAY}");
        // A key is always written in the login's role.
        let attempts = if verb == Verb::Keyed { 1 } else { 2 };
        run(roles.db::<D>(&fixture).with(), verb, &sql).await.is(End::Ok, attempts);

        fixture.sql("DROP FUNCTION at_commit CASCADE").await;
        fixture.at_commit("RAISE insufficient_privilege").await;
        let denied = run(roles.db::<D>(&fixture).with(), verb, PAY).await;
        assert_eq!(
            denied.is(End::not_committed(FailureKind::Rejected), 1).failure().sqlstate(),
            Some("42501")
        );
        assert_eq!(fixture.payments().await, 1);
    })
    .await;
}

async fn every_session_may_start_in_a_role<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    let roles = Tenancy::new(&fixture).await;
    fixture.sql(&format!("ALTER ROLE {} SET role = {}", roles.login, roles.tenant)).await;
    let db = roles.db::<D>(&fixture);
    roles.pay_in_every_way(&fixture, &db, PAY, &roles.tenant).await;
    assert_role(&db, &roles.tenant).await;
}

/// Its hook does not run on the connections that pgretry opens beside it.
fn pool_that_sets(role: &str, url: &str) -> Sqlx {
    let set = format!("SET ROLE {role}");
    let options = PgPoolOptions::new().max_connections(1).after_connect(move |conn, _| {
        let set = AssertSqlSafe(set.clone());
        Box::pin(async move { conn.execute(set).await.map(drop) })
    });
    options.connect_lazy(url).unwrap()
}

#[tokio::test]
async fn the_pools_hook_may_set_a_role() {
    let fixture = Fixture::with_passwords().await;
    let roles = Tenancy::new(&fixture).await;
    let db = roles.builder(&fixture, pool_that_sets(&roles.tenant, &roles.url)).build().unwrap();
    roles.pay_in_every_way(&fixture, &db, PAY, &roles.tenant).await;
    assert_role(&db, &roles.tenant).await;
}

#[tokio::test]
async fn the_grants_may_be_the_pools_roles_and_not_the_logins() {
    let fixture = Fixture::with_passwords().await;
    let roles = Tenancy::new(&fixture).await;
    let Tenancy { login, tenant, url, .. } = &roles;
    fixture
        .sql(&format!("CREATE ROLE {login}_door LOGIN NOINHERIT PASSWORD 'first' IN ROLE {login}"))
        .await;
    let pool = pool_that_sets(login, &url.replace("_app:", "_app_door:"));
    let db = roles.builder(&fixture, pool).build().unwrap();
    roles.pay_in_every_way(&fixture, &db, &format!("SET LOCAL ROLE {tenant}; {PAY}"), tenant).await;
    assert_role(&db, login).await;
}

async fn that_role_cannot_forge_read_or_delete_a_marker_or_a_key<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    let roles = Tenancy::new(&fixture).await;
    let Tenancy { login, tenant, own, .. } = &roles;
    // The session is the tenant's from its start, and may even name what is in the schema.
    fixture
        .sql(&format!(
            "ALTER ROLE {login} SET role = {tenant}; GRANT USAGE ON SCHEMA {own} TO {tenant}"
        ))
        .await;
    let db = roles.db::<D>(&fixture);
    transact(db.with(), PAY).await.is(End::Ok, 1);
    run(db.with(), Verb::Keyed, PAY).await.is(End::Ok, 1);

    let token = "4102444800, gen_random_uuid()";
    for sql in [
        format!("TABLE {own}.installation"),
        format!("TABLE {own}.commit_ledger"),
        format!("TABLE {own}.idempotency_keys"),
        format!("DELETE FROM {own}.commit_ledger"),
        format!("DELETE FROM {own}.idempotency_keys"),
        format!("UPDATE {own}.idempotency_keys SET result = '1'"),
        format!("INSERT INTO {own}.commit_ledger VALUES ({token}, true)"),
        format!(
            "INSERT INTO {own}.idempotency_keys VALUES ('k', '', NULL, gen_random_uuid(), 0, 0)"
        ),
        format!("SELECT {own}.mark_token({token}, gen_random_uuid(), 0, true)"),
        format!("SELECT {own}.claim_key('k')"),
        format!("SELECT {own}.look_up_key('k')"),
    ] {
        for verb in [Verb::Transaction, Verb::Keyed] {
            let ran = run(db.with(), verb, &sql).await;
            assert!(ran.is(End::Own, 1).error.contains("permission denied"), "{}", ran.error);
        }
    }
    for table in ["commit_ledger", "idempotency_keys"] {
        assert_eq!(fixture.number(&format!("SELECT count(*) FROM {own}.{table}")).await, 1);
    }
}

on_each_driver!(@and_blocking
    the_closure_may_set_a_role,
    the_first_tenant_costs_no_attempt_and_the_next_is_expected,
    a_denial_that_is_not_the_probes_commits_nothing_twice,
    every_session_may_start_in_a_role,
    that_role_cannot_forge_read_or_delete_a_marker_or_a_key,
);
