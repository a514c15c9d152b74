use pgretry_testkit::Queries;

use crate::client::Client;
use crate::fixture::{Direct, ProxyFixture};

pub(super) const KEPT: &str = "kept";

/// The two ways to send a statement, as [`Client`] writes them.
pub(super) fn in_each_protocol(sql: &str) -> [String; 2] {
    [format!("Q {sql}"), format!("P {sql} | B | D | E | S")]
}

/// A client in mid-transaction, and the first column of the rows that it has been shown.
pub(super) struct Shown {
    pub(super) client: Client,
    pub(super) keys: Vec<String>,
}

impl Shown {
    /// ` / ` separates the requests.
    pub(super) async fn after(mut client: Client, requests: &str) -> Self {
        let mut keys = Vec::new();
        client.ask("Q BEGIN").await;
        for request in requests.split(" / ") {
            let replies = client.ask(request).await;
            assert!(replies.ends_with("Z T"), "{request}: {replies}: {}", client.error);
            keys.append(&mut client.first_columns);
        }
        Self { client, keys }
    }

    /// Returns [`KEPT`], or the code that came with the 40001.
    pub(super) async fn commit(&mut self) -> String {
        let replies = self.client.ask("Q COMMIT").await;
        let replies: Vec<_> = replies.split(" | ").filter(|r| !r.starts_with(['N', 'S'])).collect();
        match &replies.join(" | ")[..] {
            "C COMMIT | Z I" => KEPT.to_owned(),
            "E 40001 | Z I" => {
                let code = self.client.error.split_once("was not kept (").unwrap_or_default().1;
                code.split(')').next().unwrap().to_owned()
            }
            other => panic!("{other}: {}", self.client.error),
        }
    }
}

/// Breaks the link before COMMIT. `stored` selects the keys, which must be those that the client was
/// shown if it was told of a commit, and none otherwise.
pub(super) async fn replayed(fixture: &ProxyFixture, requests: &str, stored: &str) -> String {
    let mut shown = Shown::after(fixture.client().await, requests).await;
    fixture.cut().await;
    let outcome = shown.commit().await;
    assert!(!shown.keys.is_empty(), "{requests}");
    let wanted = if outcome == KEPT { shown.keys } else { Vec::new() };
    assert_stored(&fixture.direct, stored, wanted, requests).await;
    outcome
}

pub(super) async fn assert_stored(
    direct: &Direct,
    stored: &str,
    mut wanted: Vec<String>,
    why: &str,
) {
    let all = format!(
        "SELECT string_agg(k::text, ';' ORDER BY k::text COLLATE \"C\") FROM ({stored}) s (k)"
    );
    wanted.sort();
    assert_eq!(direct.text(&all).await, wanted.join(";"), "{why}");
}

/// Each case has a schema, a statement that writes to `o (id)`, and what becomes of its replay.
pub(super) async fn check(fixture: &ProxyFixture, cases: &[(&str, &str, &str)]) {
    for (schema, sql, wanted) in cases {
        for request in in_each_protocol(sql) {
            fixture
                .direct
                .run(&format!("DROP SCHEMA public CASCADE; CREATE SCHEMA public; {schema}"))
                .await;
            let outcome = replayed(fixture, &request, "SELECT id FROM o").await;
            assert_eq!(outcome, *wanted, "{schema}\n{request}");
        }
    }
}

/// A trigger on `table` that runs `body` before each new row.
pub(super) fn trigger(table: &str, body: &str) -> String {
    format!(
        "CREATE FUNCTION before_row() RETURNS trigger LANGUAGE plpgsql AS $body$ \
         BEGIN {body}; RETURN NEW; END $body$; \
         CREATE TRIGGER t BEFORE INSERT ON {table} FOR EACH ROW EXECUTE FUNCTION before_row()"
    )
}
