//! Exchanges that tokio-postgres does not make, written message by message.

use bytes::BytesMut;
use pgretry_lab::{Fault, Point, ServerError, wait_until};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::{Bench, Outcome, text};

const SYNC: &[u8] = b"S\0\0\0\x04";
const FLUSH: &[u8] = b"H\0\0\0\x04";

struct Wire(TcpStream);

impl Wire {
    async fn open(bench: &Bench) -> Outcome<Self> {
        let mut wire = Self(TcpStream::connect(bench.relay.addr()).await?);
        let database = text(&bench.judge, "current_database()").await?;
        let mut startup = BytesMut::new();
        frontend::startup_message([("user", "postgres"), ("database", &*database)], &mut startup)?;
        wire.exchange(&[&startup], b'Z').await?;
        Ok(wire)
    }

    /// Gives the tags of the reply up to `last`, with the status after a `Z`.
    async fn exchange(&mut self, messages: &[&[u8]], last: u8) -> Outcome<String> {
        self.0.write_all(&messages.concat()).await?;
        let mut tags = Vec::new();
        loop {
            let tag = self.0.read_u8().await?;
            let mut body = vec![0; self.0.read_u32().await? as usize - 4];
            self.0.read_exact(&mut body).await?;
            tags.push(tag);
            tags.extend(body.first().filter(|_| tag == b'Z'));
            if tag == last {
                return Ok(String::from_utf8(tags)?);
            }
        }
    }
}

fn execute(sql: &str) -> BytesMut {
    let mut messages = BytesMut::new();
    frontend::parse("", sql, [], &mut messages).unwrap();
    messages.extend_from_slice(b"B\0\0\0\x0c\0\0\0\0\0\0\0\0");
    frontend::execute("", 0, &mut messages).unwrap();
    messages
}

fn error() -> ServerError {
    ServerError::new("40001", "injected")
}

#[tokio::test]
async fn the_status_after_an_injected_error_is_the_servers_own() -> Outcome {
    let bench = Bench::new().await?;
    let mut wire = Wire::open(&bench).await?;
    for (point, sql, reply) in [
        (Point::Begin, "BEGIN", "EZI"),
        (Point::Commit, "BEGIN", "12CZT"),
        (Point::Rollback, "SELECT 1", "12DCZT"),
        (Point::Any, "ROLLBACK", "EZE"),
        (Point::Any, "COMMIT", "EZI"),
    ] {
        let fault = bench.relay.inject(point, Fault::Error(error()));
        assert_eq!(wire.exchange(&[&execute(sql), SYNC], b'Z').await?, reply, "{sql}");
        fault.cancel();
    }
    Ok(())
}

#[tokio::test]
async fn an_error_at_a_flush_undoes_the_implicit_transaction() -> Outcome {
    let bench = Bench::new().await?;
    let mut wire = Wire::open(&bench).await?;
    let [first, second, third] =
        [1, 2, 3].map(|id| execute(&format!("INSERT INTO payment VALUES ({id})")));
    for (fault, reply) in [(Fault::Error(error()), "E"), (Fault::ErrorAfter(error()), "12E")] {
        bench.relay.inject(Point::statement("(2)"), fault);
        assert_eq!(wire.exchange(&[&first, FLUSH], b'C').await?, "12C");
        assert_eq!(wire.exchange(&[&second, FLUSH], b'E').await?, reply);
        assert_eq!(wire.exchange(&[&third, SYNC], b'Z').await?, "ZI");
        assert_eq!(bench.rows().await, []);
    }
    Ok(())
}

#[tokio::test]
async fn faults_still_fire_after_a_copy_in_the_extended_protocol() -> Outcome {
    let bench = Bench::new().await?;
    let mut wire = Wire::open(&bench).await?;
    assert_eq!(wire.exchange(&[&execute("COPY payment FROM STDIN"), SYNC], b'G').await?, "12G");
    assert_eq!(wire.exchange(&[b"d\0\0\0\x067\n", b"c\0\0\0\x04", SYNC], b'Z').await?, "CZI");
    bench.relay.inject(Point::Any, Fault::Error(error()));
    assert_eq!(wire.exchange(&[&execute("DELETE FROM payment"), SYNC], b'Z').await?, "EZI");
    assert_eq!(bench.rows().await, [7]);
    Ok(())
}

#[tokio::test]
async fn bytes_that_are_not_the_protocol_end_only_their_connection() -> Outcome {
    let bench = Bench::new().await?;
    let mut stranger = Wire(TcpStream::connect(bench.relay.addr()).await?);
    assert!(stranger.exchange(&[b"GET / HTTP/1.1\r\n\r\n"], b'Z').await.is_err());
    assert!(Wire::open(&bench).await?.exchange(&[b"Q\0\0\0\0"], b'Z').await.is_err());
    wait_until("both have ended", async || bench.relay.open_connections() == 0).await?;
    assert_eq!(text(&bench.client().await?, "1").await?, "1");
    Ok(())
}
