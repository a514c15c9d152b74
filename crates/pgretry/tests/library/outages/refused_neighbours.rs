//! Calls that are refused for their set-up have the node inspected again, which starves no other.

use pgretry::FailureKind;
use pgretry_testkit::{End, Fixture, PAY, Sqlx, Verb, run, transact};

#[tokio::test]
async fn a_transaction_commits_beside_keyed_calls_that_have_no_table() {
    let fixture = Fixture::with_passwords().await;
    let db = fixture.cold::<Sqlx>(2);
    let refused = async {
        for _ in 0..1000 {
            let ran = run(db.with(), Verb::Keyed, PAY).await;
            assert_eq!(ran.failure().kind(), FailureKind::Setup);
        }
    };
    tokio::select! {
        biased;
        () = refused => panic!("the transaction is still waiting"),
        ran = transact(db.with(), PAY) => assert_eq!(ran.end, End::Ok),
    };
    assert_eq!(fixture.payments().await, 1);
}
