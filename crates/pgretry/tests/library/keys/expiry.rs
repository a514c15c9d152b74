//! How long keys and tokens last, and who deletes them.

use std::time::Duration;

use futures_util::future::join_all;
use pgretry::{Engine, FailureKind, Outcome};
use pgretry_lab::wait_until;
use pgretry_testkit::{
    Fixture, Pool, Queries, Sqlx, failed, installed, mentions, on_each_driver, patient, pay_once,
    pooled_db,
};

const NOW: &str = "floor(date_part('epoch', clock_timestamp()))::bigint";

/// Adds this many keys and as many tokens, which expired `ago` seconds ago.
pub(crate) async fn add_expired(fixture: &Fixture, count: i64, ago: i64) {
    let series =
        format!("md5(random()::text)::uuid, {NOW} - {ago} FROM generate_series(1, {count}) n");
    let sql = format!(
        "INSERT INTO commit_ledger (committed, token, expires) SELECT n % 2 = 0, {series};
         INSERT INTO idempotency_keys (key, scope, bucket, token, expires)
         SELECT n::text, '{ago}', n % 16, {series}"
    );
    fixture.sql(&sql).await;
}

pub(crate) async fn kept(fixture: &Fixture) -> [u64; 2] {
    [fixture.direct.count("commit_ledger").await, fixture.direct.count("idempotency_keys").await]
}

on_each_driver!(an_expired_key_replays_until_it_is_pruned);

async fn an_expired_key_replays_until_it_is_pruned<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = fixture.db::<D>().await;
    pay_once(db.with(), "old").await.unwrap();
    pay_once(db.with(), "new").await.unwrap();
    fixture.sql("UPDATE idempotency_keys SET expires = 1 WHERE key = 'old'").await;

    assert_eq!(pay_once(db.with(), "old").await.unwrap(), (1, true));
    assert_eq!(db.prune().await.unwrap(), 1);

    assert_eq!(pay_once(db.with(), "old").await.unwrap(), (3, false));
    assert_eq!(pay_once(db.with(), "new").await.unwrap(), (2, true));
}

#[tokio::test]
async fn a_key_lasts_a_day_unless_the_policy_says_otherwise() {
    let week = patient().key_retention(Duration::from_secs(7 * 86_400));
    for (policy, seconds) in [(patient(), 86_400), (week, 7 * 86_400)] {
        let fixture = Fixture::new().await;
        let db = pooled_db::<Sqlx>(&fixture, policy).await;

        let before = fixture.number(&format!("SELECT {NOW}")).await;
        pay_once(db.with(), "k").await.unwrap();
        let after = fixture.number(&format!("SELECT {NOW}")).await;

        let expires = fixture.number("SELECT expires FROM idempotency_keys").await;
        assert!((before + 1..=after + 2).contains(&(expires - seconds)), "{before} {expires}");
    }
}

#[tokio::test]
async fn a_calls_own_retention_overrules_the_policys_and_a_replay_changes_nothing() {
    const MONTH: u64 = 31 * 86_400;
    let fixture = Fixture::new().await;
    let db = pooled_db::<Sqlx>(&fixture, patient()).await;
    let keep = |seconds| db.with().key_retention(Duration::from_secs(seconds));

    let before = fixture.number(&format!("SELECT {NOW}")).await;
    pay_once(keep(MONTH), "k").await.unwrap();
    assert_eq!(pay_once(keep(1), "k").await.unwrap(), (1, true));
    let after = fixture.number(&format!("SELECT {NOW}")).await;

    let expires = fixture.number("SELECT expires FROM idempotency_keys").await;
    assert!((before + 1..=after + 2).contains(&(expires - MONTH as i64)), "{before} {expires}");
    for seconds in [0, u64::MAX] {
        let refused = pay_once(keep(seconds), "other").await;
        mentions(failed(refused, FailureKind::Setup, Outcome::NotCommitted), "key_retention");
    }
    let unfit = keep(1).transaction(async |_| Ok(())).await;
    mentions(failed(unfit, FailureKind::Setup, Outcome::NotCommitted), "does not apply");
}

#[tokio::test]
async fn a_key_that_is_pruned_in_mid_call_is_claimed_again() {
    let fixture = Fixture::new().await;
    let db = pooled_db::<Sqlx>(&fixture, patient()).await;
    pay_once(db.with(), "k").await.unwrap();
    // The lock lets the claim find the row, and holds the replay's read until the row is gone.
    fixture.sql("BEGIN; SELECT FROM idempotency_keys FOR UPDATE").await;

    let (paid, ()) = tokio::join!(pay_once(db.with(), "k"), async {
        fixture.wait_for_a_blocked_backend().await;
        fixture.sql("DELETE FROM idempotency_keys; COMMIT").await;
    });

    assert_eq!((paid.unwrap(), fixture.payments().await), ((2, false), 2));
}

#[tokio::test]
async fn several_pruners_delete_each_row_once_and_spare_those_in_their_grace() {
    let fixture = Fixture::new().await;
    let dbs = join_all((0..3).map(|_| pooled_db::<Sqlx>(&fixture, patient()))).await;
    add_expired(&fixture, 2500, 400).await;
    add_expired(&fixture, 3, 10).await;
    add_expired(&fixture, 4, -1000).await;

    let deleted = join_all(dbs.iter().map(|db| db.prune())).await;
    // One that met another's rows may have stopped early.
    let rest = dbs[0].prune().await.unwrap();

    assert_eq!(deleted.into_iter().map(Result::unwrap).sum::<u64>() + rest, 5000);
    assert_eq!(kept(&fixture).await, [7, 7]);
}

#[tokio::test]
async fn a_db_in_use_prunes_by_itself() {
    let fixture = Fixture::new().await;
    fixture.db::<Sqlx>().await;
    add_expired(&fixture, 1500, 400).await;
    let db = fixture.builder::<Sqlx>(1).policy(patient().build().unwrap()).build().unwrap();
    assert_eq!(db.inspect().await.remove(0).unwrap().backlog, Some(3000));

    pay_once(db.with(), "k").await.unwrap();

    wait_until("the expired rows are gone", async || kept(&fixture).await == [0, 1]).await.unwrap();
}

#[tokio::test]
async fn a_key_that_is_renewed_while_the_pruner_waits_for_it_is_kept() {
    let fixture = Fixture::new().await;
    // There the pruner picks rows by their key, which a new claim would share.
    let builder = fixture.builder::<Sqlx>(1).engine(Engine::Yugabyte);
    let db = installed(builder.policy(patient().build().unwrap())).await;
    add_expired(&fixture, 2, 400).await;
    let renew = format!("BEGIN; UPDATE idempotency_keys SET expires = {NOW} + 99 WHERE key = '1'");
    fixture.sql(&renew).await;

    let (deleted, ()) = tokio::join!(db.prune(), async {
        fixture.wait_for_a_blocked_backend().await;
        fixture.sql("COMMIT").await;
    });

    assert_eq!((deleted.unwrap(), kept(&fixture).await), (3, [0, 1]));
}
