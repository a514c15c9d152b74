//! What a client sends after it has logged in.

use bytes::{BufMut, BytesMut};

use super::frame::{Frame, Malformed, Values, split_text, split_values};
use super::reply::Column;
use super::tag::RequestTag;

/// The server keeps this many bytes of a statement's or portal's name.
pub(crate) const MAX_NAME_LEN: usize = 63;

/// A message, with the fields that the proxy reads. SQL that is too long to gather is `None`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Request<'a> {
    Query(Option<&'a [u8]>),
    Parse {
        name: &'a [u8],
        sql: Option<&'a [u8]>,
    },
    Bind {
        portal: &'a [u8],
        statement: &'a [u8],
    },
    Describe(Target<'a>),
    Execute {
        portal: &'a [u8],
    },
    Close(Target<'a>),
    Sync,
    Flush,
    FunctionCall,
    CopyData,
    /// CopyDone or CopyFail.
    CopyEnd,
    Terminate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Target<'a> {
    Statement(&'a [u8]),
    Portal(&'a [u8]),
}

impl<'a> Request<'a> {
    pub(crate) fn read(frame: &'a Frame) -> Result<Self, Malformed> {
        Self::fields(frame).ok_or_else(|| Malformed::body(frame))
    }

    fn fields(frame: &'a Frame) -> Option<Self> {
        let body = frame.body();
        let sql = |bytes| match split_text(bytes) {
            Some((sql, _)) => Some(Some(sql)),
            None => (!frame.is_whole()).then_some(None),
        };
        let target = || match body.split_first()? {
            (b'S', rest) => Some(Target::Statement(split_name(rest)?.0)),
            (b'P', rest) => Some(Target::Portal(split_name(rest)?.0)),
            _ => None,
        };
        Some(match frame.tag().into() {
            // The server refuses bytes after the text, which rewriting the message would drop.
            RequestTag::Query if split_text(body).is_some_and(|(_, rest)| !rest.is_empty()) => {
                return None;
            }
            RequestTag::Query => Self::Query(sql(body)?.filter(|_| frame.is_whole())),
            RequestTag::Parse => {
                let (name, rest) = split_name(body)?;
                Self::Parse { name, sql: sql(rest)? }
            }
            RequestTag::Bind => {
                let (portal, rest) = split_name(body)?;
                Self::Bind { portal, statement: split_name(rest)?.0 }
            }
            RequestTag::Describe => Self::Describe(target()?),
            RequestTag::Execute => Self::Execute { portal: split_name(body)?.0 },
            RequestTag::Close => Self::Close(target()?),
            RequestTag::Sync if body.is_empty() => Self::Sync,
            RequestTag::Flush if body.is_empty() => Self::Flush,
            RequestTag::FunctionCall => Self::FunctionCall,
            RequestTag::CopyData => Self::CopyData,
            RequestTag::CopyDone | RequestTag::CopyFail => Self::CopyEnd,
            RequestTag::Terminate => Self::Terminate,
            RequestTag::Sync | RequestTag::Flush | RequestTag::Unknown => return None,
        })
    }
}

pub(crate) fn cut_name(name: &[u8]) -> &[u8] {
    &name[..name.len().min(MAX_NAME_LEN)]
}

fn split_name(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    split_text(bytes).map(|(name, rest)| (cut_name(name), rest))
}

/// Whether a Parse leaves each parameter's type open, or makes it some kind of text.
pub(crate) fn has_only_text_parameters(parse: &Frame) -> bool {
    const TEXTS: [u32; 4] = [0, 25, 705, 1043];
    let types = split_text(parse.body()).and_then(|(_, rest)| split_text(rest)?.1.get(2..));
    types.is_some_and(|types| {
        types.as_chunks().0.iter().all(|oid| TEXTS.contains(&u32::from_be_bytes(*oid)))
    })
}

/// Whether a Parse declares no parameter.
pub(crate) fn has_no_types(parse: &Frame) -> bool {
    split_text(parse.body())
        .and_then(|(_, rest)| split_text(rest))
        .is_some_and(|(_, t)| t == [0, 0])
}

/// Whether a Bind has no value, and at most one valid format for values and one for results.
pub(crate) fn binds_nothing(bind: &Frame) -> bool {
    let rest = split_text(bind.body()).and_then(|(_, rest)| split_text(rest));
    let results = match rest.unwrap_or_default().1 {
        [0, 0, 0, 0, results @ ..] | [0, 1, 0, 0 | 1, 0, 0, results @ ..] => results,
        _ => return false,
    };
    matches!(results, [0, 0] | [0, 1, 0, 0 | 1])
}

/// The values in a Bind, if all of them are in sight.
pub(crate) fn bound_values(bind: &Frame) -> Option<Values<'_>> {
    split_bound_values(bind).map(|(values, _)| values)
}

fn split_bound_values(bind: &Frame) -> Option<(Values<'_>, &[u8])> {
    let (formats, rest) = split_text(split_text(bind.body())?.1)?.1.split_first_chunk()?;
    split_values(rest.get(2 * usize::from(u16::from_be_bytes(*formats))..)?)
}

/// Marks the columns that a Bind asks to get in binary. One format stands for all.
pub(crate) fn apply_result_formats(bind: &Frame, columns: &mut [Column]) -> Option<()> {
    let formats = split_bound_values(bind)?.1.get(2..)?.as_chunks().0;
    for (column, format) in columns.iter_mut().zip(formats.iter().cycle()) {
        column.is_binary = *format != [0, 0];
    }
    Some(())
}

/// The same Bind for another statement.
pub(crate) fn bound_to(bind: &Frame, statement: &[u8]) -> Frame {
    let (portal, rest) = split_text(bind.body()).unwrap_or_default();
    let (_, rest) = split_text(rest).unwrap_or_default();
    Frame::new(RequestTag::Bind, &[portal, b"\0", statement, b"\0", rest])
}

/// The messages that run `sql` with these parameters, all as text, and get a ReadyForQuery.
pub fn text_request(sql: &str, parameters: &[&str]) -> Vec<u8> {
    if parameters.is_empty() {
        return query(sql.as_bytes()).bytes().to_vec();
    }
    let mut out = BytesMut::from(parse(b"", sql.as_bytes()).bytes());
    write_bind(&mut out, b"", b"", parameters);
    write_execute(&mut out, b"");
    out.put_slice(sync().bytes());
    out.into()
}

/// Appends a Bind whose values and results are text.
pub(crate) fn write_bind(
    out: &mut BytesMut,
    portal: &[u8],
    name: &[u8],
    values: &[impl AsRef<str>],
) {
    write_message(out, RequestTag::Bind, |out| {
        for part in [portal, b"\0", name, &[0; 3]] {
            out.put_slice(part);
        }
        out.put_u16(u16::try_from(values.len()).unwrap_or(u16::MAX));
        for value in values.iter().map(AsRef::as_ref) {
            out.put_u32(u32::try_from(value.len()).unwrap_or(u32::MAX));
            out.put_slice(value.as_bytes());
        }
        out.put_u16(0);
    });
}

pub(crate) fn write_execute(out: &mut BytesMut, portal: &[u8]) {
    write_message(out, RequestTag::Execute, |out| {
        out.put_slice(portal);
        out.put_slice(&[0; 5]);
    });
}

fn write_message(out: &mut BytesMut, tag: RequestTag, body: impl FnOnce(&mut BytesMut)) {
    out.put_u8(tag.into());
    let start = out.len();
    out.put_u32(0);
    body(out);
    let length = u32::try_from(out.len() - start).unwrap_or(u32::MAX);
    out[start..start + 4].copy_from_slice(&length.to_be_bytes());
}

pub(crate) fn query(sql: &[u8]) -> Frame {
    Frame::new(RequestTag::Query, &[sql, b"\0"])
}

pub(crate) fn parse(name: &[u8], sql: &[u8]) -> Frame {
    typed_parse(name, sql, &[0; 2])
}

/// `types` is a count and that many OIDs, as in a ParameterDescription.
pub(crate) fn typed_parse(name: &[u8], sql: &[u8], types: &[u8]) -> Frame {
    Frame::new(RequestTag::Parse, &[name, b"\0", sql, b"\0", types])
}

/// Binds a statement without parameters to a portal of the same name.
pub(crate) fn bind(name: &[u8]) -> Frame {
    Frame::new(RequestTag::Bind, &[name, b"\0", name, b"\0", &[0; 6]])
}

pub(crate) fn describe_statement(name: &[u8]) -> Frame {
    Frame::new(RequestTag::Describe, &[b"S", name, b"\0"])
}

pub(crate) fn execute(portal: &[u8]) -> Frame {
    Frame::new(RequestTag::Execute, &[portal, b"\0", &[0; 4]])
}

pub(crate) fn close(target: Target<'_>) -> Frame {
    match target {
        Target::Statement(name) => Frame::new(RequestTag::Close, &[b"S", name, b"\0"]),
        Target::Portal(name) => Frame::new(RequestTag::Close, &[b"P", name, b"\0"]),
    }
}

pub(crate) fn sync() -> Frame {
    Frame::constant(b"S\0\0\0\x04")
}

pub(crate) fn flush() -> Frame {
    Frame::constant(b"H\0\0\0\x04")
}

pub(crate) fn copy_fail() -> Frame {
    Frame::new(RequestTag::CopyFail, &[b"pgretry gave up a replay\0"])
}
