//! What the proxy adds to the exchanges with the server while nothing fails.

use crate::fixture::ProxyFixture;

#[tokio::test]
async fn a_block_saves_round_trips_and_an_autocommit_write_takes_one_more() {
    let fixture = ProxyFixture::new().await;
    let mut client = fixture.client().await;
    for (requests, added) in [
        ("Q TABLE t", 0),
        ("P TABLE t | B | D | E | S", 0),
        ("Q BEGIN / Q SELECT abs(-1) / Q COMMIT", -1),
        ("Q BEGIN / Q INSERT INTO t VALUES (1) RETURNING id / Q COMMIT", -1),
        ("P BEGIN | B | D | E | S / Q DELETE FROM t / P COMMIT | B | D | E | S", -1),
        ("Q BEGIN / Q SAVEPOINT s1 / Q DELETE FROM t / Q RELEASE s1 / Q COMMIT", -3),
        ("P s: TABLE t | S / Q BEGIN / B s | E | S / Q DEALLOCATE s / Q COMMIT", -2),
        ("P BEGIN | B | E | P INSERT INTO t VALUES (1) | B | E | S / P END | B | D | E | S", 0),
        ("Q INSERT INTO t VALUES (1)", 1),
        ("P INSERT INTO t VALUES (1) | B | E | S", 1),
    ] {
        // Upkeep on another connection, or a late request, may add to one count, but not to all.
        let mut fewest = u64::MAX;
        for _ in 0..30 {
            let before = fixture.relay.round_trips();
            for request in requests.split(" / ") {
                client.ask(request).await;
            }
            fewest = fewest.min(fixture.relay.round_trips() - before);
        }
        assert_eq!(
            fewest,
            (requests.split(" / ").count() as u64).strict_add_signed(added),
            "{requests}"
        );
    }
}
