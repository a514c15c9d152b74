//! A call that may have committed leaves its ticket in the log and with the callback.

use std::time::Duration;

use pgretry::{FailureKind, Outcome, Ticket};
use pgretry_lab::{Fault, Plan, Point};
use pgretry_testkit::fast;
use tracing::Level;

use crate::fixture::{TelemetryFixture, call, pay};

const UNKNOWN: &str = "the outcome is unknown";

#[tokio::test]
async fn a_call_dropped_during_commit_logs_a_ticket_that_settles_it() {
    for (fault, truth, rows) in
        [(Fault::SilenceAfter, Outcome::Committed, 1), (Fault::Silence, Outcome::NotCommitted, 0)]
    {
        let fixture = TelemetryFixture::new().await;
        let db = fixture.db(fast()).await;
        let silence = fixture.relay.inject(Point::Commit, fault);

        tokio::select! {
            result = pay(call(&db)) => panic!("{result:?}"),
            () = silence.wait() => {}
        }

        let event = fixture.seen.only_event(UNKNOWN);
        assert_eq!((event.level, event.get("dropped")), (Level::ERROR, "true"));
        assert_eq!((event.get("request_id"), event.within.as_deref()), ("r-1", Some("r-1")));
        let ticket = event.get("ticket");
        assert_eq!(fixture.heard(), [format!(r#"unknown pay Some("r-1") Some("{ticket}")"#)]);
        assert_eq!(fixture.seen.spans("pay")[0].get("outcome"), "unknown");

        silence.release().await;
        let answer = db.resolve(&ticket.parse::<Ticket>().unwrap()).await.unwrap();
        assert_eq!((answer, fixture.payments().await), (truth, rows));
        assert_eq!(fixture.seen.spans("resolve")[0].get("outcome"), truth.as_str());
        assert_eq!(fixture.seen.count("pgretry_unknown_outcomes_total", &[]), 1);
    }
}

#[tokio::test]
async fn a_call_dropped_before_commit_is_timed_but_raises_no_alarm() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.db(fast()).await;
    let silence =
        fixture.relay.inject(Point::statement("INSERT INTO payment"), Fault::SilenceAfter);

    tokio::select! {
        result = pay(call(&db)) => panic!("{result:?}"),
        () = silence.wait() => {}
    }

    assert_eq!((fixture.seen.events(UNKNOWN).len(), fixture.heard().len()), (0, 0));
    let labels = [("db_operation_name", "pay"), ("error_type", "dropped")];
    assert_eq!(fixture.seen.count("db_client_operation_duration_count", &labels), 1);
}

#[tokio::test]
async fn a_commit_that_cannot_be_settled_is_reported_once_with_the_callers_ticket() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.db(fast().resolution_timeout(Duration::from_millis(100))).await;
    let point = Point::statement("INSERT INTO payment");
    let reached_work = fixture.relay.inject(point, Fault::Delay(Duration::ZERO));
    let cut = fixture.relay.inject(Point::Commit, Fault::CutAfter);

    let (result, outage) = tokio::join!(pay(call(&db)), async {
        reached_work.wait().await;
        let fence = Point::statement("ON CONFLICT (expires, token)");
        fixture.relay.inject_with(Plan::new(fence, Fault::CutBefore).always())
    });

    let error = result.unwrap_err();
    assert_eq!((error.outcome(), cut.fired(), fixture.payments().await), (Outcome::Unknown, 1, 1));
    let event = fixture.seen.only_event(UNKNOWN);
    let ticket = error.failure().unwrap().ticket().unwrap().to_string();
    assert_eq!((event.get("ticket"), event.get("dropped")), (&*ticket, "false"));
    assert_eq!(fixture.seen.count("pgretry_unknown_outcomes_total", &[("name", "pay")]), 1);
    assert_eq!(fixture.seen.count("pgretry_resolutions_total", &[]), 0);
    outage.cancel();
}

#[tokio::test]
async fn a_keyed_call_that_never_reached_the_server_raises_no_alarm() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.db(fast().transient_attempts(2)).await;
    fixture.relay.set_down(true);

    let error = call(&db).keyed("k", async |_| Ok(())).await.unwrap_err();

    assert_eq!(error.failure().unwrap().kind(), FailureKind::Exhausted);
    assert_eq!(error.outcome(), Outcome::Unknown);
    assert_eq!(fixture.seen.count("pgretry_unknown_outcomes_total", &[]), 0);
}
