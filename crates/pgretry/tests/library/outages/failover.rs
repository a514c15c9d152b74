//! The primary dies with commits in doubt, and its synchronous standby takes over.

use pgretry::{Outcome, Witness};
use pgretry_lab::{Cluster, Fault, Injection, Point, Replication, connect, with_addr};
use pgretry_testkit::{
    DieselBb8, DieselDeadpool, Fixture, NEVER, Pool, Queries, SeaOrm, Sqlx, TokioPostgres,
    installed, on_nodes, patient, pay_once,
};
use tokio::task::JoinHandle;

/// A payment that waits for the reply to its COMMIT.
struct Waiting {
    label: String,
    fixture: Fixture,
    silence: Injection,
    call: JoinHandle<Outcome>,
    /// Each is an outcome, and the payments that go with it.
    allowed: &'static [(Outcome, u64)],
}

async fn commits_in_doubt<D: Pool>(primary: &Cluster, standby: &Cluster) -> Vec<Waiting> {
    let mut all = Vec::new();
    for (witness, keyed) in [(Witness::Ledger, false), (Witness::Xid, false), (Witness::None, true)]
    {
        for fault in [Fault::Silence, Fault::SilenceAfter] {
            let fixture = Fixture::at(&primary.url()).await;
            let nodes = [fixture.relay.url(), with_addr(&fixture.relay.url(), standby.addr())];
            // The first call waits while all the others are set up.
            let policy = patient().retry_window(NEVER).silence_timeout(NEVER).commit_timeout(NEVER);
            let builder = on_nodes::<D>(&fixture, &nodes).policy(policy.build().unwrap());
            let db = installed(builder.witness(witness)).await;
            let label = format!("{}, {witness}, {fault:?}", D::NAME);
            // The new primary may reuse a lost transaction's id, so no id vouches for a commit.
            let allowed: &[_] = match (witness, &fault) {
                (Witness::Xid, Fault::SilenceAfter) => &[(Outcome::Unknown, 1)],
                (Witness::Xid, _) => &[(Outcome::Committed, 1), (Outcome::Unknown, 0)],
                _ => &[(Outcome::Committed, 1)],
            };
            let silence = fixture.relay.inject(Point::Commit, fault);
            let call = tokio::spawn(async move {
                let paid = match keyed {
                    true => pay_once(db.with(), "k").await.map(|paid| assert_eq!(paid, (1, false))),
                    false => Fixture::pay(&db).await.map(drop),
                };
                paid.map_or_else(|error| error.outcome(), |()| Outcome::Committed)
            });
            silence.wait().await;
            all.push(Waiting { label, fixture, silence, call, allowed });
        }
    }
    all
}

#[tokio::test]
async fn commits_in_doubt_are_settled_on_the_new_primary_with_every_driver() {
    let primary = Cluster::start().await.unwrap();
    let standby = primary.standby(Replication::Synchronous).await.unwrap();
    let (a, b, c, d, e) = tokio::join!(
        commits_in_doubt::<Sqlx>(&primary, &standby),
        commits_in_doubt::<TokioPostgres>(&primary, &standby),
        commits_in_doubt::<DieselDeadpool>(&primary, &standby),
        commits_in_doubt::<DieselBb8>(&primary, &standby),
        commits_in_doubt::<SeaOrm>(&primary, &standby),
    );
    let all: Vec<_> = [a, b, c, d, e].into_iter().flatten().collect();

    // The callers learn of the loss while no node accepts writes.
    primary.crash().await.unwrap();
    for waiting in &all {
        waiting.silence.release().await;
    }
    standby.promote().await.unwrap();

    let direct = connect(&standby.url()).await.unwrap();
    for Waiting { label, fixture, call, allowed, .. } in all {
        let outcome = call.await.unwrap();
        let payments = direct.count(&format!("{}.payment", fixture.schema)).await;
        assert!(allowed.contains(&(outcome, payments)), "{label}: {outcome}, {payments} rows");
    }
}
