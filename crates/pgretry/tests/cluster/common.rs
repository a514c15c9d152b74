//! What these tests need beyond the suite's support.

use std::fmt::Debug;
use std::time::Duration;

use pgretry::{
    Builder, Db, Error, Failure, FailureKind, Keyed, Options, Outcome, Policy, PolicyBuilder,
};
use pgretry_lab::{Relay, wait_until};
use tokio_postgres::Client;

use crate::support::{Pool, Rig};

/// Longer than any step takes on a machine that is overloaded.
pub(crate) const AGES: Duration = Duration::from_secs(80);

/// Only the claim of a key sends this.
pub(crate) const CLAIM: &str = "(key, scope) DO NOTHING";

/// Makes a payment, and gives how many there are.
const PAY_AND_COUNT: &str =
    "INSERT INTO payment DEFAULT VALUES RETURNING (SELECT count(*) + 1 FROM payment)";

/// Short sleeps, long time limits, and a breaker that stays closed.
pub(crate) fn patient() -> PolicyBuilder {
    Policy::builder()
        .transient_first_delay(Duration::from_millis(2))
        .transient_max_delay(Duration::from_millis(100))
        .transient_attempts(1000)
        .checkout_timeout(AGES)
        .step_timeout(AGES)
        .commit_timeout(AGES)
        .key_wait(AGES)
        .breaker_min_attempts(1_000_000)
}

/// A `Db` on these nodes, with the patient policy.
pub(crate) fn on_nodes<D: Pool>(rig: &Rig, urls: &[String]) -> Builder<D> {
    let first = Db::builder(D::open(&urls[0], 2));
    let all = urls[1..].iter().fold(first, |builder, url| builder.node(D::open(url, 2)));
    all.schema(&rig.schema).policy(patient().build().unwrap())
}

pub(crate) async fn installed<D: Pool>(builder: Builder<D>) -> Db<D> {
    let db = builder.build().unwrap();
    db.install().await.unwrap();
    db
}

pub(crate) async fn db_with<D: Pool>(rig: &Rig, policy: PolicyBuilder) -> Db<D> {
    installed(rig.builder(4).policy(policy.build().unwrap())).await
}

/// The value is the payment's serial number.
pub(crate) async fn pay_once<D: Pool>(
    call: Options<'_, D, D::Error>,
    key: &str,
) -> Result<(i64, bool), Error<D::Error>> {
    let paid = call.keyed(key, async |tx| D::number(tx, PAY_AND_COUNT).await).await;
    paid.map(|Keyed { value, replayed, .. }| (value, replayed))
}

/// Checks how a call failed.
#[track_caller]
pub(crate) fn failed<T: Debug, E>(
    result: Result<T, Error<E>>,
    kind: FailureKind,
    outcome: Outcome,
) -> Failure {
    let error = result.unwrap_err();
    let failure = error.failure().unwrap_or_else(|| panic!("the closure's own error: {error}"));
    assert_eq!((failure.kind(), failure.outcome()), (kind, outcome), "{failure:?}");
    failure.clone()
}

#[track_caller]
pub(crate) fn mentions(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{text:?} lacks {part:?}");
}

pub(crate) async fn run(client: &Client, sql: &str) {
    client.batch_execute(sql).await.unwrap();
}

pub(crate) async fn number(client: &Client, sql: &str) -> i64 {
    client.query_one(sql, &[]).await.unwrap().get(0)
}

pub(crate) async fn rows(client: &Client, table: &str) -> i64 {
    number(client, &format!("SELECT count(*) FROM {table}")).await
}

/// Waits until a recording relay has passed on this many claims of a key.
pub(crate) async fn wait_for_claims(relay: &Relay, count: usize) {
    let claims = || relay.statements().iter().filter(|sql| sql.contains(CLAIM)).count();
    wait_until("the key is claimed", async || claims() >= count).await.unwrap();
}

/// Waits until some backend waits for a lock that the judge holds.
pub(crate) async fn wait_for_a_blocked_backend(rig: &Rig) {
    let blocked = "pg_locks WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid))";
    wait_until("a backend is blocked", async || rows(&rig.judge, blocked).await > 0).await.unwrap();
}
