//! The marker in a session that has taken a role with no grants on the ledger.

use pgretry::proxy::Config;

use crate::client::Client;
use crate::rig::Rig;

const INSERT: &str = "Q INSERT INTO t VALUES (1)";

async fn rig_with_role(role: &str, replay: bool) -> Rig {
    let rig = Rig::with(|config| Config { replay, ..config }).await;
    let enter = format!("BEGIN SET LOCAL ROLE {role}; RETURN NULL; END");
    let setup = format!(
        "CREATE ROLE {role}; GRANT ALL ON t TO {role}; \
         CREATE FUNCTION enter() RETURNS int LANGUAGE plpgsql AS '{enter}'; \
         CREATE FUNCTION enter_unseen() RETURNS trigger LANGUAGE plpgsql AS '{enter}'"
    );
    rig.judge.run(&setup).await;
    rig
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
    let rig = rig_with_role("entered", false).await;
    let ways = [
        "Q SET ROLE entered",
        "Q SET LOCAL \"role\" = entered",
        "P SELECT set_config($1, $2, true) | B =ROLE=entered | E | S",
        "Q SELECT set_config('ro' || 'le', 'entered', true)",
        "Q SELECT set_config('ro' || 'le', 'entered', false)",
        "Q SELECT enter()",
        "Q DO $$ BEGIN EXECUTE 'SET LOCAL ROLE entered'; END $$",
    ];
    for way in ways {
        commit_after(&mut rig.client().await, way).await;
    }
    let startup = format!("user\0postgres\0database\0{}\0options\0-c role=entered", rig.database);
    let mut client = Client::start(rig.proxy.address(), &startup).await;
    client.until_ready().await;
    commit_after(&mut client, "Q SELECT").await;
    assert_eq!(rig.judge.count("pgretry.commit_ledger").await, ways.len() as u64 + 1);
}

#[tokio::test]
async fn a_role_that_a_trigger_sets_costs_one_replay() {
    let rig = rig_with_role("triggered", true).await;
    rig.judge.run("CREATE TRIGGER t AFTER INSERT ON t EXECUTE FUNCTION enter_unseen()").await;
    for _ in 0..3 {
        commit_after(&mut rig.client().await, "Q SELECT").await;
    }
    let marked = rig.judge.count("pgretry.commit_ledger").await;
    assert_eq!((marked, rig.judge.count("t").await, rig.proxy.tally().hidden), (3, 3, 1));
}
