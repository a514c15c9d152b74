//! One span a call, which says how it ended.

use pgretry_lab::{Fault, Point};
use pgretry_testkit::fast;
use tracing::Instrument;

use crate::fixture::{TelemetryFixture, call, pay, raise};

#[tokio::test]
async fn retries_and_resolutions_share_the_calls_one_span() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.db(fast()).await;
    let refused = fixture.refuse_payments(2, "40001", "could not serialize access");
    let cut = fixture.relay.inject(Point::Commit, Fault::CutAfter);

    let request = tracing::info_span!("request", request_id = "outer");
    pay(call(&db)).instrument(request).await.unwrap();

    assert_eq!((refused.fired(), cut.fired(), fixture.payments().await), (2, 1, 1));
    let [span] = &fixture.seen.spans("pay")[..] else { panic!("{:?}", fixture.seen.spans("pay")) };
    let expected = [
        "attempts=3",
        "db=shop",
        "db.operation.name=pay",
        "db.system.name=postgresql",
        "outcome=committed",
        "request_id=r-1",
        "verb=transaction",
    ];
    assert_eq!(span.pairs(), expected);
    assert_eq!(span.within.as_deref(), Some("outer"));
    let events =
        [fixture.seen.events("retrying"), fixture.seen.events("the witness answered")].concat();
    let spans: Vec<_> = events.iter().map(|event| event.within.as_deref()).collect();
    assert_eq!(spans, [Some("r-1"); 3]);
}

#[tokio::test]
async fn every_verb_and_ending_has_one_span_and_one_duration() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.db(fast()).await;

    call(&db).read(async |_| Ok(())).await.unwrap();
    call(&db).statement(async |conn| raise(conn, ["23505", "taken", ""]).await).await.unwrap_err();
    call(&db).serializable().read(async |_| Ok(())).await.unwrap_err();
    call(&db).keyed("", async |_| Ok(7)).await.unwrap_err();
    call(&db).keyed("k", async |_| Ok(7)).await.unwrap();
    call(&db).keyed("k", async |_| Ok(String::new())).await.unwrap_err();

    let spans = fixture.seen.spans("pay");
    let endings: Vec<_> =
        spans.iter().map(|span| ["verb", "outcome", "error.type"].map(|f| span.get(f))).collect();
    let expected = [
        ["read", "committed", ""],
        ["statement", "not_committed", "work"],
        ["read", "not_committed", "setup"],
        ["keyed", "not_committed", "invalid_key"],
        ["keyed", "committed", ""],
        ["keyed", "committed", "unreadable_result"],
    ];
    assert_eq!(endings, expected);
    let timed = |label| fixture.seen.count("db_client_operation_duration_count", &[label]);
    assert_eq!([timed(("db_operation_name", "pay")), timed(("error_type", "work"))], [6, 1]);
}
