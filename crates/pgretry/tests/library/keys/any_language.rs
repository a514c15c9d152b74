//! The routines that any language can call, beside `keyed` and `resolve` on the same rows.

use futures_util::future::join_all;
use pgretry::{FailureKind, Outcome, Ticket, Witness};
use pgretry_core::{Answer, witness};
use pgretry_lab::{Fault, Point, connect, wait_until};
use pgretry_testkit::{
    Fixture, PAY, Queries, Sqlx, failed, hasty, installed, mentions, patient, pay_once, pooled_db,
};
use tokio_postgres::{Client, Error};

use super::lookup::SHA256;

const TICKETS: &str = include_str!("../../fixtures/tickets-v1.txt");

/// Follows the protocol, and gives the claim's state and the key's result.
async fn pay_in_sql(client: &Client, key: &str, request: Option<&str>) -> Result<String, Error> {
    client.batch_execute("BEGIN").await?;
    let claim = "SELECT * FROM claim_key($1, 'shop', $2, wait => '1 min')";
    let row = client.query_one(claim, &[&key, &request]).await?;
    let (state, mut result): (&str, Option<String>) = (row.get(0), row.get(1));
    if state == "claimed" {
        client.batch_execute(PAY).await?;
        result = Some("-1".to_owned());
        client.execute("SELECT store_result($1, $2, 'shop')", &[&key, &result]).await?;
    }
    client.batch_execute("COMMIT").await?;
    Ok(format!("{state} {}", result.unwrap_or_default()))
}

async fn resolve(client: &Client, ticket: &str) -> String {
    client.query_one("CALL resolve_ticket($1)", &[&ticket]).await.unwrap().get(0)
}

async fn error_of(client: &Client, sql: &str) -> String {
    let error = client.batch_execute(sql).await.unwrap_err();
    let error = error.as_db_error().unwrap();
    format!("{} {}", error.code().code(), error.message())
}

async fn fixture() -> (Fixture, pgretry::Db<Sqlx>) {
    let fixture = Fixture::new().await;
    let db = pooled_db::<Sqlx>(&fixture, patient()).await;
    (fixture, db)
}

#[tokio::test]
async fn each_side_replays_the_others_keys_and_checks_their_fingerprints() {
    let (fixture, db) = fixture().await;
    let call = |request| db.with().key_scope("shop").fingerprint(request);
    let in_sql = async |key, request| pay_in_sql(&fixture.direct, key, request).await.unwrap();
    let (upper, other) = (SHA256.to_uppercase(), "0".repeat(64));

    assert_eq!(pay_once(call("request"), "clé 1").await.unwrap(), (1, false));
    assert_eq!(in_sql("clé 2", Some(&upper)).await, "claimed -1");

    for (key, result) in [("clé 1", 1), ("clé 2", -1)] {
        assert_eq!(pay_once(call("request"), key).await.unwrap(), (result, true));
        failed(pay_once(call("other"), key).await, FailureKind::KeyMismatch, Outcome::NotCommitted);
        assert_eq!(in_sql(key, Some(SHA256)).await, format!("replayed {result}"));
        assert_eq!(in_sql(key, None).await, format!("replayed {result}"));
        assert_eq!(in_sql(key, Some(&other)).await, "mismatch ");

        let row = fixture
            .direct
            .query_one("SELECT * FROM look_up_key($1, 'shop')", &[&key])
            .await
            .unwrap();
        let record = db.with().key_scope("shop").look_up_key(key).await.unwrap().unwrap();
        assert_eq!(
            (row.get(0), row.get(1), row.get(2)),
            (record.result, record.fingerprint, record.expires)
        );
    }
    assert_eq!(
        (fixture.payments().await, fixture.direct.count("look_up_key('clé 1')").await),
        (2, 0)
    );
}

