//! The events, the counters and the callback agree with the faults that were injected.

use pgretry::FailureKind;
use pgretry_lab::{Fault, Plan, Point, ServerError};
use pgretry_testkit::fast;

use crate::fixture::{TelemetryFixture, call, pay, raise};

#[tokio::test]
async fn counts_equal_the_faults_injected() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.db(fast().conflict_attempts(100).transient_attempts(100)).await;
    let inject =
        |point, fault, seed| fixture.relay.inject_with(Plan::new(point, fault).chance(0.1, seed));
    let insert = || Point::statement("INSERT INTO payment");
    let error = |code, message| Fault::Error(ServerError::new(code, message));
    let injections = [
        inject(insert(), error("40001", "could not serialize access"), 1),
        inject(insert(), error("40P01", "deadlock detected"), 2),
        inject(insert(), error("XX000", "Call waited in the queue past deadline"), 3),
        inject(Point::statement("SAVEPOINT"), Fault::CutBefore, 4),
        inject(Point::statement("SAVEPOINT"), Fault::CutAfter, 5),
    ];

    for _ in 0..100 {
        pay(call(&db)).await.unwrap();
    }

    let fired = injections.map(|injection| injection.fired());
    let [conflicts, deadlocks, queued, lost_commits, lost_replies] = fired;
    assert!(!fired.contains(&0), "{fired:?}");
    assert_eq!(fixture.payments().await, 100);
    let seen = &fixture.seen;
    let retries = seen.events("retrying");
    for (rule, faults) in [
        ("serialization_failure", conflicts),
        ("deadlock", deadlocks),
        ("queue_past_deadline", queued),
        ("connection_lost", lost_commits),
    ] {
        let labels = [("db", "shop"), ("name", "pay"), ("rule", rule)];
        let logged = retries.iter().filter(|event| event.get("rule") == rule).count() as u64;
        let heard = fixture.heard().iter().filter(|event| event.contains(rule)).count() as u64;
        let counted = seen.count("pgretry_retries_total", &labels);
        assert_eq!([counted, logged, heard], [faults; 3], "{rule}");
    }
    let answers = seen.events("the witness answered");
    for (answer, faults) in [("not_committed", lost_commits), ("committed", lost_replies)] {
        let labels = [("witness", "ledger"), ("answer", answer)];
        let logged = answers.iter().filter(|event| event.get("answer") == answer).count() as u64;
        assert_eq!([seen.count("pgretry_resolutions_total", &labels), logged], [faults; 2]);
    }
    let reruns = conflicts + deadlocks + queued + lost_commits;
    assert_eq!(seen.count("pgretry_retries_total", &[]), reruns);
    assert_eq!(seen.count("pgretry_call_attempts_sum", &[("name", "pay")]), 100 + reruns);
    assert_eq!(seen.count("pgretry_call_attempts_count", &[("name", "pay")]), 100);
    let timed = seen.count("db_client_operation_duration_count", &[("db_operation_name", "pay")]);
    assert_eq!(timed, 100);
    for quiet in ["exhausted", "unknown_outcomes", "unfamiliar_errors", "breaker_transitions"] {
        assert_eq!(seen.count(&format!("pgretry_{quiet}_total"), &[]), 0, "{quiet}");
    }
}

#[tokio::test]
async fn the_last_failure_is_an_exhaustion_and_not_a_retry() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.db(fast().conflict_attempts(3)).await;
    let refused = fixture.refuse_payments(9, "40P01", "deadlock detected");

    let error = pay(call(&db)).await.unwrap_err();

    assert_eq!((error.failure().unwrap().kind(), refused.fired()), (FailureKind::Exhausted, 3));
    assert_eq!(fixture.seen.count("pgretry_retries_total", &[]), 2);
    assert_eq!(fixture.seen.count("pgretry_exhausted_total", &[("rule", "deadlock")]), 1);
    let expected = [
        "attempts=3",
        "db=shop",
        "db.operation.name=pay",
        "message=the attempts ran out",
        "outcome=not_committed",
        "request_id=r-1",
        "rule=deadlock",
    ];
    assert_eq!(fixture.seen.only_event("the attempts ran out").pairs(), expected);
    let retry = |attempt| format!(r#"retry pay Some("r-1") {attempt} deadlock Some("40P01")"#);
    assert_eq!(fixture.heard(), [retry(2), retry(3)]);
}

#[tokio::test]
async fn a_nested_call_that_the_outer_one_repeats_is_not_exhausted() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.db(fast()).await;

    call(&db)
        .transaction(async |tx| match tx.attempt() {
            1 => {
                let inner = db.read(async |conn| raise(conn, ["40001", "busy", ""]).await).await;
                inner.map_err(|error| sqlx::Error::Decode(Box::new(error)))
            }
            _ => Ok(()),
        })
        .await
        .unwrap();

    assert_eq!(fixture.seen.count("pgretry_retries_total", &[("name", "pay")]), 1);
    assert_eq!(fixture.seen.count("pgretry_exhausted_total", &[]), 0);
}

#[tokio::test]
async fn a_callback_that_panics_does_not_disturb_the_call() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.builder(fast()).on_event(|_| panic!("a bug in the callback")).build().unwrap();
    let refused = fixture.refuse_payments(1, "40001", "could not serialize access");

    pay(call(&db)).await.unwrap();

    assert_eq!((refused.fired(), fixture.payments().await), (1, 1));
    assert_eq!(fixture.seen.only_event("the event callback panicked").get("db"), "shop");
}

#[tokio::test]
async fn labels_stay_bounded_under_ten_thousand_different_messages() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.builder_at(&fixture.url, fast().conflict_attempts(1)).build().unwrap();
    let fail = async |n: u32| {
        // Half of the codes are undocumented, and all of those differ.
        let undocumented = format!("Z{n:04}");
        let code = ["XX000", &undocumented, "40001", &undocumented][n as usize % 4];
        let message = format!("trouble number {n}");
        let call = db.with().request_id(n).sql(&format!("TABLE t{n}"));
        call.read(async |conn| raise(conn, [code, &message, &message]).await).await.unwrap_err();
    };
    for n in 0..4 {
        fail(n).await;
    }
    let early: Vec<_> = fixture.seen.series().into_keys().collect();

    let lanes = (1..=4).map(async |lane| {
        for n in (3 + lane..10_000).step_by(4) {
            fail(n).await;
        }
    });
    futures_util::future::join_all(lanes).await;

    assert_eq!(fixture.seen.series().into_keys().collect::<Vec<_>>(), early);
    assert_eq!(fixture.seen.count("pgretry_unfamiliar_errors_total", &[]), 7_500);
    assert_eq!(fixture.seen.count("pgretry_exhausted_total", &[]), 2_500);
}

#[tokio::test]
async fn a_name_made_at_run_time_labels_the_call() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.db(fast()).await;
    fixture.refuse_payments(1, "40P01", "deadlock detected");

    let options = db.with().name(&["pay", "eur"].join("_"));
    pay(options).await.unwrap();

    assert_eq!(fixture.seen.count("pgretry_retries_total", &[("name", "pay_eur")]), 1);
}
