//! Which commit scope a transaction runs under on PGD, and which witness follows from it.

use pgretry::{Engine, FailureKind, Outcome, Witness};
use pgretry_lab::{Fault, Pgd, Point};
use pgretry_testkit::{
    Fixture, PAY, Pool, Queries, Sqlx, failed, mentions, on_each_driver, on_nodes, shared_cluster,
};

use super::pgd::{Pair, report};

/// The catalogs with the columns of EDB's reference. The node's group is `pair`, below `top`.
const CATALOGS: &str = "
    DROP VIEW bdr.commit_scopes, bdr.node_group_summary;
    CREATE VIEW bdr.node_group (node_group_id, node_group_name) AS
    VALUES (1::oid, 'top'::name), (2, 'pair'), (3, 'elsewhere');
    CREATE VIEW bdr.node_group_summary (node_group_name, parent_group_name, default_commit_scope) AS
    VALUES ('elsewhere'::name, 'top'::name, 'foreign'::name), ('top', NULL, 'own'), ('pair', 'top', NULL);
    CREATE VIEW bdr.commit_scopes (commit_scope_name, commit_scope_origin_node_group, sync_scope_rule) AS
    VALUES ('own'::name, 2::oid, 'all (pair) camo'),
           ('own', 3, 'ALL (elsewhere) CAMO DEGRADE ON (timeout = 1s) TO ASYNC'),
           ('foreign', 3, 'ALL (elsewhere) CAMO'),
           ('mixed', 1, 'ALL (pair) CAMO'),
           ('mixed', 2, 'ALL (pair) SYNCHRONOUS COMMIT'),
           ('lookalike', 2, 'ALL ( camo ) SYNCHRONOUS COMMIT')";

on_each_driver!(the_scope_comes_from_the_call_the_builder_or_the_session);

async fn the_scope_comes_from_the_call_the_builder_or_the_session<D: Pool>() {
    let pair = Pair::start(Some("majority protect")).await;
    pair.mute(0);
    let cases = [
        (pair.in_session::<D>(Pgd::CAMO), None),
        (pair.in_session::<D>("local").commit_scope(Pgd::CAMO), None),
        (pair.builder::<D>().commit_scope("local protect"), Some(Pgd::CAMO)),
    ];
    for (n, (builder, for_the_call)) in (1..).zip(cases) {
        let db = builder.build().unwrap();
        let call = for_the_call.into_iter().fold(db.with(), |call, scope| call.commit_scope(scope));
        pair.pgd.relay(0).inject(Point::Commit, Fault::CutAfter);

        call.transaction(async |tx| D::execute(tx, PAY).await).await.unwrap();

        assert_eq!((pair.questions().await, pair.fixture.payments().await), ([0, n], n as i64));
    }
}

#[tokio::test]
async fn a_scopes_name_stays_text_and_ends_with_its_transaction() {
    const SHOW: &str = "SHOW bdr.commit_scope";
    let pair = Pair::start(None).await;
    let db = pair.builder::<Sqlx>().build().unwrap();
    let name = r"it's \'; DROP TABLE payment; --";

    let call = db.with().commit_scope(name);
    let inside = call.transaction(async |tx| ::sqlx::query_scalar(SHOW).fetch_one(&mut **tx).await);
    let inside: String = inside.await.unwrap();
    let after = db.read(async |conn| ::sqlx::query_scalar(SHOW).fetch_one(conn).await);
    let after: String = after.await.unwrap();

    assert_eq!((&*inside, &*after, pair.fixture.payments().await), (name, "", 0));
}

#[tokio::test]
async fn only_rules_that_apply_on_this_node_and_all_say_camo_count() {
    let pair = Pair::start(None).await;
    pair.fixture.sql(CATALOGS).await;

    let inherited = report(&pair.builder::<Sqlx>().build().unwrap()).await;
    assert_eq!((inherited.engine, inherited.commit_scope.as_deref()), (Engine::Pgd, Some("own")));
    assert_eq!((inherited.witness, inherited.may_degrade), (Ok(Witness::Camo), Some(false)));

    for scope in ["foreign", "mixed", "lookalike", "undefined", "local"] {
        let builder = || pair.builder::<Sqlx>().commit_scope(scope);
        assert_eq!(report(&builder().build().unwrap()).await.witness, Ok(Witness::None), "{scope}");
        let db = builder().witness(Witness::Camo).build().unwrap();
        let refusal = failed(Fixture::pay(&db).await, FailureKind::Setup, Outcome::NotCommitted);
        mentions(refusal, "not a CAMO scope");
    }
}

#[tokio::test]
async fn the_groups_default_is_found_without_the_statistics_role() {
    let pair = Pair::start(Some(Pgd::CAMO)).await;
    let db = on_nodes::<Sqlx>(&pair.fixture, &pair.unprivileged().await).build().unwrap();
    let found = report(&db).await;
    assert_eq!((found.witness, found.may_degrade), (Ok(Witness::Camo), Some(false)));

    let cut = pair.pgd.relay(0).inject(Point::Commit, Fault::CutBefore);
    assert_eq!(
        (Fixture::pay(&db).await.unwrap(), cut.fired(), pair.fixture.payments().await),
        (2, 1, 1)
    );
}

#[tokio::test]
async fn a_rule_that_the_role_may_not_read_is_taken_to_degrade() {
    let pair = Pair::start(None).await;
    let direct = &pair.fixture.direct;
    direct.run("REVOKE SELECT ON ALL TABLES IN SCHEMA bdr FROM PUBLIC").await;
    let urls = pair.unprivileged().await;
    let builder = || on_nodes::<Sqlx>(&pair.fixture, &urls).commit_scope(Pgd::CAMO);
    assert_eq!(report(&builder().build().unwrap()).await.witness, Ok(Witness::None));

    let db = builder().witness(Witness::Camo).build().unwrap();
    pair.pgd.relay(0).inject(Point::Commit, Fault::CutAfter);
    Fixture::pay(&db).await.unwrap();
    pair.pgd.relay(0).inject(Point::Commit, Fault::CutBefore);
    failed(Fixture::pay(&db).await, FailureKind::InDoubt, Outcome::Unknown);
    assert_eq!(pair.fixture.payments().await, 1);

    direct.run("REVOKE EXECUTE ON FUNCTION bdr.is_camo_partner_ready FROM PUBLIC").await;
    let denied = failed(Fixture::pay(&db).await, FailureKind::Setup, Outcome::NotCommitted);
    mentions(denied, "bdr_application");
}

#[tokio::test]
async fn camo_and_a_scope_need_pgd_and_xid_is_refused_there() {
    let pair = Pair::start(Some(Pgd::CAMO)).await;
    let plain = Fixture::at(&shared_cluster().await.url()).await;
    let twice = [plain.relay.url(), plain.relay.url()];

    for (builder, why) in [
        (on_nodes::<Sqlx>(&plain, &twice).witness(Witness::Camo), "not PGD"),
        (on_nodes::<Sqlx>(&plain, &twice).commit_scope(Pgd::CAMO), "not PGD"),
        (pair.builder::<Sqlx>().witness(Witness::Xid), "stock PostgreSQL"),
    ] {
        let refused = Fixture::pay(&builder.build().unwrap()).await;
        mentions(failed(refused, FailureKind::Setup, Outcome::NotCommitted), why);
    }
    assert_eq!((pair.fixture.payments().await, plain.payments().await), (0, 0));
}