#[tokio::test]
async fn a_crowd_from_both_sides_pays_once_for_each_key_and_agrees_on_the_result() {
    const KEYS: i64 = 20;
    let (fixture, db) = fixture().await;
    let from_sql = join_all((0..3).map(async |_| {
        let (client, mut seen) = (fixture.connect().await, Vec::new());
        for key in 0..KEYS {
            let reply = pay_in_sql(&client, &key.to_string(), None).await.unwrap();
            let (state, result) = reply.split_once(' ').unwrap();
            seen.push((result.parse().unwrap(), state == "replayed"));
        }
        seen
    }));
    let from_rust = join_all((0..3).map(async |_| {
        let mut seen = Vec::new();
        for key in 0..KEYS {
            seen.push(pay_once(db.with().key_scope("shop"), &key.to_string()).await.unwrap());
        }
        seen
    }));

    let callers = <[_; 2]>::from(tokio::join!(from_sql, from_rust)).concat();

    for key in 0..KEYS as usize {
        assert!(callers.iter().all(|seen| seen[key].0 == callers[0][key].0));
        assert_eq!(callers.iter().filter(|seen| !seen[key].1).count(), 1);
    }
    assert_eq!(fixture.payments().await, KEYS);
}

#[tokio::test]
async fn each_side_waits_for_a_key_that_the_other_holds() {
    let (fixture, db) = fixture().await;
    for (key, end, expected) in [("a", "COMMIT", (-1, true)), ("b", "ROLLBACK", (1, false))] {
        let hold = format!("BEGIN; SELECT claim_key('{key}'); SELECT store_result('{key}', '-1')");
        fixture.sql(&hold).await;
        let (paid, ()) = tokio::join!(pay_once(db.with(), key), async {
            fixture.wait_for_a_blocked_backend().await;
            fixture.sql(end).await;
        });
        assert_eq!(paid.unwrap(), expected);
    }

    let impatient = "SELECT claim_key('c', wait => '10 ms')";
    let held = db.keyed("c", async |_| Ok(error_of(&fixture.direct, impatient).await)).await;
    mentions(held.unwrap().value, "55P03");
}

#[tokio::test]
async fn a_lost_commit_is_settled_by_claiming_again_from_either_side() {
    let (fixture, db) = fixture().await;
    for (key, fault, committed) in [("a", Fault::CutAfter, true), ("b", Fault::CutBefore, false)] {
        let lost = fixture.relay.inject(Point::Commit, fault);
        pay_in_sql(&connect(&fixture.relay.url()).await.unwrap(), key, None).await.unwrap_err();

        let (result, replayed) = pay_once(db.with().key_scope("shop"), key).await.unwrap();
        assert_eq!((lost.fired(), replayed, result == -1), (1, committed, committed));
    }

    let hasty = pooled_db::<Sqlx>(&fixture, hasty().transient_attempts(1)).await;
    for (key, fault, expected) in
        [("c", Fault::CutAfter, "replayed 3"), ("d", Fault::CutBefore, "claimed -1")]
    {
        let lost = fixture.relay.inject(Point::Commit, fault);
        drop(pay_once(hasty.with().key_scope("shop"), key).await);

        assert_eq!(
            (lost.fired(), &*pay_in_sql(&fixture.direct, key, None).await.unwrap()),
            (1, expected)
        );
    }
    assert_eq!(fixture.payments().await, 4);
}

#[tokio::test]
async fn a_claim_that_commits_without_its_result_spends_the_key() {
    let (fixture, db) = fixture().await;
    fixture.sql("SELECT claim_key('k', 'shop')").await;

    mentions(error_of(&fixture.direct, "SELECT store_result('k', '1', 'shop')").await, "55000");
    assert_eq!(pay_in_sql(&fixture.direct, "k", None).await.unwrap(), "incomplete ");
    let again = pay_once(db.with().key_scope("shop"), "k").await;
    failed(again, FailureKind::TransactionEnded, Outcome::Unknown);
    assert_eq!(fixture.payments().await, 0);
}

#[tokio::test]
async fn a_replay_rewrites_the_row_so_that_its_commit_waits_for_a_standby() {
    let (fixture, _) = fixture().await;
    let version = async || fixture.number("SELECT xmin::text::bigint FROM idempotency_keys").await;
    pay_in_sql(&fixture.direct, "k", None).await.unwrap();
    let before = version().await;
    pay_in_sql(&fixture.direct, "k", None).await.unwrap();
    assert_ne!(version().await, before);
}

