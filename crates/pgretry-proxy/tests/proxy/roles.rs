//! The marker in a session that has taken a role with no grants on the ledger.

use pgretry_proxy::Config;
use pgretry_testkit::Queries;

use crate::client::Client;
use crate::fixture::ProxyFixture;

const INSERT: &str = "Q INSERT INTO t VALUES (1)";
const TRIGGER: &str = "CREATE TRIGGER t AFTER INSERT ON t EXECUTE FUNCTION enter_unseen()";

/// Without replay, so that a refused marker would fail its transaction if it took that with it.
async fn rig_with_role(role: &str) -> ProxyFixture {
    let fixture = ProxyFixture::with(|config| Config { replay: false, ..config }).await;
    let setup = format!("CREATE ROLE {role}; GRANT ALL ON t TO {role}; {}", routines(role));
    fixture.direct.run(&setup).await;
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

#[tokio::test]
async fn each_visible_way_into_a_role_is_noticed_beforehand() {
    let fixture = rig_with_role("entered").await;
    fixture.relay.record();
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
    assert!(!fixture.relay.statements().iter().any(|sql| sql.starts_with("ROLLBACK TO")));
}

#[tokio::test]
async fn a_role_that_no_statement_shows_costs_one_refused_marker() {
    let view = "CREATE VIEW v AS SELECT set_config('role', 'by_view', true)";
    for (role, setup, request) in
        [("by_view", view, "Q TABLE v"), ("by_trigger", TRIGGER, "Q SELECT")]
    {
        let fixture = rig_with_role(role).await;
        fixture.relay.record();
        commit_after(&mut fixture.client().await, "Q SELECT").await;
        assert!(!fixture.relay.statements().iter().any(|sql| sql.contains("pgretry.role")));
        fixture.direct.run(setup).await;

        for _ in 0..3 {
            commit_after(&mut fixture.client().await, request).await;
        }

        let sent = fixture.relay.statements();
        let refusals = sent.iter().filter(|sql| sql.starts_with("ROLLBACK TO")).count();
        assert_eq!((fixture.direct.count("pgretry.commit_ledger").await, refusals), (4, 1));
    }
}
