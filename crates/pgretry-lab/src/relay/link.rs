//! Moving bytes on two sockets at once, so that neither direction can block the other.

use std::time::Duration;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};

/// With this much unsent to one side, the other is not read.
const BACKLOG: usize = 256 * 1024;
/// How long a side that does not read may put off the end of its connection.
const LINGER: Duration = Duration::from_secs(30);

pub(super) struct Side {
    reader: OwnedReadHalf,
    writer: OwnedWriteHalf,
    pub(super) input: BytesMut,
    output: BytesMut,
    /// Nothing more will be read.
    pub(super) closed: bool,
}

impl Side {
    pub(super) fn new(stream: TcpStream) -> Self {
        let _ = stream.set_nodelay(true);
        let (reader, writer) = stream.into_split();
        Self { reader, writer, input: BytesMut::new(), output: BytesMut::new(), closed: false }
    }

    /// Queues bytes. Neighbours from one read are joined again without a copy.
    pub(super) fn send(&mut self, bytes: BytesMut) {
        self.output.unsplit(bytes);
    }

    /// Sends what is queued and then the end of the stream.
    pub(super) async fn close(&mut self) {
        let _ = tokio::time::timeout(LINGER, self.writer.write_all_buf(&mut self.output)).await;
        self.output.clear();
        let _ = self.writer.shutdown().await;
        self.closed = true;
    }

    /// Closes, and waits until the peer has closed too.
    pub(super) async fn close_and_wait(&mut self) {
        self.close().await;
        let mut sink = tokio::io::sink();
        let _ = tokio::time::timeout(LINGER, tokio::io::copy(&mut self.reader, &mut sink)).await;
    }

    /// Writes some of the queue or, if `read`, reads some input. It may be cancelled.
    pub(super) async fn step(&mut self, read: bool) {
        if self.input.capacity() - self.input.len() < 4096 {
            self.input.reserve(32 * 1024);
        }
        tokio::select! {
            biased;
            written = self.writer.write(&self.output), if !self.output.is_empty() => {
                // After a failure the peer's last words can still be read.
                self.output.advance(written.unwrap_or(self.output.len()));
                if self.output.is_empty() {
                    // Gives the other side's input its buffer back.
                    self.output = BytesMut::new();
                }
            }
            count = self.reader.read_buf(&mut self.input), if read && !self.closed => {
                self.closed = !matches!(count, Ok(1..));
            }
            else => std::future::pending().await,
        }
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.output.is_empty()
    }
}

/// One step on whichever side is ready. The client goes first, so that what it has pipelined is
/// seen before the answer to what it sent earlier.
pub(super) async fn step(client: &mut Side, server: &mut Side, read_client: bool) {
    let read_client = read_client && server.output.len() < BACKLOG;
    let read_server = client.output.len() < BACKLOG;
    tokio::select! {
        biased;
        () = client.step(read_client) => {}
        () = server.step(read_server) => {}
    }
}

/// Sleeps more exactly than tokio's timer, which rounds up to a millisecond or two.
pub(super) async fn pause(time: Duration) {
    let start = std::time::Instant::now();
    if let Some(coarse) = time.checked_sub(Duration::from_millis(2)) {
        tokio::time::sleep(coarse).await;
    }
    let rest = move || std::thread::sleep(time.saturating_sub(start.elapsed()));
    let _ = tokio::task::spawn_blocking(rest).await;
}
