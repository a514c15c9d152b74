//! The closure commits by itself, and pgretry's own row then cannot be written.

use pgretry::{FailureKind, Outcome};
use pgretry_testkit::{
    End, Fixture, PAY, Pool, Verb, for_each_case, on_each_driver, run, transact,
};

const ENDED: End = End::Failed(FailureKind::TransactionEnded, Outcome::Unknown);

async fn a_refused_marker_does_not_run_the_work_again<D: Pool>() {
    for_each_case(
        ["LOCK commit_ledger", "DROP TABLE commit_ledger; COMMIT"],
        async |fixture, obstacle| {
            let db = fixture.db::<D>().await;
            let _holder = fixture.holding(obstacle).await;
            let ran = transact(db.with(), &format!("{PAY}; COMMIT")).await;
            assert_eq!((ran.end, fixture.payments().await), (ENDED, 1), "{obstacle}");
        },
    )
    .await;
}

async fn a_refused_key_does_not_deny_the_commit<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    let url = fixture.login_as_tenant().await;
    let db = fixture.on(D::open(&url, 1)).build().unwrap();
    let ran = run(db.with(), Verb::Keyed, &format!("{PAY}; COMMIT")).await;
    assert_eq!((ran.end, fixture.payments().await), (ENDED, 1), "{}", ran.error);
}

on_each_driver!(@and_blocking
    a_refused_marker_does_not_run_the_work_again,
    a_refused_key_does_not_deny_the_commit,
);
