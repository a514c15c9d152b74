//! The proxy's own logins never take a slot that a client needs.

use pgretry_lab::{Fault, Point, ServerError};
use pgretry_testkit::Queries;

use crate::client::Client;
use crate::fixture::{Observations, ProxyFixture};

async fn limited_to(limit: u32, role: &str) -> ProxyFixture {
    let fixture = ProxyFixture::new().await;
    let database = &fixture.database;
    fixture.sql("DROP SCHEMA pgretry CASCADE").await;
    fixture
        .sql(&format!("CREATE USER {role} CONNECTION LIMIT {limit}; GRANT ALL ON t TO {role}"))
        .await;
    fixture.sql(&format!("ALTER DATABASE {database} OWNER TO {role}; SET ROLE {role}")).await;
    fixture.sql(&pgretry::install_sql(pgretry::Engine::Postgres, "pgretry").unwrap()).await;
    fixture.sql("RESET ROLE").await;
    fixture
}

#[tokio::test]
async fn a_client_whose_role_has_two_slots_takes_one() {
    let fixture = limited_to(2, "two_slots").await;
    let mut client = Client::log_in(fixture.proxy.address(), "two_slots", &fixture.database).await;

    client.play("> Q INSERT INTO t VALUES (1)\n< C INSERT 0 1 | Z I").await;
    // Long enough to start the watch.
    client.ask("Q BEGIN; INSERT INTO t VALUES (2); SELECT pg_sleep(1.5)").await;
    client.play("> Q COMMIT\n< C COMMIT | Z I").await;

    assert_eq!((fixture.relay.connections(), &*fixture.direct.ids().await), (1, "1 2"));
}

#[tokio::test]
async fn a_lost_commit_is_settled_for_a_role_that_has_one_slot() {
    for (role, options) in
        [("one_slot", ""), ("one_slot_with_options", "\0options\0-cwork_mem=5MB")]
    {
        let fixture = limited_to(1, role).await;
        let parameters = format!("user\0{role}\0database\0{}{options}", fixture.database);
        let mut client = Client::start(fixture.proxy.address(), &parameters).await;
        assert!(client.until_ready().await.ends_with("Z I"), "{}", client.error);

        for (id, fault) in [(1, Fault::CutAfter), (2, Fault::CutBefore)] {
            client.ask(&format!("Q BEGIN; INSERT INTO t VALUES ({id})")).await;
            let cut = fixture.relay.inject(Point::Commit, fault);
            client.play("> Q COMMIT\n< C COMMIT | Z I").await;
            assert_eq!(cut.fired(), 1);
        }

        assert_eq!(fixture.direct.text("SELECT array_agg(id ORDER BY id) FROM t").await, "{1,2}");
    }
}

#[tokio::test]
async fn a_client_is_let_in_although_the_proxys_own_login_is_refused() {
    let fixture = ProxyFixture::new().await;
    let refusal = Fault::Error(ServerError::new("28000", "the options must name an endpoint"));
    let refused = fixture.relay.inject(Point::Connect, refusal);
    let parameters =
        format!("user\0postgres\0database\0{}\0options\0-cwork_mem=5MB", fixture.database);

    let mut client = Client::start(fixture.proxy.address(), &parameters).await;

    assert!(client.until_ready().await.ends_with("Z I"), "{}", client.error);
    assert_eq!(refused.fired(), 1);
}
