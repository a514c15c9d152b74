//! A connection of either side, with or without TLS.

use std::cell::RefCell;
use std::future::{pending, poll_fn};
use std::io;
use std::pin::Pin;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll};

use futures_util::FutureExt;
use pgretry_cluster::plumbing::lock;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf, empty, join, split};
use tokio::task::coop::unconstrained;

const READ_SIZE: usize = 32 << 10;

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// One task can read and write it at once.
pub(crate) struct Stream(Mutex<Pin<Box<dyn Io>>>);

impl Stream {
    pub(crate) fn new(io: impl Io + 'static) -> Self {
        Self(Mutex::new(Box::pin(io)))
    }

    /// For the usual methods, where one thing happens at a time.
    pub(crate) fn io(&mut self) -> &mut Pin<Box<dyn Io>> {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn into_io(mut self) -> Pin<Box<dyn Io>> {
        self.take_io()
    }

    fn take_io(&mut self) -> Pin<Box<dyn Io>> {
        std::mem::replace(self.io(), Box::pin(empty()))
    }

    /// A peer that hangs up without ending its TLS session has closed like any other.
    pub(crate) fn poll_read(
        &self,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let mut buffer = ReadBuf::new(buffer);
        lock(&self.0).as_mut().poll_read(cx, &mut buffer).map(|read| match read {
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
            _ => Ok(buffer.filled().len()),
        })
    }

    pub(crate) async fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        poll_fn(|cx| self.poll_read(cx, buffer)).await
    }

    /// Lends what has come, which is nothing if the peer has closed. The buffer is the thread's, so
    /// that a connection that waits holds none.
    pub(crate) fn poll_lend(
        &self,
        cx: &mut Context<'_>,
        take: impl FnOnce(&[u8]),
    ) -> Poll<io::Result<()>> {
        thread_local!(static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; READ_SIZE]));
        BUFFER.with_borrow_mut(|buffer| {
            self.poll_read(cx, buffer).map_ok(|length| take(&buffer[..length]))
        })
    }

    /// Returns once the peer has hung up. If it sends more first, that is kept, and this never returns.
    pub(crate) async fn hung_up(&mut self) {
        let mut early = [0];
        if self.read(&mut early).await.is_ok_and(|count| count > 0) {
            let (rest, writer) = split(self.take_io());
            *self.io() = Box::pin(join(io::Cursor::new(early).chain(rest), writer));
            pending().await
        }
    }

    /// Writes some of `bytes`. Given none, it sends what TLS still holds, and is never ready.
    pub(crate) fn poll_write(&self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let mut io = lock(&self.0);
        if bytes.is_empty() {
            // A read finds the same failure.
            drop(io.as_mut().poll_flush(cx));
            return Poll::Pending;
        }
        io.as_mut().poll_write(cx, bytes)
    }

    async fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        poll_fn(|cx| self.poll_write(cx, bytes)).await
    }

    pub(crate) fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        let written = unconstrained(self.write(bytes)).now_or_never();
        written.unwrap_or_else(|| Err(io::ErrorKind::WouldBlock.into()))
    }

    pub(crate) async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match self.write(bytes).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => bytes = &bytes[written..],
            }
        }
        self.flush().await
    }

    async fn flush(&self) -> io::Result<()> {
        poll_fn(|cx| lock(&self.0).as_mut().poll_flush(cx)).await
    }
}

/// Sends TLS's close_notify if that takes no waiting. Without it, the peer reports an unexpected EOF.
impl Drop for Stream {
    fn drop(&mut self) {
        drop(unconstrained(self.io().shutdown()).now_or_never());
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{BufWriter, duplex};

    use super::*;

    #[tokio::test]
    async fn watching_for_a_hang_up_loses_no_byte() {
        let (ours, mut theirs) = duplex(64);
        let mut stream = Stream::new(ours);
        let mut heard = String::new();
        theirs.write_all(b"early").await.unwrap();
        drop(theirs);
        assert!(stream.hung_up().now_or_never().is_none());
        stream.io().read_to_string(&mut heard).await.unwrap();
        assert_eq!((heard.as_str(), stream.hung_up().now_or_never()), ("early", Some(())));
    }

    #[tokio::test]
    async fn a_write_of_nothing_sends_what_was_held_back() {
        let (ours, mut theirs) = duplex(64);
        let stream = Stream::new(BufWriter::new(ours));
        assert_eq!(stream.write(b"x").await.unwrap(), 1);
        assert!(stream.write(b"").now_or_never().is_none());
        assert_eq!(theirs.read_u8().now_or_never().unwrap().unwrap(), b'x');
    }
}
