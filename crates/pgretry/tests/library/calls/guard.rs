//! The closure leaves its transaction in a state in which COMMIT would report success falsely.

use pgretry::{Db, Engine, FailureKind, Outcome, Witness};
use pgretry_testkit::{End, Fixture, PAY, Pool, Verb, fast, on_each_driver, run, transact};

on_each_driver!(@and_blocking
    a_swallowed_error_commits_nothing,
    a_closure_that_ends_the_transaction_is_unknown_and_not_rerun,
);

/// Each way of sending the guard.
async fn each_way<D: Pool>(fixture: &Fixture) -> Vec<Db<D>> {
    let mut all = Vec::new();
    for witness in [Witness::Ledger, Witness::Xid, Witness::None] {
        all.push(fixture.db_with(witness, fast()).await);
    }
    all.push(
        Fixture::warm(fixture.builder(1).witness(Witness::Ledger).engine(Engine::Yugabyte)).await,
    );
    all
}

async fn a_swallowed_error_commits_nothing<D: Pool>() {
    let fixture = Fixture::new().await;
    for (way, db) in (0..).zip(each_way::<D>(&fixture).await) {
        let swallow = async |recovery: Option<&str>| {
            let call = db.transaction(async |tx| {
                D::execute(tx, &format!("{PAY}; SAVEPOINT mine")).await?;
                assert!(D::execute(tx, "SELECT 1 / 0").await.is_err());
                if let Some(recovery) = recovery {
                    D::execute(tx, recovery).await?;
                }
                Ok(())
            });
            call.await
        };

        let result = swallow(None).await;
        assert_eq!(End::of(&result), End::not_committed(FailureKind::AbortedTransaction));
        assert_eq!(result.unwrap_err().failure().unwrap().attempts(), 1);
        assert_eq!(fixture.payments().await, way);

        swallow(Some("ROLLBACK TO mine")).await.unwrap();
        assert_eq!(fixture.payments().await, way + 1);
    }
}

async fn a_closure_that_ends_the_transaction_is_unknown_and_not_rerun<D: Pool>() {
    let fixture = Fixture::new().await;
    for db in each_way::<D>(&fixture).await {
        for (ending, paid) in [("COMMIT", 1), ("ROLLBACK", 0)] {
            let ran = transact(db.with(), &format!("{PAY}; {ending}")).await;

            ran.is(End::Failed(FailureKind::TransactionEnded, Outcome::Unknown), 1);
            assert_eq!((ran.failure().ticket(), fixture.payments().await), (None, paid));
            // A token that committed alone would vouch for work that was rolled back.
            assert_eq!(fixture.number("SELECT count(*) FROM commit_ledger").await, 0);
            run(db.with(), Verb::Read, "DELETE FROM payment").await.is(End::Ok, 1);
        }
    }
}
