//! The payments service's HTTP contract.

use pgretry_lab::{Fault, Plan, Point, ServerError, wait_until};
use serde_json::json;

use crate::database::Database;
use crate::service::{Service, order};

pub(crate) fn at_insert() -> Point {
    Point::statement("INSERT INTO payments_example.payment")
}

#[tokio::test]
async fn a_key_replays_its_payment_and_refuses_another() {
    let database = Database::new().await;
    let service = Service::start(&database, "").await;
    let key = [("idempotency-key", "k")];

    let first = service.pay("k", 30).await;
    let again = service.post(&key, "{\r\n \"amount\": 30, \"payee\": 2, \"payer\": 1 }").await;
    let changed = service.pay("k", 31).await;
    let other_payer = service.post(&key, &order(3, 2, 32)).await;

    assert!(service.addr.ip().is_loopback());
    assert_eq!((first.status, first.header("idempotent-replayed")), (201, "false"));
    assert_eq!(first.json(), json!({ "payment": 1, "payer_balance": 99_970 }));
    assert_eq!((again.status, again.header("idempotent-replayed")), (201, "true"));
    assert_eq!(again.text, first.text);
    assert_eq!((changed.status, &changed.json()["error"]), (422, &json!("key_mismatch")));
    assert_eq!((other_payer.status, other_payer.header("idempotent-replayed")), (201, "false"));
    assert_eq!(database.paid().await, [30, 32]);
    assert_eq!(service.get("/accounts/2").await.json()["balance"], 100_062);
}

#[tokio::test]
async fn a_refused_request_pays_nothing_and_leaves_its_key_free() {
    let database = Database::new().await;
    let service = Service::start(&database, "").await;
    let key = [("idempotency-key", "k")];

    for (reply, status, error) in [
        (service.post(&[], &order(1, 2, 5)).await, 400, "invalid_request"),
        (service.pay("", 5).await, 400, "invalid_request"),
        (service.pay(&"k".repeat(1025), 5).await, 400, "invalid_request"),
        (service.pay("k", -5).await, 400, "invalid_request"),
        (service.post(&key, &order(1, 1, 5)).await, 400, "invalid_request"),
        (service.post(&key, r#"{"payer": 1}"#).await, 400, "invalid_request"),
        (service.pay("k", i64::MAX).await, 402, "insufficient_funds"),
        (service.post(&key, &order(1, 99, 5)).await, 404, "no_account"),
        (service.get("/accounts/99").await, 404, "no_account"),
    ] {
        assert_eq!((reply.status, &reply.json()["error"]), (status, &json!(error)), "{reply:?}");
    }

    assert_eq!(service.pay("k", 7).await.status, 201);
    assert_eq!(database.paid().await, [7]);
}

#[tokio::test]
async fn a_key_in_progress_gets_409_and_later_a_replay() {
    let database = Database::new().await;
    let service = Service::start(&database, r#"key_wait = "50ms""#).await;
    let lock = "BEGIN; SELECT FROM payments_example.account FOR UPDATE";
    database.judge.batch_execute(lock).await.unwrap();

    let (first, second) = tokio::join!(service.pay("k", 30), async {
        let sql = "SELECT count(*) FROM pg_locks \
                   WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid))";
        let blocked = async || database.numbers(sql).await != [0];
        wait_until("the first request holds the key", blocked).await.unwrap();
        let second = service.pay("k", 30).await;
        database.judge.batch_execute("ROLLBACK").await.unwrap();
        second
    });

    assert_eq!((second.status, second.header("retry-after")), (409, "1"));
    assert_eq!(first.status, 201);
    assert_eq!(service.pay("k", 30).await.text, first.text);
    assert_eq!(database.paid().await, [30]);
}

#[tokio::test]
async fn an_open_breaker_gives_503_with_its_time_and_spares_the_database() {
    let database = Database::new().await;
    let policy = "transient_attempts = 1\nbreaker_min_attempts = 1\n\
                  breaker_threshold = 0.01\nbreaker_open_for = \"1h\"";
    let service = Service::start(&database, policy).await;
    assert_eq!(service.get("/ready").await.status, 200);
    let cut = database.relay.inject(at_insert(), Fault::CutBefore);
    assert_eq!((service.pay("k", 30).await.status, cut.fired()), (503, 1));
    database.relay.record();

    let reply = service.pay("k", 30).await;

    let seconds: u32 = reply.header("retry-after").parse().unwrap();
    assert!(reply.status == 503 && (3000..=3600).contains(&seconds), "{reply:?}");
    assert_eq!(database.relay.statements(), [""; 0]);
    let ready = service.get("/ready").await;
    assert_eq!((ready.status, ready.json()), (503, json!({ "breaker": "open" })));
    assert_eq!(service.metric(&["pgretry_breaker_open{"]).await, 1);
    assert_eq!(database.paid().await, [0; 0]);
}

#[tokio::test]
async fn an_outage_gives_503_and_the_same_key_pays_once_afterwards() {
    let database = Database::new().await;
    let service = Service::start(&database, "transient_attempts = 2").await;
    let outage = [Point::Connect, Point::Begin]
        .map(|point| database.relay.inject_with(Plan::new(point, Fault::CutBefore).always()));

    let reply = service.pay("k", 30).await;

    assert_eq!((reply.status, reply.header("retry-after")), (503, "1"));
    assert!(reply.text.contains("retry with the same key"), "{reply:?}");
    outage.iter().for_each(pgretry_lab::Injection::cancel);
    assert_eq!(service.pay("k", 30).await.status, 201);
    assert_eq!(database.paid().await, [30]);
}

#[tokio::test]
async fn the_request_id_links_a_response_to_the_log_and_metrics_count_the_faults() {
    let database = Database::new().await;
    let service = Service::start(&database, "").await;
    let error = |code, message| Fault::Error(ServerError::new(code, message));
    database.relay.inject_with(Plan::new(at_insert(), error("40001", "busy")).times(2));
    database.relay.inject(at_insert(), error("XX000", "the index is upside down"));

    let headers = [("idempotency-key", "secret-key"), ("x-request-id", "r-7")];
    let failed = service.post(&headers, &order(1, 2, 30)).await;
    let unnamed = service.pay("secret-key", 30).await;

    assert_eq!((failed.status, failed.header("x-request-id")), (500, "r-7"));
    assert!(!failed.text.contains("upside down"), "{failed:?}");
    assert_eq!((unnamed.status, unnamed.header("x-request-id").len()), (201, 36));
    let log = service.log();
    let line = log.lines().find(|line| line.contains("upside down")).expect(&log);
    assert!(line.contains("ERROR") && line.contains(r#"request_id="r-7""#), "{line}");
    assert!(!log.contains("secret-key"), "{log}");
    let retries = ["pgretry_retries_total", r#"name="pay""#, "serialization_failure"];
    assert_eq!(service.metric(&retries).await, 2);
    assert_eq!(service.metric(&["pgretry_unfamiliar_errors_total"]).await, 1);
    let at_once = ["pgretry_call_attempts_bucket", r#"name="pay""#, r#"le="1""#];
    assert_eq!(service.metric(&at_once).await, 1);
    assert_eq!(database.paid().await, [30]);
}
