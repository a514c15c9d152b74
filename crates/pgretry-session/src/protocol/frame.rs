//! Cuts a stream of bytes into messages, in bounded memory.

use std::fmt;

use bytes::{BufMut, Bytes, BytesMut};

use super::tag::{ReplyTag, RequestTag};

/// The type byte and the length.
const HEADER: usize = 5;

/// The measure for how much is held back, or let pile up, before the other side must catch up.
pub(crate) const SMALL_BUFFER: usize = 64 << 10;

/// A session that waits for its client keeps no empty buffer of this size, since thousands may wait.
const KEPT_WHILE_IDLE: usize = 2 << 10;

/// PostgreSQL's own limits on a message's length.
const MAX_LEN: usize = (1 << 30) - 1;
const MAX_LEN_WITHOUT_DATA: usize = 10_000;

/// How much of a message is gathered before the rest of it streams.
const GATHERED_SQL: usize = 8 << 20;
const GATHERED_REQUEST: usize = 1 << 20;
const GATHERED_REPLY: usize = 256 << 10;

/// Bytes that are not the protocol. Nothing after them can be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Malformed(pub(super) String);

impl Malformed {
    pub(crate) fn body(frame: &Frame) -> Self {
        Self(format!("a malformed message of type '{}'", frame.tag().escape_ascii()))
    }

    pub(crate) fn unasked(frame: &Frame) -> Self {
        Self(format!("a message '{}' that answers no request", frame.tag().escape_ascii()))
    }

    pub(crate) fn during_copy(frame: &Frame) -> Self {
        Self(format!("a message '{}' during COPY", frame.tag().escape_ascii()))
    }
}

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Malformed {}

/// Who writes a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    /// A client that has logged in.
    Client,
    /// A server.
    Server,
}

impl Sender {
    /// How much of this type of message is gathered, and how long it may be.
    fn sizes(self, tag: u8) -> Option<(usize, usize)> {
        match self {
            Self::Client => match RequestTag::from(tag) {
                RequestTag::Query | RequestTag::Parse => Some((GATHERED_SQL, MAX_LEN)),
                RequestTag::Bind | RequestTag::FunctionCall | RequestTag::CopyData => {
                    Some((GATHERED_REQUEST, MAX_LEN))
                }
                RequestTag::Unknown => None,
                _ => Some((GATHERED_REQUEST, MAX_LEN_WITHOUT_DATA)),
            },
            Self::Server => match ReplyTag::from(tag) {
                ReplyTag::DataRow
                | ReplyTag::ErrorResponse
                | ReplyTag::NoticeResponse
                | ReplyTag::ParameterStatus
                | ReplyTag::RowDescription
                | ReplyTag::FunctionCallResponse
                | ReplyTag::CopyData => Some((GATHERED_REPLY, i32::MAX as usize)),
                ReplyTag::Unknown => None,
                _ => Some((GATHERED_REQUEST, GATHERED_REQUEST - 1)),
            },
        }
    }
}

/// A message, or the start of a long one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    bytes: Bytes,
    missing: usize,
}

impl Frame {
    /// A whole message whose body is these parts.
    pub fn new(tag: impl Into<u8>, parts: &[&[u8]]) -> Self {
        let length = parts.iter().map(|part| part.len()).sum::<usize>() + 4;
        let mut bytes = BytesMut::with_capacity(length + 1);
        bytes.put_u8(tag.into());
        bytes.put_u32(u32::try_from(length).unwrap_or(u32::MAX));
        for part in parts {
            bytes.put_slice(part);
        }
        Self { bytes: bytes.freeze(), missing: 0 }
    }

    /// A whole message, as it travels.
    pub(super) fn constant(bytes: &'static [u8]) -> Self {
        Self { bytes: Bytes::from_static(bytes), missing: 0 }
    }

    /// The type byte.
    pub fn tag(&self) -> u8 {
        self.bytes[0]
    }

    /// Whether it has this type.
    pub fn is(&self, tag: impl Into<u8>) -> bool {
        self.tag() == tag.into()
    }

