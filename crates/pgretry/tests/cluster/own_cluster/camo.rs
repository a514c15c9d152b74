//! The camo witness, against the PGD stand-in.

use std::time::Duration;

use pgretry::{FailureKind, Outcome, Ticket};
use pgretry_lab::{Fault, Pgd, Point, Relay, ServerError, StatusAnswer};
use sha2::{Digest, Sha256};

use super::pgd::{Pair, report};
use crate::common::*;
use crate::support::{PAY, Pool, Rig, Sqlx};

on_each_driver!(the_partner_settles_a_lost_commit_a_lost_reply_and_a_late_commit);

async fn the_partner_settles_a_lost_commit_a_lost_reply_and_a_late_commit<D: Pool>() {
    let pair = Pair::start(Some(Pgd::CAMO)).await;
    let cases = [(Fault::CutAfter, 1), (Fault::CutBefore, 2), (Fault::DeliverLate, 2)];
    for (n, (fault, attempts)) in (1..).zip(cases) {
        let db = pair.builder::<D>().build().unwrap();
        let hit = pair.pgd.relay(0).inject(Point::Commit, fault);

        assert_eq!(Rig::pay(&db).await.unwrap(), attempts);

        hit.release().await;
        assert_eq!((hit.fired(), pair.rig.payments().await), (1, n));
        assert_eq!(pair.questions().await, [0, n as u64]);
    }
}

#[tokio::test]
async fn when_the_origin_dies_the_partner_answers_and_takes_the_calls() {
    for (fault, attempts) in [(Fault::SilenceAfter, 1), (Fault::Silence, 2)] {
        let pair = Pair::start(Some(Pgd::CAMO)).await;
        let db = pair.builder::<Sqlx>().build().unwrap();
        let silence = pair.pgd.relay(0).inject(Point::Commit, fault);

        let (paid, ()) = tokio::join!(Rig::pay(&db), async {
            silence.wait().await;
            pair.pgd.relay(0).set_down(true);
        });

        assert_eq!((paid.unwrap(), pair.rig.payments().await), (attempts, 1));
    }
}

#[tokio::test]
async fn the_question_is_repeated_while_it_is_in_progress_or_fails() {
    let pair = Pair::start(Some(Pgd::CAMO)).await;
    let db = pair.builder::<Sqlx>().build().unwrap();
    let error = |code| StatusAnswer::Error(ServerError::new(code, "no status"));
    let script = [StatusAnswer::InProgress, error("XX000"), error("42704"), error("55000")];
    pair.pgd.script(script).await.unwrap();
    pair.pgd.relay(0).inject(Point::Commit, Fault::CutAfter);
    let cut = pair.pgd.relay(1).inject(Point::statement("transaction_status"), Fault::CutBefore);

    assert_eq!((Rig::pay(&db).await.unwrap(), pair.rig.payments().await), (1, 1));
    assert_eq!((cut.fired(), pair.questions().await), (1, [0, 5]));
}

#[tokio::test]
async fn unknown_or_a_refusal_is_never_a_reason_to_run_again() {
    let pair = Pair::start(Some(Pgd::CAMO)).await;
    let denied = StatusAnswer::Error(ServerError::new("42501", "permission denied"));
    for (n, answer) in (1..).zip([StatusAnswer::Unknown, denied]) {
        let db = pair.builder::<Sqlx>().build().unwrap();
        pair.pgd.script([answer]).await.unwrap();
        pair.pgd.relay(0).inject(Point::Commit, Fault::CutAfter);

        let failure = failed(Rig::pay(&db).await, FailureKind::InDoubt, Outcome::Unknown);

        assert_eq!(pair.rig.payments().await, n);
        assert_eq!(db.resolve(failure.ticket().unwrap()).await.unwrap(), Outcome::Committed);
    }
}

/// The same ticket, as if its COMMIT had been sent earlier.
fn aged(ticket: &Ticket, seconds: u64) -> Ticket {
    let text = ticket.to_string();
    let mut fields: Vec<_> = text.split('.').take(6).map(str::to_owned).collect();
    fields[4] = (fields[4].parse::<u64>().unwrap() - seconds).to_string();
    let body = fields.join(".");
    let sum: String = Sha256::digest(&body)[..4].iter().map(|b| format!("{b:02x}")).collect();
    format!("{body}.{sum}").parse().unwrap()
}