#[tokio::test]
async fn one_transaction_may_hold_several_keys_each_with_its_retention() {
    let (fixture, _) = fixture().await;
    let sql = "SET lock_timeout = 71234; BEGIN; SELECT claim_key('day'), claim_key('month');
               SELECT store_result('day', '1'), store_result('month', '2', retention => '31 days')";
    fixture.sql(sql).await;
    assert_eq!(
        fixture.direct.count("pg_settings WHERE name = 'lock_timeout' AND setting = '71234'").await,
        1
    );
    fixture.sql("COMMIT").await;

    for (key, days) in [("day", 1), ("month", 31)] {
        let hours = format!(
            "SELECT round(date_part('epoch', expires - now()) / 3600)::bigint FROM look_up_key('{key}')"
        );
        assert_eq!(fixture.number(&hours).await, days * 24);
    }
}

#[tokio::test]
async fn bad_input_is_refused_and_stores_nothing() {
    let (fixture, db) = fixture().await;
    pay_once(db.with(), "theirs").await.unwrap();
    for (call, why) in [
        ("claim_key('')", "1 to 1,024 bytes"),
        ("claim_key(NULL)", "1 to 1,024 bytes"),
        ("claim_key(repeat('é', 513))", "1 to 1,024 bytes"),
        ("look_up_key(NULL)", "1 to 1,024 bytes"),
        ("claim_key('a', NULL)", "0 to 256 bytes"),
        ("claim_key('a', repeat('x', 257))", "0 to 256 bytes"),
        ("claim_key('a', '', 'a,b')", "SHA-256"),
        ("claim_key('a', wait => '0')", "from 1 ms"),
        ("claim_key('a', wait => NULL)", "from 1 ms"),
        ("store_result('k', NULL)", "at most 1 MiB"),
        ("store_result('k', repeat('1', 1048577))", "at most 1 MiB"),
        ("store_result('k', '')", "type json"),
        ("store_result('k', '{')", "type json"),
        ("store_result('k', '1', retention => '0')", "3650 days"),
        ("store_result('k', '1', retention => '11 years')", "3650 days"),
        ("store_result('k', '1', 'other scope')", "has not claimed"),
        ("store_result('theirs', '2')", "55000 this transaction has not claimed"),
        ("set_config('bdr.local_node_id', '1', true), claim_key('a')", "not for PGD"),
    ] {
        mentions(
            error_of(&fixture.direct, &format!("SELECT claim_key('k'); SELECT {call}")).await,
            why,
        );
    }
    let later = "UPDATE installation SET version = 3; SELECT claim_key('k')";
    mentions(error_of(&fixture.direct, later).await, "format 2");
    assert_eq!(pay_once(db.with(), "theirs").await.unwrap(), (1, true));
    assert_eq!(fixture.direct.count("idempotency_keys").await, 1);
}

#[tokio::test]
async fn serializable_transactions_with_different_keys_do_not_conflict() {
    let (fixture, _) = fixture().await;
    let clients = [("a", fixture.connect().await), ("b", fixture.connect().await)];
    for step in [
        "BEGIN ISOLATION LEVEL SERIALIZABLE",
        "SELECT claim_key('?')",
        "SELECT store_result('?', '1')",
        "COMMIT",
    ] {
        for (key, client) in &clients {
            client.run(&step.replace('?', key)).await;
        }
    }
    assert_eq!(fixture.direct.count("idempotency_keys WHERE result = '1'").await, 2);
}

#[tokio::test]
async fn a_ticket_is_settled_and_its_fence_refuses_a_late_commit() {
    let fixture = Fixture::new().await;
    let (landed, _) = fixture.ticket::<Sqlx>(Witness::Ledger, Fault::CutAfter).await;
    let (late, delivery) = fixture.ticket::<Sqlx>(Witness::Ledger, Fault::DeliverLate).await;
    let saved = format!(" {}\r\n", landed.to_string().to_uppercase());

    assert_eq!(resolve(&fixture.direct, &saved).await, "committed");
    assert_eq!(resolve(&fixture.direct, &late.to_string()).await, "not_committed");

    delivery.release().await;
    assert_eq!((delivery.late_errors(), fixture.payments().await), (vec!["23505".to_owned()], 1));
}

