//! The routines for keys and tickets, called through the proxy.

use pgretry_lab::{Fault, Point};
use pgretry_testkit::Queries;

use crate::fixture::{Observations, ProxyFixture};

const CLAIM: &str =
    "P SELECT concat_ws(' ', state, result) FROM pgretry.claim_key($1) | B =k | E | S";

#[tokio::test]
async fn a_keyed_transaction_is_replayed_whichever_step_is_lost() {
    for (point, fault) in [
        (Point::statement("INSERT INTO t"), Fault::CutAfter),
        (Point::statement("'k', '7'"), Fault::CutAfter),
        (Point::Commit, Fault::CutBefore),
        (Point::Commit, Fault::CutAfter),
    ] {
        let fixture = ProxyFixture::new().await;
        let mut client = fixture.client().await;
        // The proxy reads the routines on a connection of its own, which is not the one to cut.
        client
            .ask("Q BEGIN; SELECT pgretry.claim_key('a'), pgretry.store_result('a', '1'); ROLLBACK")
            .await;
        let lost = fixture.relay.inject(point, fault);

        client
            .play(&format!(
                "> Q BEGIN\n< C BEGIN | Z T
             > {CLAIM}\n< 1 | 2 | D claimed | C SELECT 1 | Z T
             > Q INSERT INTO t VALUES (7)\n< C INSERT 0 1 | Z T
             > Q SELECT pgretry.store_result('k', '7')\n< T | D | C SELECT 1 | Z T
             > Q COMMIT\n< C COMMIT | Z I
             > {CLAIM}\n< 1 | 2 | D replayed 7 | C SELECT 1 | Z I"
            ))
            .await;

        assert_eq!((lost.fired(), &*fixture.direct.ids().await), (1, "7"));
    }
}

#[tokio::test]
async fn a_replay_that_finds_the_key_taken_does_not_go_on() {
    let fixture = ProxyFixture::new().await;
    let mut client = fixture.client().await;
    for request in ["Q BEGIN", CLAIM, "Q INSERT INTO t VALUES (1)"] {
        client.ask(request).await;
    }
    fixture.relay.set_down(true);
    fixture.cut().await;
    fixture.direct.run("SELECT pgretry.claim_key('k'); INSERT INTO t VALUES (2); SELECT pgretry.store_result('k', '2')").await;
    fixture.relay.set_down(false);

    let replies = client.ask("Q SELECT pgretry.store_result('k', '1'); COMMIT").await;

    assert!(replies.starts_with("E "), "{replies}");
    assert_eq!(fixture.direct.ids().await, "2");
}

#[tokio::test]
async fn no_routine_pins_the_session() {
    // Of another installation.
    const TICKET: &str = "pgr1.l.6f1c2a9e83d44b57a0c61e5f7d92b348.4102444800.0b7e4c115a2f4d839c60e81f3a7b5d24.511bff93";
    let fixture = ProxyFixture::new().await;
    let mut client = fixture.client().await;

    client
        .play(&format!(
            "> Q SELECT state FROM pgretry.claim_key('k'); SELECT pgretry.store_result('k', '7')
         < T | D claimed | C SELECT 1 | T | D | C SELECT 1 | Z I
         > Q SELECT result FROM pgretry.look_up_key('k')\n< T | D 7 | C SELECT 1 | Z I
         > Q CALL pgretry.resolve_ticket('{TICKET}')\n< T | D unknown | C CALL | Z I"
        ))
        .await;
    fixture.cut().await;

    client.play("> Q SELECT 1\n< T | D 1 | C SELECT 1 | Z I").await;
}
