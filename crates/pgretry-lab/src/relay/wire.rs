//! The framing of PostgreSQL's messages.

use bytes::{BufMut, BytesMut};

/// PostgreSQL's own limit.
const MAX_MESSAGE: usize = 1 << 30;
pub(super) const HEADER: usize = 5;

/// The connection is over: a side closed it or broke the protocol, or a fault ended it.
pub(super) struct Ended;

/// The tag and body of the first message in `bytes`, once it is whole.
pub(super) fn peek(bytes: &[u8]) -> Result<Option<(u8, &[u8])>, Ended> {
    let Some((&[tag, a, b, c, d], rest)) = bytes.split_first_chunk() else { return Ok(None) };
    let length = u32::from_be_bytes([a, b, c, d]) as usize;
    if !(4..=MAX_MESSAGE).contains(&length) {
        return Err(Ended);
    }
    Ok(rest.get(..length - 4).map(|body| (tag, body)))
}

pub(super) fn message(tag: u8, parts: &[&[u8]]) -> BytesMut {
    let length = 4 + parts.iter().map(|part| part.len()).sum::<usize>();
    let mut message = BytesMut::with_capacity(1 + length);
    message.put_u8(tag);
    message.put_u32(length as u32);
    parts.iter().for_each(|part| message.put_slice(part));
    message
}

pub(super) fn query(sql: &str) -> BytesMut {
    message(b'Q', &[sql.as_bytes(), b"\0"])
}

/// The first two NUL-terminated strings of a body.
pub(super) fn strings(body: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = body.split(|&byte| byte == 0);
    (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
}
