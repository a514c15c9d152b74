//! What the proxy adds to the exchanges with the server while nothing fails.

use crate::fixture::ProxyFixture;

#[tokio::test]
async fn only_an_autocommit_write_takes_one_more_round_trip() {
    let fixture = ProxyFixture::new().await;
    let mut client = fixture.client().await;
    for (requests, added) in [
        ("Q TABLE t", 0),
        ("P TABLE t | B | D | E | S", 0),
        ("Q BEGIN / Q SELECT abs(-1) / Q COMMIT", 0),
        ("Q BEGIN / Q INSERT INTO t VALUES (1) RETURNING id / Q COMMIT", 0),
        ("P BEGIN | B | E | P INSERT INTO t VALUES (1) | B | E | S / P END | B | D | E | S", 0),
        ("Q INSERT INTO t VALUES (1)", 1),
        ("P INSERT INTO t VALUES (1) | B | E | S", 1),
    ] {
        // Upkeep on another connection may fall into one count, but not into all.
        let mut fewest = u64::MAX;
        for _ in 0..5 {
            let before = fixture.relay.round_trips();
            for request in requests.split(" / ") {
                client.ask(request).await;
            }
            fewest = fewest.min(fixture.relay.round_trips() - before);
        }
        assert_eq!(fewest, requests.split(" / ").count() as u64 + added, "{requests}");
    }
}