#[tokio::test]
async fn a_partner_that_is_away_leaves_a_ticket_that_is_good_for_under_15_minutes() {
    let pair = Pair::start(Some(Pgd::CAMO)).await;
    let hurried = patient().resolution_timeout(Duration::from_millis(200)).build().unwrap();
    let db = pair.builder::<Sqlx>().policy(hurried).build().unwrap();
    pair.pgd.relay(1).set_down(true);
    pair.pgd.relay(0).inject(Point::Commit, Fault::CutBefore);

    let failure = failed(Rig::pay(&db).await, FailureKind::InDoubt, Outcome::Unknown);
    let ticket = failure.ticket().unwrap();
    mentions(ticket, &format!("pgr1.c.{}.", pair.pgd.node_id(0)));

    pair.pgd.relay(1).set_down(false);
    let later = pair.builder::<Sqlx>().build().unwrap();
    assert_eq!(later.resolve(&aged(ticket, 15 * 60)).await.unwrap(), Outcome::Unknown);
    assert_eq!(later.resolve(&aged(ticket, 10 * 60)).await.unwrap(), Outcome::NotCommitted);
    assert_eq!(pair.rig.payments().await, 0);
}

#[tokio::test]
async fn work_is_refused_while_the_partner_is_not_connected_or_not_ready() {
    let pair = Pair::start(Some(Pgd::CAMO)).await;
    let db = pair.builder::<Sqlx>().build().unwrap();
    // The stand-in's own function is false for a partner that is not connected.
    let alone = "CREATE OR REPLACE FUNCTION bdr.is_camo_partner_ready() RETURNS bool \
                 LANGUAGE sql AS 'SELECT ready FROM bdr_lab.state'";
    run(&pair.rig.judge, alone).await;
    for (connected, ready) in [(false, true), (true, false)] {
        pair.pgd.set_partner_connected(connected).await.unwrap();
        pair.pgd.set_partner_ready(ready).await.unwrap();

        failed(Rig::pay(&db).await, FailureKind::PartnerNotReady, Outcome::NotCommitted);

        assert_eq!((report(&db).await.partner_ready, pair.rig.payments().await), (Some(false), 0));
        let read = db.with().read_only().transaction(async |tx| Sqlx::execute(tx, "SELECT").await);
        read.await.unwrap();
    }
    pair.pgd.set_partner_ready(true).await.unwrap();
    assert_eq!((Rig::pay(&db).await.unwrap(), pair.rig.payments().await), (1, 1));
}

#[tokio::test]
async fn without_a_ready_partner_only_a_commit_is_believed() {
    let pair = Pair::start(Some(Pgd::CAMO)).await;
    let db = pair.builder::<Sqlx>().allow_degraded_camo().build().unwrap();
    pair.pgd.set_partner_ready(false).await.unwrap();
    pair.pgd.script([StatusAnswer::Aborted]).await.unwrap();
    pair.pgd.relay(0).inject(Point::Commit, Fault::CutAfter);

    let failure = failed(Rig::pay(&db).await, FailureKind::InDoubt, Outcome::Unknown);

    assert_eq!(db.resolve(failure.ticket().unwrap()).await.unwrap(), Outcome::Committed);
    assert_eq!(pair.rig.payments().await, 1);
}

#[tokio::test]
async fn under_a_scope_that_can_degrade_aborted_is_unknown() {
    let pair = Pair::start(Some(Pgd::CAMO_DEGRADE)).await;
    let db = pair.builder::<Sqlx>().build().unwrap();
    assert_eq!(report(&db).await.may_degrade, Some(true));
    pair.pgd.set_degraded(true).await.unwrap();
    pair.pgd.relay(0).inject(Point::Commit, Fault::CutAfter);

    let failure = failed(Rig::pay(&db).await, FailureKind::InDoubt, Outcome::Unknown);

    let stored = failure.ticket().unwrap().to_string();
    assert_eq!(db.resolve(&stored.parse().unwrap()).await.unwrap(), Outcome::Unknown);
    assert_eq!((pair.questions().await, pair.rig.payments().await), ([0, 2], 1));
}

