//! An error of which nothing is known is logged once, with all that an operator needs.

use pgretry_lab::{Fault, Plan, Point, ServerError};
use pgretry_testkit::fast;
use tracing::Level;

use crate::fixture::{TelemetryFixture, call, pay, raise};

pub(crate) const UNFAMILIAR: &str = "unfamiliar error, which is not retried";

#[tokio::test]
async fn an_unfamiliar_xx000_is_logged_once_with_every_field() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.db(fast()).await;
    let work = async |tx: &mut pgretry::Tx<'_, sqlx::PgPool>| {
        let code = if tx.attempt() == 1 { "40001" } else { "XX000" };
        raise(tx, [code, "the index is upside down (error 7)", ""]).await
    };

    let (line, called) = (line!(), call(&db).serializable().transaction(work));
    called.await.unwrap_err();

    let mut event = fixture.seen.only_event(UNFAMILIAR);
    let fingerprint = event.fields.remove("fingerprint").unwrap();
    assert!(fingerprint.starts_with(&format!("{}:{line}:", file!())), "{fingerprint}");
    let expected = [
        "attempt=2",
        "db=shop",
        "db.operation.name=pay",
        "db.response.status_code=XX000",
        r#"error="ERROR XX000: the index is upside down (error 7)""#,
        r#"error.message="the index is upside down (error 7)""#,
        "isolation=SERIALIZABLE",
        "message=unfamiliar error, which is not retried",
        "node=0",
        "phase=work",
        "request_id=r-1",
        "rule=internal_error",
        "verb=transaction",
    ];
    assert_eq!(event.pairs(), expected);
    assert_eq!(event.level, Level::ERROR);
    let labels = [("name", "pay"), ("rule", "internal_error")];
    assert_eq!(fixture.seen.count("pgretry_unfamiliar_errors_total", &labels), 1);
    assert_eq!(fixture.seen.count("pgretry_retries_total", &[]), 1);
}

#[tokio::test]
async fn one_at_commit_is_logged_although_the_call_succeeds() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.db(fast()).await;
    let error = ServerError::new("XX000", "the disk hiccuped");
    let fault = fixture.relay.inject(Point::Commit, Fault::ErrorAfter(error));

    pay(call(&db)).await.unwrap();

    assert_eq!((fault.fired(), fixture.payments().await), (1, 1));
    assert_eq!(fixture.seen.only_event(UNFAMILIAR).get("phase"), "commit");
}

#[tokio::test]
async fn one_from_the_witness_is_logged_once_however_often_it_is_asked() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.db(fast()).await;
    fixture.relay.inject(Point::Commit, Fault::CutAfter);
    let error = Fault::Error(ServerError::new("XX000", "the disk hiccuped"));
    let fault =
        fixture.relay.inject_with(Plan::new(Point::statement("ON CONFLICT"), error).times(3));

    pay(call(&db)).await.unwrap();

    assert_eq!((fault.fired(), fixture.payments().await), (3, 1));
    assert_eq!(fixture.seen.only_event(UNFAMILIAR).get("db.response.status_code"), "XX000");
    assert_eq!(fixture.seen.count("pgretry_unfamiliar_errors_total", &[]), 1);
}

#[tokio::test]
async fn the_fingerprint_of_given_sql_ignores_its_literals() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.db(fast()).await;
    fixture.refuse_payments(3, "XX000", "odd");

    for sql in ["UPDATE a SET b = 'x'", "update a set b = 'y' -- it's new", "UPDATE a SET c = 'x'"]
    {
        pay(call(&db).sql(sql)).await.unwrap_err();
    }

    let events = fixture.seen.events(UNFAMILIAR);
    let [first, same, other] = [0, 1, 2].map(|n| events[n].get("fingerprint"));
    assert_eq!(first, same);
    assert_ne!(first, other);
}

#[tokio::test]
async fn a_message_cannot_forge_a_log_line_or_drive_a_terminal() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.db(fast()).await;
    fixture.refuse_payments(1, "XX000", "odd\nINFO all is well\x1bc");

    pay(call(&db)).await.unwrap_err();

    let event = fixture.seen.only_event(UNFAMILIAR);
    assert_eq!(event.get("error.message"), r#""odd\nINFO all is well\u{1b}c""#);
    assert!(!event.pairs().concat().contains(char::is_control));
}

#[tokio::test]
async fn an_applications_own_text_is_logged_only_on_request() {
    const TEXT: &str = "card 4111111111111111 of ann@example.com declined";
    for (code, on_request, logged) in [
        ("PT402", false, "[withheld]"),
        ("XX000", false, "card [masked] of [masked] declined"),
        ("PT402", true, TEXT),
    ] {
        let fixture = TelemetryFixture::new().await;
        let builder = fixture.builder(fast());
        let db = if on_request { builder.log_error_text() } else { builder }.build().unwrap();

        call(&db).transaction(async |tx| raise(tx, [code, TEXT, ""]).await).await.unwrap_err();

        let event = fixture.seen.only_event(UNFAMILIAR);
        assert_eq!(event.get("error.message"), format!("{logged:?}"));
        assert_eq!(event.get("error"), format!("\"ERROR {code}: {logged}\""));
    }
}
