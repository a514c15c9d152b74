//! How a key and its result reach the server.

use std::time::Duration;

use futures_util::future::BoxFuture;
use pgretry::{Db, FailureKind, Outcome};
use pgretry_lab::{Cluster, Fault, Point, ServerError};
use pgretry_testkit::{
    Fixture, PAY, Pool, Sqlx, failed, installed, on_each_driver, patient, pay_once, pooled_db,
};

/// With a pool of one.
async fn db<D: Pool>(fixture: &Fixture) -> Db<D> {
    installed(fixture.builder(1).policy(patient().build().unwrap())).await
}

fn store<'a, D: Pool>(
    db: &'a Db<D>,
    key: &'a str,
    value: &'a str,
) -> BoxFuture<'a, (String, bool)> {
    Box::pin(async move {
        let call = db.with().key_scope(key).fingerprint(key);
        let got = call.keyed(key, async |tx| D::execute(tx, PAY).await.map(|()| value.to_owned()));
        got.await.map(|got| (got.value, got.replayed)).unwrap()
    })
}

on_each_driver!(
    texts_mean_the_same_whatever_the_sessions_quoting_and_encoding,
    a_replay_keeps_its_connection_and_runs_no_work,
);

async fn texts_mean_the_same_whatever_the_sessions_quoting_and_encoding<D: Pool>() {
    // In SJIS, the last byte of 鍵 or 🔑 can start a character that ends in a backslash.
    let text = "鍵\\'; COMMIT; --🔑\\';$1 é";
    for encoding in ["SJIS", "LATIN1"] {
        let fixture = Fixture::new().await;
        let db = db::<D>(&fixture).await;
        let odd =
            format!("SET standard_conforming_strings = off; SET client_encoding = {encoding}");
        for (n, large) in [(1, 0), (2, 1000)] {
            let (key, value) = (format!("{n}{text}"), text.repeat(large + 1));
            db.read(async |conn| D::execute_on(conn, &odd).await).await.unwrap();
            // The question goes over a connection of its own, which has the usual settings.
            let lost = fixture.relay.inject(Point::Commit, Fault::CutAfter);
            assert_eq!(store(&db, &key, &value).await, (value.clone(), false));

            db.read(async |conn| D::execute_on(conn, &odd).await).await.unwrap();
            assert_eq!(store(&db, &key, "").await, (value.clone(), true));
            let stored = "SELECT FROM idempotency_keys \
                          WHERE key = $1 AND scope = $1 AND result::json #>> '{}' = $2";
            assert_eq!(fixture.direct.query(stored, &[&key, &value]).await.unwrap().len(), 1);
            assert_eq!((lost.fired(), fixture.payments().await), (1, n));
        }
    }
}

async fn a_replay_keeps_its_connection_and_runs_no_work<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = fixture.db::<D>().await;
    let backend =
        async || db.read(async |c| D::number_on(c, "SELECT pg_backend_pid()::bigint").await).await;
    pay_once(db.with(), "k").await.unwrap();
    let before = backend().await.unwrap();

    for _ in 0..2 {
        let replay = db.keyed::<i64, _>("k", async |_| panic!("the work ran")).await.unwrap();
        assert_eq!((replay.value, replay.replayed), (1, true));
    }

    assert_eq!(pay_once(db.with(), "other").await.unwrap(), (2, false));
    assert_eq!(backend().await.unwrap(), before);
}

#[tokio::test]
async fn a_closure_that_ends_the_transaction_spends_its_key() {
    let fixture = Fixture::new().await;
    let db = db::<Sqlx>(&fixture).await;
    for (key, sql) in [("a", format!("ROLLBACK; {PAY}")), ("b", format!("{PAY}; COMMIT"))] {
        let call = || db.keyed(key, async |tx| Sqlx::execute(tx, &sql).await);
        failed(call().await, FailureKind::TransactionEnded, Outcome::Unknown);
        assert_eq!(call().await.is_ok(), key == "b");
    }
    assert_eq!(fixture.payments().await, 2);
}

