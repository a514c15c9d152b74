//! What format 1 stored must stay readable. The fixtures never change.

use pgretry::{FailureKind, Outcome, Ticket};
use pgretry_testkit::{Fixture, PAY, Pool, Queries, Sqlx, failed, mentions};
use serde::{Deserialize, Serialize};

/// What each release that had format 1 installed on PostgreSQL.
pub(crate) const RELEASES: [&str; 2] = [
    include_str!("../../fixtures/tables-v1.sql"),
    include_str!("../../fixtures/tables-v1-routines.sql"),
];
const ROWS: &str = include_str!("../../fixtures/rows-v1.sql");
const TICKETS: &str = include_str!("../../fixtures/tickets-v1.txt");

const REQUEST: &str = r#"{"amount":500}"#;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Receipt {
    id: u64,
    payee: String,
    rate: f64,
    note: Option<String>,
}

fn receipt() -> Receipt {
    Receipt { id: u64::MAX, payee: "Café \"Ünal\"".into(), rate: 0.1 + 0.2, note: None }
}

pub(crate) fn tickets() -> impl Iterator<Item = (&'static str, &'static str)> {
    TICKETS.lines().map(|line| line.split_once(' ').unwrap())
}

/// With the fixtures' tables and rows, which `install` has not touched.
pub(crate) async fn fixture_of_format_1() -> Fixture {
    let fixture = Fixture::new().await;
    install_fixture(&fixture, RELEASES[0]).await;
    fixture
}

pub(crate) async fn install_fixture(fixture: &Fixture, tables: &str) {
    let schema = &fixture.schema;
    let sql = tables.replace("\"pgretry\"", &format!("\"{schema}\""));
    fixture.sql(&sql.replace("'pgretry'", &format!("'{schema}'"))).await;
    fixture.sql(ROWS).await;
}

#[tokio::test]
async fn a_stored_key_replays_its_result_and_checks_its_fingerprint() {
    let fixture = fixture_of_format_1().await;
    let db = fixture.builder::<Sqlx>(1).build().unwrap();
    let call = async |key, request| {
        let call = db.with().key_scope("customer 7").fingerprint(request);
        call.keyed(key, async |tx| Sqlx::execute(tx, PAY).await.map(|()| receipt())).await
    };

    let stored = call("order-1", REQUEST).await.unwrap();
    assert_eq!((stored.value, stored.replayed), (receipt(), true));
    failed(call("order-1", "{}").await, FailureKind::KeyMismatch, Outcome::NotCommitted);
    assert_eq!(fixture.payments().await, 0);

    // What is written today is what was written then.
    assert!(!call("order-2", REQUEST).await.unwrap().replayed);
    let forms = "(SELECT DISTINCT scope, fingerprint, result FROM idempotency_keys) forms";
    assert_eq!(fixture.direct.count(forms).await, 1);
}

#[tokio::test]
async fn stored_tickets_are_settled_against_the_stored_ledger() {
    let fixture = fixture_of_format_1().await;
    let db = fixture.builder::<Sqlx>(1).build().unwrap();

    for (text, expected) in tickets() {
        let outcome = db.resolve(&text.parse().unwrap()).await.unwrap();
        assert!(expected.starts_with(&format!("{outcome:?}:")), "{outcome:?} for {expected}");
    }
    assert_eq!(tickets().count(), 7);
}

#[test]
fn a_stored_ticket_reads_back_unchanged_and_a_damaged_one_is_refused() {
    for (text, _) in tickets() {
        let saved = format!("\u{feff} {}\r\n", text.to_uppercase());
        assert_eq!(saved.parse::<Ticket>().unwrap().to_string(), text);

        for at in 0..text.len() {
            let other = if &text[at..=at] == "1" { "2" } else { "1" };
            let changed = [&text[..at], other, &text[at + 1..]].concat();
            assert!(changed.parse::<Ticket>().is_err(), "{changed}");
            assert!(text[..at].parse::<Ticket>().is_err(), "{}", &text[..at]);
        }
        mentions(text.replace("pgr1", "pgr2").parse::<Ticket>().unwrap_err(), "later release");
    }
}