    /// What follows the length.
    pub fn body(&self) -> &[u8] {
        &self.bytes[HEADER..]
    }

    /// The bytes as they travel.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Whether no [`Piece::More`] follows.
    pub fn is_whole(&self) -> bool {
        self.missing == 0
    }

    /// A copy that does not keep the buffer alive into which it was read.
    pub(crate) fn detached(&self) -> Self {
        Self { bytes: Bytes::copy_from_slice(&self.bytes), missing: self.missing }
    }
}

/// The next part of a stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    /// A new message.
    Start(Frame),
    /// More of a long one.
    More(Bytes),
}

/// The messages of one stream. How the bytes were split on arrival changes no [`Frame`].
#[derive(Debug)]
pub struct Framer {
    sender: Sender,
    buffer: BytesMut,
    missing: usize,
}

impl Framer {
    /// Starts at a message's first byte.
    pub fn new(sender: Sender) -> Self {
        Self { sender, buffer: BytesMut::new(), missing: 0 }
    }

    /// Adds bytes that have arrived.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// The bytes that have not been taken.
    pub fn unread(&self) -> &[u8] {
        &self.buffer
    }

    /// Whether a long message has begun and not ended.
    pub fn is_inside_message(&self) -> bool {
        self.missing > 0
    }

    /// The next piece, if enough of it has arrived.
    ///
    /// # Errors
    ///
    /// An unknown type of message, or a length that PostgreSQL would refuse.
    pub fn take(&mut self) -> Result<Option<Piece>, Malformed> {
        if self.is_inside_message() {
            let length = self.missing.min(self.buffer.len());
            self.missing -= length;
            return Ok((length > 0).then(|| Piece::More(self.split(length))));
        }
        let Some(&[tag, a, b, c, d]) = self.buffer.first_chunk() else {
            return Ok(None);
        };
        let name = || tag.escape_ascii();
        let Some((gathered, max_len)) = self.sender.sizes(tag) else {
            return Err(Malformed(format!("a message of the unknown type '{}'", name())));
        };
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        if !(4..=max_len).contains(&length) {
            return Err(Malformed(format!(
                "a message of type '{}' with a length of {length}, where 4 to {max_len} is allowed",
                name()
            )));
        }
        let head = gathered.min(length + 1);
        if self.buffer.len() < head {
            return Ok(None);
        }
        self.missing = length + 1 - head;
        Ok(Some(Piece::Start(Frame { bytes: self.split(head), missing: self.missing })))
    }

    fn split(&mut self, length: usize) -> Bytes {
        self.buffer.split_to(length).freeze()
    }

    pub(crate) fn shrink(&mut self) {
        shrink_if_empty(&mut self.buffer);
    }
}

pub(crate) fn shrink_if_empty(buffer: &mut BytesMut) {
    // Reclaiming succeeds only if the allocation has grown to this size.
    if buffer.is_empty() && buffer.try_reclaim(KEPT_WHILE_IDLE) {
        *buffer = BytesMut::new();
    }
}

/// The text up to the first zero byte, and what follows that byte.
pub(crate) fn split_text(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = bytes.iter().position(|byte| *byte == 0)?;
    Some((&bytes[..end], &bytes[end + 1..]))
}

/// A value after its length, or `None` for NULL, and what follows it.
pub(crate) fn split_value(bytes: &[u8]) -> Option<(Option<&[u8]>, &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    let length = usize::try_from(i32::from_be_bytes(*length)).ok();
    let (value, rest) = rest.split_at_checked(length.unwrap_or(0))?;
    Some((length.map(|_| value), rest))
}

pub(crate) type Values<'a> = Vec<Option<&'a [u8]>>;

/// The values after their count, and what follows them.
pub(crate) fn split_values(bytes: &[u8]) -> Option<(Values<'_>, &[u8])> {
    let (count, mut rest) = bytes.split_first_chunk()?;
    let next = |_| {
        let (value, after) = split_value(rest)?;
        rest = after;
        Some(value)
    };
    Some(((0..u16::from_be_bytes(*count)).map(next).collect::<Option<_>>()?, rest))
}