#[tokio::test]
async fn a_commit_scopes_timeout_is_in_doubt() {
    let pair = Pair::start(Some(Pgd::CAMO)).await;
    let db = pair.builder::<Sqlx>().build().unwrap();
    for error in Pgd::commit_scope_timeouts() {
        run(&pair.rig.judge, "DELETE FROM payment").await;
        let inject = |fault| pair.pgd.relay(0).inject(Point::Commit, fault);

        let hit = inject(Fault::ErrorAfter(error.clone()));
        assert_eq!((Rig::pay(&db).await.unwrap(), hit.fired()), (1, 1), "{error:?}");

        inject(Fault::ErrorAfter(error.clone()));
        let call = db.with().commit_scope("majority protect");
        let unwitnessed = call.transaction(async |tx| Sqlx::execute(tx, PAY).await).await;
        failed(unwitnessed, FailureKind::InDoubt, Outcome::Unknown);

        assert_eq!(pair.rig.payments().await, 2, "{error:?}");
    }
}

#[tokio::test]
async fn autocommit_has_no_status() {
    let pair = Pair::start(Some(Pgd::CAMO)).await;
    let db = pair.builder::<Sqlx>().build().unwrap();
    pair.pgd.relay(0).inject(Point::statement(PAY), Fault::CutAfter);

    let lost = db.statement(async |conn| Sqlx::execute_on(conn, PAY).await).await;

    assert!(failed(lost, FailureKind::InDoubt, Outcome::Unknown).ticket().is_none());
    assert_eq!((pair.questions().await, pair.rig.payments().await), ([0, 0], 1));
}

#[tokio::test]
async fn a_closure_that_changes_the_scope_or_ignores_an_error_commits_nothing() {
    let pair = Pair::start(Some(Pgd::CAMO)).await;
    let db = pair.builder::<Sqlx>().build().unwrap();
    for (sql, kind) in [
        (format!("SET LOCAL bdr.commit_scope = 'local'; {PAY}"), FailureKind::Setup),
        (format!("{PAY}; SELECT 1 / 0"), FailureKind::AbortedTransaction),
    ] {
        let ended = db.transaction(async |tx| Ok(Sqlx::execute(tx, &sql).await.is_ok())).await;
        failed(ended, kind, Outcome::NotCommitted);
    }
    assert_eq!(pair.rig.payments().await, 0);
}

#[tokio::test]
async fn the_origin_is_not_asked_even_if_its_address_is_given_twice() {
    let pair = Pair::start(Some(Pgd::CAMO)).await;
    let [origin, _] = pair.urls(None);
    let db = on_nodes::<Sqlx>(&pair.rig, &[origin.clone(), origin]).build().unwrap();
    pair.pgd.script([StatusAnswer::Aborted]).await.unwrap();
    pair.pgd.relay(0).inject(Point::Commit, Fault::CutAfter);

    failed(Rig::pay(&db).await, FailureKind::InDoubt, Outcome::Unknown);

    assert_eq!((pair.questions().await, pair.rig.payments().await), ([0, 0], 1));
}

#[tokio::test]
async fn a_third_node_that_refuses_the_login_does_not_end_the_asking() {
    let pair = Pair::start(Some(Pgd::CAMO)).await;
    let [origin, partner] = pair.urls(None);
    let third = Relay::start(&partner.replacen("postgres@", "stranger@", 1)).await.unwrap();
    // Its refusal comes after the partner's first answer.
    let slow = third.inject(Point::Connect, Fault::Delay(Duration::from_millis(500)));
    let db = on_nodes::<Sqlx>(&pair.rig, &[origin, partner, third.url()]).build().unwrap();
    pair.pgd.script([StatusAnswer::InProgress]).await.unwrap();
    pair.pgd.relay(0).inject(Point::Commit, Fault::CutAfter);

    assert_eq!((Rig::pay(&db).await.unwrap(), pair.rig.payments().await), (1, 1));
    assert_eq!((slow.fired(), pair.questions().await), (1, [0, 2]));
}
