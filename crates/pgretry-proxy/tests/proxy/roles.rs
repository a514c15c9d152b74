//! The marker in a session that has taken a role with no grants on the ledger.

use pgretry_lab::wait_until;
use pgretry_proxy::Config;
use pgretry_testkit::Queries;

use crate::client::Client;
use crate::fixture::{Observations, ProxyFixture};

const INSERT: &str = "Q INSERT INTO t VALUES (1)";
const TRIGGER: &str = "CREATE TRIGGER t AFTER INSERT ON t EXECUTE FUNCTION enter_unseen()";

/// Its proxy has found nothing in the catalog that could switch roles. `enter` is made after that.
async fn rig_with_role(role: &str, replay: bool) -> ProxyFixture {
    let fixture = ProxyFixture::with(|config| Config { replay, ..config }).await;
    fixture.direct.run(&format!("CREATE ROLE {role}; GRANT ALL ON t TO {role}")).await;
    let skips_the_step = async || {
        fixture.relay.record();
        commit_after(&mut fixture.client().await, "Q SELECT").await;
        let commit =
            fixture.relay.statements().into_iter().rfind(|sql| sql.contains("mark_token("));
        !commit.unwrap().contains("set_config")
    };
    wait_until("a marker goes without the step into its role", skips_the_step).await.unwrap();
    fixture.direct.run(&format!("TRUNCATE t, pgretry.commit_ledger; {}", routines(role))).await;
    fixture
}

fn routines(role: &str) -> String {
    let enter = format!("BEGIN SET LOCAL ROLE {role}; RETURN NULL; END");
    format!(
        "CREATE FUNCTION enter() RETURNS int LANGUAGE plpgsql AS '{enter}'; \
         CREATE FUNCTION enter_unseen() RETURNS trigger LANGUAGE plpgsql AS '{enter}'"
    )
}

async fn commit_after(client: &mut Client, request: &str) {
    for request in ["Q BEGIN", request, INSERT] {
        assert!(client.ask(request).await.ends_with("Z T"), "{request}: {}", client.error);
    }
    assert!(client.ask("Q COMMIT").await.starts_with("C COMMIT"), "{request}: {}", client.error);
}

/// Without replay, a marker that is refused would fail the transaction.
#[tokio::test]
async fn each_visible_way_into_a_role_is_noticed_beforehand() {
    let fixture = rig_with_role("entered", false).await;
    let ways = [
        "Q SET ROLE entered",
        "Q SET LOCAL \"role\" = entered",
        "P SELECT set_config($1, $2, true) | B =ROLE=entered | E | S",
        "Q SELECT set_config('ro' || 'le', 'entered', true)",
        "Q SELECT set_config('ro' || 'le', 'entered', false)",
        "Q SELECT enter()",
        "Q PREPARE p AS SELECT set_config('role', 'entered', true); EXECUTE p",
        "Q DO $$ BEGIN EXECUTE 'SET LOCAL ROLE entered'; END $$",
    ];
    for way in ways {
        commit_after(&mut fixture.client().await, way).await;
    }
    let startup =
        format!("user\0postgres\0database\0{}\0options\0-c role=entered", fixture.database);
    let mut client = Client::start(fixture.proxy.address(), &startup).await;
    client.until_ready().await;
    commit_after(&mut client, "Q SELECT").await;
    assert_eq!(fixture.direct.count("pgretry.commit_ledger").await, ways.len() as u64 + 1);
}

#[tokio::test]
async fn a_trigger_that_is_newer_than_the_search_costs_one_replay() {
    let fixture = rig_with_role("triggered", true).await;
    fixture.direct.run(TRIGGER).await;
    for _ in 0..3 {
        commit_after(&mut fixture.client().await, "Q SELECT").await;
    }
    let marked = fixture.direct.count("pgretry.commit_ledger").await;
    assert_eq!((marked, fixture.direct.count("t").await, fixture.proxy.stats().hidden), (3, 3, 1));
}

#[tokio::test]
async fn without_replay_such_a_trigger_fails_only_one_transaction() {
    let fixture = rig_with_role("unreplayed", false).await;
    fixture.direct.run(TRIGGER).await;
    let mut client = fixture.client().await;
    assert!(client.ask(INSERT).await.contains("E 40001"));
    commit_after(&mut client, "Q SELECT").await;
    assert_eq!(fixture.direct.count("t").await, 1);
}

#[tokio::test]
async fn a_trigger_or_view_that_switches_roles_is_found_in_the_catalog() {
    let view = "CREATE VIEW v AS SELECT set_config('role', 'by_view', true)".to_owned();
    let trigger = format!("{}; {TRIGGER}", routines("by_trigger"));
    for (role, setup, request) in
        [("by_view", view, "Q TABLE v"), ("by_trigger", trigger, "Q SELECT")]
    {
        let fixture = ProxyFixture::with(|config| Config { replay: false, ..config }).await;
        fixture.direct.run(&format!("CREATE ROLE {role}; GRANT ALL ON t TO {role}; {setup}")).await;
        fixture.relay.record();
        commit_after(&mut fixture.client().await, request).await;
        let has_searched =
            async || fixture.relay.statements().iter().any(|sql| sql.contains("2078"));
        wait_until("the catalog is being searched", has_searched).await.unwrap();
        fixture.direct.until_sessions("state = 'active' AND pid <> pg_backend_pid()", 0).await;

        commit_after(&mut fixture.client().await, request).await;
        assert_eq!(fixture.direct.count("pgretry.commit_ledger").await, 2);
    }
}
