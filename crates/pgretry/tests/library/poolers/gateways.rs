//! Poolers and gateways that report their own trouble under a SQLSTATE of their choice.

use pgretry::Outcome;
use pgretry_lab::{Fault, Plan, Point, ServerError};
use pgretry_testkit::{
    End, Fixture, PAY, Pool, on_each_driver, on_nodes, patient, pooled_db, shared_cluster, transact,
};

on_each_driver!(
    a_server_lost_behind_supavisor_is_a_lost_connection,
    a_pooler_without_a_server_at_begin_is_tried_again,
    an_unheard_of_fatal_error_is_retried_only_before_the_work,
    an_unheard_of_fatal_error_at_login_is_retried,
    a_wrong_tenant_is_not_retried,
);

fn fatal(code: &str, message: &str) -> ServerError {
    ServerError::new(code, message).fatal()
}

fn unheard_of() -> [ServerError; 2] {
    ["XX000", "GW042"].map(|code| fatal(code, "the gateway is changing its shoes"))
}

async fn a_server_lost_behind_supavisor_is_a_lost_connection<D: Pool>() {
    let fixture = Fixture::at(&shared_cluster().await.url()).await;
    let db = pooled_db::<D>(&fixture, patient()).await;
    let exited = || fatal("XX000", "(EDBHANDLEREXITED) DbHandler exited");
    let cases = [
        (Point::statement(PAY), Fault::ErrorAfter(exited()), 2),
        (Point::Commit, Fault::Error(exited()), 2),
        (Point::Commit, Fault::ErrorAfter(exited()), 1),
    ];
    for (n, (at, fault, runs)) in (1..).zip(cases) {
        let hit = fixture.relay.inject(at, fault);

        transact(db.with(), PAY).await.is(End::Ok, runs);

        assert_eq!((hit.fired(), fixture.payments().await), (1, n));
    }
}

async fn a_pooler_without_a_server_at_begin_is_tried_again<D: Pool>() {
    let fixture = Fixture::at(&shared_cluster().await.url()).await;
    let db = pooled_db::<D>(&fixture, patient()).await;
    let errors = [
        fatal(
            "XX000",
            "(ECHECKOUTRETRIES) failed to check out a connection after multiple retries",
        ),
        fatal("58000", "could not get connection from the pool - AllServersDown"),
    ];
    for (n, error) in (1..).zip(errors) {
        let hit = fixture.relay.inject(Point::Begin, Fault::Error(error));

        transact(db.with(), PAY).await.is(End::Ok, 1);

        assert_eq!((hit.fired(), fixture.payments().await), (1, n));
    }
}

async fn an_unheard_of_fatal_error_is_retried_only_before_the_work<D: Pool>() {
    let fixture = Fixture::at(&shared_cluster().await.url()).await;
    let db = pooled_db::<D>(&fixture, patient()).await;
    for (n, error) in (1..).zip(unheard_of()) {
        let hit = fixture.relay.inject(Point::Begin, Fault::Error(error.clone()));
        transact(db.with(), PAY).await.is(End::Ok, 1);
        assert_eq!((hit.fired(), fixture.payments().await), (1, n));

        let hit = fixture.relay.inject(Point::statement(PAY), Fault::Error(error));
        assert_eq!(Fixture::pay(&db).await.unwrap_err().outcome(), Outcome::NotCommitted);
        assert_eq!((hit.fired(), fixture.payments().await), (1, n));
    }
}

async fn an_unheard_of_fatal_error_at_login_is_retried<D: Pool>() {
    for error in unheard_of() {
        let fixture = Fixture::at(&shared_cluster().await.url()).await;
        // Several, since the first may hit a login that is not the call's.
        let hit =
            fixture.relay.inject_with(Plan::new(Point::Connect, Fault::Error(error)).times(3));
        let db = on_nodes::<D>(&fixture, &[fixture.relay.url()]).build().unwrap();

        transact(db.with(), PAY).await.is(End::Ok, 1);

        assert_eq!((hit.fired(), fixture.payments().await), (3, 1));
    }
}

async fn a_wrong_tenant_is_not_retried<D: Pool>() {
    let fixture = Fixture::at(&shared_cluster().await.url()).await;
    let error = fatal("XX000", "(ENOTFOUND) tenant/user app.shop not found");
    let hit = fixture.relay.inject_with(Plan::new(Point::Connect, Fault::Error(error)).times(1000));
    let db = on_nodes::<D>(&fixture, &[fixture.relay.url()]).build().unwrap();

    let error = Fixture::pay(&db).await.unwrap_err();

    let failure = error.failure().unwrap();
    assert_eq!((failure.rule(), failure.attempts()), (Some("gateway_refused"), 1));
    assert_eq!((error.outcome(), fixture.payments().await), (Outcome::NotCommitted, 0));
    assert!(hit.fired() > 0);
}