#[tokio::test]
async fn a_commit_that_never_arrives_is_unknown_and_keeps_the_key_until_its_backend_ends() {
    let fixture = Fixture::new().await;
    let brief = std::time::Duration::from_millis(500);
    let db = pooled_db::<Sqlx>(&fixture, patient().resolution_timeout(brief)).await;
    let strand = fixture.relay.inject(Point::Commit, Fault::Strand);

    failed(pay_once(db.with(), "k").await, FailureKind::InDoubt, Outcome::Unknown);
    strand.release().await;

    assert_eq!((pay_once(db.with(), "k").await.unwrap(), strand.fired()), ((1, false), 1));
}

#[tokio::test]
async fn no_key_or_result_is_in_the_sql_or_in_the_servers_log() {
    let cluster = Cluster::start().await.unwrap();
    let fixture = Fixture::at(&cluster.url()).await;
    let db = db::<Sqlx>(&fixture).await;
    fixture.relay.record();

    for replayed in [false, true, true] {
        assert_eq!(store(&db, "secret", "secret").await.1, replayed);
    }
    fixture.sql("ALTER TABLE payment ADD UNIQUE (n) DEFERRABLE INITIALLY DEFERRED").await;
    let failing =
        db.keyed("secret 2", async |tx| Sqlx::execute(tx, PAY).await.map(|()| "secret".to_owned()));
    assert_eq!(failing.await.unwrap_err().outcome(), Outcome::NotCommitted);

    let (log, sent) = (cluster.log(), fixture.relay.statements().concat());
    assert_eq!(log.matches("ERROR:").count(), 1, "{log}");
    for text in [log, sent] {
        assert!(!text.contains("secret") && !text.contains(&hex::encode("secret")), "{text}");
    }
}

#[tokio::test]
async fn a_key_beyond_ascii_is_found_by_the_index() {
    let fixture = Fixture::new().await;
    let db = fixture.db::<Sqlx>().await;
    store(&db, "é", "").await;
    fixture.relay.record();
    store(&db, "é", "").await;

    let sent = fixture.relay.statements();
    let read = sent.iter().find(|sql| sql.starts_with("UPDATE")).unwrap();
    fixture.sql("SET enable_seqscan = off").await;
    let plan = fixture.direct.query(&format!("EXPLAIN {read}"), &[&"c3a9", &"c3a9"]).await.unwrap();
    assert!(plan.iter().any(|line| line.get::<_, &str>(0).contains("Index Cond: ((key =")));
}

#[tokio::test]
async fn an_unfamiliar_error_at_begin_is_retried_since_no_work_was_sent() {
    let fixture = Fixture::new().await;
    let db = db::<Sqlx>(&fixture).await;
    store(&db, "first", "").await;
    let waking = ServerError::new("XX000", "the compute node is waking up");
    let refusal = fixture.relay.inject(Point::Begin, Fault::Error(waking));

    assert_eq!((pay_once(db.with(), "k").await.unwrap(), refusal.fired()), ((2, false), 1));
}

#[tokio::test]
async fn tables_that_were_made_anew_cost_a_key_no_attempt() {
    let fixture = Fixture::new().await;
    let db =
        pooled_db::<Sqlx>(&fixture, patient().transient_attempts(1).conflict_attempts(1)).await;
    store(&db, "first", "").await;
    fixture.sql("UPDATE installation SET id = gen_random_uuid()").await;

    assert_eq!(pay_once(db.with(), "k").await.unwrap(), (2, false));
}

#[tokio::test]
async fn a_claim_may_wait_for_longer_than_a_step() {
    let fixture = Fixture::new().await;
    let policy = patient()
        .step_timeout(Duration::from_secs(2))
        .key_wait(Duration::from_secs(3))
        .transient_attempts(1);
    let db = pooled_db::<Sqlx>(&fixture, policy).await;
    fixture.sql("BEGIN; SELECT claim_key('k')").await;

    failed(pay_once(db.with(), "k").await, FailureKind::KeyInProgress, Outcome::Unknown);
}
