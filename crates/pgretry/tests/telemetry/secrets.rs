//! No password, bind value or key reaches a span, an event, a metric or the callback.

use std::error::Error;

use pgretry::FailureKind;
use pgretry_lab::{Cluster, Fault, Point};
use pgretry_testkit::fast;

use crate::fixture::{TelemetryFixture, call, pay, raise};
use crate::unfamiliar::UNFAMILIAR;

const SECRET: &str = "hunter2";

#[track_caller]
fn assert_kept(fixture: &TelemetryFixture) {
    let reported = format!("{}\n{:?}", fixture.seen.everything(), fixture.heard());
    let leak = reported.find(SECRET).and_then(|at| reported.get(at.saturating_sub(200)..at + 7));
    assert!(!reported.contains(SECRET), "{leak:?}");
}

/// The caller does get the value, which shows that the server echoed it.
#[track_caller]
fn assert_echoed(error: &dyn Error) {
    assert!(format!("{error:?}").contains(SECRET), "{error:?}");
}

#[tokio::test]
async fn values_that_familiar_errors_echo_are_not_logged() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.db(fast().conflict_attempts(2).transient_attempts(2)).await;

    for sql in ["SELECT $1::text::int", "INSERT INTO payment VALUES ($1), ($1)"] {
        let call = call(&db).sql("SELECT 'hunter2'");
        let sent = call.statement(async |conn| sqlx::query(sql).bind(SECRET).execute(conn).await);
        assert_echoed(&sent.await.unwrap_err());
    }
    for code in ["40001", "40003", "P0001"] {
        let sent = call(&db).transaction(async |tx| raise(tx, [code, SECRET, SECRET]).await);
        assert_echoed(&sent.await.unwrap_err());
    }

    assert_eq!(fixture.seen.events("retrying").len(), 2);
    assert_eq!(fixture.seen.events("the attempts ran out").len(), 2);
    assert_kept(&fixture);
}

#[tokio::test]
async fn values_in_an_unfamiliar_message_are_masked() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.db(fast()).await;
    let messages = [
        r#"no tablet for "hunter2" today"#,
        r#"no tablet for "a" hunter2 "b" today"#,
        "no tablet for 'hunter2' today",
        "no tablet for [7, hunter2] today",
        "no tablet for «hunter2» today",
    ];

    for message in messages {
        let sent = call(&db).transaction(async |tx| raise(tx, ["XX000", message, ""]).await);
        assert_echoed(&sent.await.unwrap_err());
    }

    assert_kept(&fixture);
    let events = fixture.seen.events(UNFAMILIAR);
    let logged: Vec<_> = events.iter().map(|event| event.get("error.message")).collect();
    assert_eq!(logged, [r#""no tablet for [masked] today""#; 5]);
}

#[tokio::test]
async fn the_detail_of_an_unfamiliar_error_is_not_logged() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.db(fast()).await;

    for detail in ["Key (card)=(hunter2) is odd.", "The card was hunter2"] {
        let sent = call(&db).transaction(async |tx| raise(tx, ["XX000", "odd", detail]).await);
        assert_echoed(&sent.await.unwrap_err());
    }

    assert_eq!(fixture.seen.events(UNFAMILIAR).len(), 2);
    assert_kept(&fixture);
}

#[tokio::test]
async fn a_key_and_its_scope_fingerprint_and_result_are_not_logged() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.db(fast()).await;
    let keyed = async |key: &str, request: &str| {
        let call = call(&db).key_scope(SECRET).fingerprint(request);
        call.keyed(key, async |_| Ok(SECRET.to_owned())).await
    };
    let kind = |error: pgretry::Error<_>| error.failure().unwrap().kind();

    let cut = fixture.relay.inject(Point::Commit, Fault::CutAfter);
    assert!(!keyed(SECRET, SECRET).await.unwrap().replayed);
    assert!(keyed(SECRET, SECRET).await.unwrap().replayed);
    assert_eq!(kind(keyed(SECRET, "other").await.unwrap_err()), FailureKind::KeyMismatch);
    assert_eq!(kind(keyed("hunter2\0", "").await.unwrap_err()), FailureKind::InvalidKey);
    let silence = fixture.relay.inject(Point::Commit, Fault::SilenceAfter);
    tokio::select! {
        result = keyed("hunter2 again", SECRET) => panic!("{result:?}"),
        () = silence.wait() => {}
    }

    assert_eq!(cut.fired(), 1);
    assert_eq!(fixture.seen.only_event("the witness answered").get("witness"), "key");
    assert_eq!(fixture.seen.only_event("the outcome is unknown").get("ticket"), "");
    assert_kept(&fixture);
}

#[tokio::test]
async fn a_password_is_not_logged_when_a_login_or_a_connection_fails() {
    let fixture = TelemetryFixture::new().await;
    let rules = "host all teller all scram-sha-256\nhost all all all trust\nlocal all all trust";
    let cluster = Cluster::builder().hba(rules).start().await.unwrap();
    let role = "CREATE ROLE teller LOGIN PASSWORD 'another'";
    cluster.connect().await.unwrap().batch_execute(role).await.unwrap();
    let db_at = |addr| {
        let url = format!("postgres://teller:{SECRET}@{addr}/postgres");
        fixture.builder_at(&url, fast().transient_attempts(2)).build().unwrap()
    };

    let refused = pay(call(&db_at(cluster.addr()))).await.unwrap_err();
    fixture.relay.set_down(true);
    let unreachable = pay(call(&db_at(fixture.relay.addr()))).await.unwrap_err();

    assert_eq!(refused.failure().unwrap().sqlstate(), Some("28P01"));
    assert_eq!(unreachable.failure().unwrap().kind(), FailureKind::Exhausted);
    assert!(!format!("{refused:?} {unreachable:?}").contains(SECRET));
    assert_eq!(fixture.seen.spans("pay").len(), 2);
    assert_kept(&fixture);
}
