//! The breaker's state is the same in the health check, the log, the metrics and the callback.

use std::time::Duration;

use pgretry::{BreakerState, FailureKind};
use pgretry_lab::wait_until;

use crate::fixture::{TelemetryFixture, call, pay, touchy};

fn gauge(fixture: &TelemetryFixture) -> f64 {
    fixture.seen.series()[r#"pgretry_breaker_open{db="shop"}"#]
}

#[tokio::test]
async fn every_change_is_reported_once() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.db(touchy(Duration::from_millis(20))).await;
    assert_eq!((db.breaker(), gauge(&fixture)), (BreakerState::Closed, 0.0));
    let refused = fixture.refuse_payments(2, "57P03", "the database system is starting up");

    for _ in 0..2 {
        pay(call(&db)).await.unwrap_err();
        let half_open = async || db.breaker() == BreakerState::HalfOpen;
        wait_until("the open period is over", half_open).await.unwrap();
        assert_eq!(gauge(&fixture), 1.0);
    }
    pay(call(&db)).await.unwrap();

    assert_eq!((refused.fired(), db.breaker(), gauge(&fixture)), (2, BreakerState::Closed, 0.0));
    let states = ["open", "half_open", "open", "half_open", "closed"];
    let events = fixture.seen.events("circuit breaker changed");
    assert_eq!(events.iter().map(|event| event.get("state")).collect::<Vec<_>>(), states);
    assert_eq!(fixture.heard(), states.map(|state| format!("breaker {state}")));
    let count =
        |state| fixture.seen.count("pgretry_breaker_transitions_total", &[("state", state)]);
    assert_eq!(["open", "half_open", "closed"].map(count), [2, 2, 1]);
}

#[tokio::test]
async fn an_open_breaker_shows_until_its_db_is_dropped() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.db(touchy(Duration::from_secs(3600))).await;
    fixture.refuse_payments(1, "57P03", "the database system is starting up");
    pay(call(&db)).await.unwrap_err();

    let turned_away = pay(call(&db)).await.unwrap_err();

    assert_eq!(turned_away.failure().unwrap().kind(), FailureKind::BreakerOpen);
    assert!(matches!(db.breaker(), BreakerState::Open { .. }));
    let labels = [("error_type", "breaker_open")];
    assert_eq!(fixture.seen.count("db_client_operation_duration_count", &labels), 1);
    drop(fixture.builder(touchy(Duration::from_secs(1))).build().unwrap());
    assert_eq!(gauge(&fixture), 1.0, "another Db of the same name changes nothing");
    drop(db);
    assert_eq!(gauge(&fixture), 0.0);
}