#[tokio::test]
async fn a_commit_under_way_is_waited_for_whatever_the_sessions_isolation() {
    let fixture = Fixture::new().await;
    let (ticket, _) = fixture.ticket::<Sqlx>(Witness::Ledger, Fault::CutBefore).await;
    let (text, asker) = (ticket.to_string(), fixture.connect().await);
    let [_, _, _, expires, token, _] = text.split('.').collect::<Vec<_>>()[..] else { panic!() };
    fixture.sql(&format!("DELETE FROM commit_ledger; BEGIN; INSERT INTO commit_ledger VALUES ({expires}, '{token}', true)"),
    )
    .await;
    asker.run("SET default_transaction_isolation = serializable").await;

    let (outcome, ()) = tokio::join!(resolve(&asker, &text), async {
        let blocked =
            "pg_locks WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid))";
        wait_until("it waits", async || fixture.direct.count(blocked).await > 0).await.unwrap();
        fixture.sql("COMMIT").await;
    });

    assert_eq!(outcome, "committed");
}

#[tokio::test]
async fn the_answers_are_the_cores_for_every_ledger_row_and_unknown_for_other_tickets() {
    let fixture = crate::ledger::formats::fixture_of_format_1().await;
    let db = installed(fixture.builder::<Sqlx>(1)).await;
    let mut readings = std::collections::BTreeSet::new();
    // The second round finds the fences that the first has left, and commits in their place.
    for change in ["", "UPDATE commit_ledger SET committed = NOT committed"] {
        fixture.sql(change).await;
        for text in TICKETS.lines().filter_map(|line| line.split(' ').next()) {
            let in_sql = resolve(&fixture.direct, text).await;
            let fields: Vec<_> = text.split('.').collect();
            let row = "SELECT committed, date_part('epoch', now()) < expires FROM commit_ledger, installation \
                       WHERE replace(id::text || token, '-', '') = $1 AND expires::text = $2";
            let row = fixture
                .direct
                .query_opt(row, &[&[fields[2], fields[4]].concat(), &fields[3]])
                .await
                .unwrap();
            let Some(reading) = row.map(|row| (row.get(0), row.get(1))) else {
                assert_eq!(in_sql, "unknown", "{text}");
                continue;
            };
            let outcome = db.resolve(&text.parse::<Ticket>().unwrap()).await.unwrap();
            assert_eq!(
                (witness::ledger(reading.0, reading.1).answer(), &*in_sql),
                (Answer::Final(outcome), outcome.as_str())
            );
            readings.insert(reading);
        }
    }
    assert_eq!(readings.len(), 4);
}

#[tokio::test]
async fn no_answer_is_given_for_a_damaged_ticket_inside_a_transaction_or_on_pgd() {
    let fixture = Fixture::new().await;
    let (ticket, _) = fixture.ticket::<Sqlx>(Witness::Ledger, Fault::CutBefore).await;
    let text = ticket.to_string();
    fixture.sql("DELETE FROM commit_ledger").await;

    for at in 0..text.len() {
        let other = if &text[at..=at] == "1" { "2" } else { "1" };
        for damaged in [&text[..at], &[&text[..at], other, &text[at + 1..]].concat()] {
            mentions(
                error_of(&fixture.direct, &format!("CALL resolve_ticket('{damaged}')")).await,
                "not a ticket",
            );
        }
    }
    mentions(error_of(&fixture.direct, "CALL resolve_ticket(NULL)").await, "not a ticket");
    mentions(
        error_of(&fixture.direct, &format!("BEGIN; CALL resolve_ticket('{text}')")).await,
        "2D000",
    );
    fixture.sql("ROLLBACK; SET bdr.local_node_id = 1").await;
    assert_eq!(resolve(&fixture.direct, &text).await, "unknown");
    assert_eq!(fixture.direct.count("commit_ledger").await, 0);
}
