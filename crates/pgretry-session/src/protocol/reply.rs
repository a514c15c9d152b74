//! What a server sends.

use pgretry_core::ServerError;
use pgretry_core::sqlstate::{CONNECTION_FAILURE, PROTOCOL_VIOLATION, QUERY_CANCELED};

use super::frame::{Frame, Malformed, split_text, split_value, split_values};
use super::tag::ReplyTag;

pub(crate) const PARSE_COMPLETE: &[u8] = b"1\0\0\0\x04";
pub(crate) const BIND_COMPLETE: &[u8] = b"2\0\0\0\x04";
pub(crate) const CLOSE_COMPLETE: &[u8] = b"3\0\0\0\x04";
pub(crate) const NO_DATA: &[u8] = b"n\0\0\0\x04";

/// The transaction status of ReadyForQuery.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum TxStatus {
    #[default]
    Idle,
    Open,
    Failed,
}

impl TxStatus {
    pub(crate) fn read(frame: &Frame) -> Option<Self> {
        match frame.body() {
            b"I" => Some(Self::Idle),
            b"T" => Some(Self::Open),
            b"E" => Some(Self::Failed),
            _ => None,
        }
    }

    pub(crate) fn ready_for_query(self) -> &'static [u8] {
        match self {
            Self::Idle => b"Z\0\0\0\x05I",
            Self::Open => b"Z\0\0\0\x05T",
            Self::Failed => b"Z\0\0\0\x05E",
        }
    }

    pub(crate) fn after_error(self) -> Self {
        if self == Self::Idle { Self::Idle } else { Self::Failed }
    }
}

/// Whether an error ends a request or the session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    /// The session goes on.
    Error,
    /// The connection is closed next.
    Fatal,
}

/// An ErrorResponse of the proxy's own. Its message starts with "pgretry: ".
pub fn own_error(severity: Severity, code: &str, message: &str, detail: Option<&str>) -> Frame {
    let message = format!("pgretry: {message}");
    let error = ServerError::new(code, message).with_detail(detail);
    write_error(&error.with_fatal(severity == Severity::Fatal))
}

/// What the client gets for a request that it has cancelled.
pub(crate) fn cancelled() -> Frame {
    own_error(Severity::Error, QUERY_CANCELED, "canceling statement due to user request", None)
}

/// What ends a session that cannot go on. `why` is a clause.
pub(crate) fn connection_lost(why: &str) -> Frame {
    let message = format!("the connection to the server was lost, and {why}");
    own_error(Severity::Fatal, CONNECTION_FAILURE, &message, None)
}

/// What ends a session in which `sender` has broken the protocol.
pub(crate) fn protocol_violation(sender: &str, what: &Malformed) -> Frame {
    own_error(Severity::Fatal, PROTOCOL_VIOLATION, &format!("the {sender} sent {what}"), None)
}

/// An ErrorResponse.
pub fn write_error(error: &ServerError) -> Frame {
    let severity = if error.is_fatal() { "FATAL" } else { "ERROR" };
    let fields = [
        (b'S', Some(severity)),
        (b'V', Some(severity)),
        (b'C', Some(error.sqlstate())),
        (b'M', Some(error.message())),
        (b'D', error.detail()),
        (b'W', error.context()),
    ];
    let mut body = Vec::new();
    for (tag, text) in fields.into_iter().filter_map(|(tag, text)| Some((tag, text?))) {
        body.push(tag);
        body.extend(text.bytes().filter(|byte| *byte != 0));
        body.push(0);
    }
    Frame::new(ReplyTag::ErrorResponse, &[&body, b"\0"])
}

/// Reads an ErrorResponse, or the start of a long one.
pub fn read_error(frame: &Frame) -> ServerError {
    let field = |tag: u8| {
        let mut fields = frame.body().split(|byte| *byte == 0);
        fields.find_map(|field| field.strip_prefix(&[tag])).map(String::from_utf8_lossy)
    };
    // Only V is never translated, and some poolers leave it out.
    let severity = field(b'V').or_else(|| field(b'S'));
    ServerError::new(field(b'C').unwrap_or_default(), field(b'M').unwrap_or_default())
        .with_detail(field(b'D').as_deref())
        .with_context(field(b'W').as_deref())
        .with_fatal(matches!(severity.as_deref(), Some("FATAL" | "PANIC")))
}

/// Whether a NoticeResponse announces the end of the connection, as the warning before a crash does.
pub(crate) fn is_about_shutdown(notice: &Frame) -> bool {
    notice.body().split(|byte| *byte == 0).any(|field| field.starts_with(b"C57P"))
}

/// The first column of a DataRow, unless it is NULL.
pub fn first_column(frame: &Frame) -> Option<String> {
    let text = split_value(frame.body().get(2..)?)?.0?;
    Some(String::from_utf8_lossy(text).into_owned())
}

/// The columns of a whole DataRow.
pub(crate) fn values(row: &Frame) -> Option<Vec<Option<&[u8]>>> {
    split_values(row.body()).map(|(values, _)| values)
}

/// A column of a result.
#[derive(Clone, Debug)]
pub(crate) struct Column {
    /// The table that it is from, or 0, and its number there.
    pub(crate) table: u32,
    pub(crate) number: i16,
    pub(crate) type_oid: u32,
    pub(crate) is_binary: bool,
}

/// Each column's name in a RowDescription, and the fields that follow it.
pub(crate) fn fields(description: &Frame) -> impl Iterator<Item = (&[u8], &[u8; 18])> {
    let mut rest = description.body().get(2..).unwrap_or_default();
    std::iter::from_fn(move || {
        let (name, after) = split_text(rest)?;
        let (fields, after) = after.split_first_chunk()?;
        rest = after;
        Some((name, fields))
    })
}

pub(crate) fn columns(description: &Frame) -> impl Iterator<Item = Column> {
    fields(description).map(|(_, &[a, b, c, d, e, f, g, h, i, j, .., format])| Column {
        table: u32::from_be_bytes([a, b, c, d]),
        number: i16::from_be_bytes([e, f]),
        type_oid: u32::from_be_bytes([g, h, i, j]),
        is_binary: format != 0,
    })
}

/// The name and value in a ParameterStatus.
pub(crate) fn parameter(frame: &Frame) -> Option<(&[u8], &[u8])> {
    let (name, rest) = split_text(frame.body())?;
    Some((name, split_text(rest)?.0))
}

pub(crate) fn command_complete(tag: &str) -> Frame {
    Frame::new(ReplyTag::CommandComplete, &[tag.as_bytes(), b"\0"])
}

/// The text of a CommandComplete.
pub(crate) fn command_tag(complete: &Frame) -> &[u8] {
    complete.body().strip_suffix(b"\0").unwrap_or_default()
}
