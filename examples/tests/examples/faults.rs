//! A client that resends, a database that misbehaves, and an audit of the tables.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::join_all;
use pgretry_lab::{Fault, Plan, Point, ServerError, wait_until};

use crate::database::Database;
use crate::http;
use crate::payments::at_insert;
use crate::service::{Service, order, payment};

const PAYMENTS: i64 = 200;
const CLIENTS: i64 = 4;

/// With one attempt a call, each fault that pgretry cannot settle as committed reaches the client.
const IMPATIENT: &str = r#"
    transient_attempts = 1
    transient_first_delay = "5ms"
    breaker_min_attempts = 1000000
"#;

/// The accounts whose balance is not what their payments add up to.
const UNBALANCED: &str = "
    SELECT id FROM payments_example.account a WHERE balance <> 100000
        + (SELECT coalesce(sum(amount), 0) FROM payments_example.payment WHERE payee = a.id)
        - (SELECT coalesce(sum(amount), 0) FROM payments_example.payment WHERE payer = a.id)";

#[tokio::test]
async fn resending_clients_pay_exactly_once_through_every_fault() {
    let database = Database::new().await;
    let service = Service::start(&database, IMPATIENT).await;
    let conflict = Fault::Error(ServerError::new("40001", "could not serialize access"));
    let plans = [
        Plan::new(Point::Commit, Fault::CutAfter),
        Plan::new(Point::Commit, Fault::CutBefore),
        Plan::new(Point::Commit, Fault::DeliverLate),
        Plan::new(Point::Commit, Fault::Strand),
        Plan::new(at_insert(), Fault::CutAfter),
        Plan::new(at_insert(), conflict),
    ];
    let plans = plans.into_iter().zip(1..).map(|(plan, seed)| plan.chance(0.05, seed));
    let hold = Duration::from_millis(20);
    let faults: Vec<_> = plans.map(|plan| database.relay.inject_with(plan.hold(hold))).collect();

    let resent = Cell::new(0);
    // Each payment has an amount of its own, by which the audit knows it.
    let pay = async |amount: i64| {
        let (key, body) =
            (format!("key-{amount}"), order(amount % 10 + 1, (amount + 3) % 10 + 1, amount));
        for _ in 0..50 {
            let reply = service.post(&[("idempotency-key", &key)], &body).await;
            match reply.status {
                201 => return (amount, reply.json()["payment"].as_i64().unwrap()),
                409 | 503 => resent.set(resent.get() + 1),
                _ => panic!("{reply:?}\n{}", service.log()),
            }
        }
        panic!("payment {amount} never went through\n{}", service.log());
    };
    let clients = (1..=CLIENTS).map(async |client| {
        let mut receipts = Vec::new();
        for amount in (client..=PAYMENTS).step_by(CLIENTS as usize) {
            // Every fifth is sent twice at once, as after a double click.
            let copies = if amount % 5 == 0 { 2 } else { 1 };
            receipts.extend(join_all((0..copies).map(|_| pay(amount))).await);
        }
        receipts
    });
    let mut receipts = join_all(clients).await.concat();

    for fault in &faults {
        fault.release().await;
        assert!(fault.fired() > 0, "{fault:?}");
    }
    assert!(resent.get() > 0);
    assert_eq!(database.paid().await, (1..=PAYMENTS).collect::<Vec<_>>());
    assert_eq!(database.numbers(UNBALANCED).await, [0; 0]);
    receipts.sort_unstable();
    receipts.dedup();
    let ids = database.numbers("SELECT id FROM payments_example.payment ORDER BY amount").await;
    assert_eq!(receipts, (1..).zip(ids).collect::<Vec<_>>());
    assert!(service.metric(&["pgretry_resolutions_total", r#"answer="committed""#]).await > 0);
}

#[tokio::test]
async fn a_payment_whose_client_or_service_died_during_commit_is_replayed() {
    let database = Database::new().await;
    let mut service = Service::start(&database, "").await;

    for (key, amount, service_dies) in [("a", 1, false), ("b", 2, true)] {
        let silence = database.relay.inject(Point::Commit, Fault::SilenceAfter);
        let request = payment(&[("idempotency-key", key)], &order(1, 2, amount));
        let mut request = Box::pin(http::send(service.addr, request));
        tokio::select! {
            reply = &mut request => panic!("{reply:?}"),
            () = silence.wait() => {}
        }
        if service_dies {
            service.process.kill().await.unwrap();
            request.await.unwrap_err();
            service = Service::start(&database, "").await;
        } else {
            drop(request);
            let reported = async || service.metric(&["pgretry_unknown_outcomes_total"]).await == 1;
            wait_until("the dropped call is reported", reported).await.unwrap();
        }

        let again = service.pay(key, amount).await;
        assert_eq!((again.status, again.header("idempotent-replayed")), (201, "true"));
    }

    assert_eq!(database.paid().await, [1, 2]);
    assert_eq!(database.numbers(UNBALANCED).await, [0; 0]);
}
