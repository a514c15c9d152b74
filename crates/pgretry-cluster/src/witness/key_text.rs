//! Keys, scopes and results in parameters and replies.
//!
//! The drivers speak UTF-8, whatever `client_encoding` a session has been given. On PostgreSQL
//! these texts therefore travel as hexadecimal digits, so that every
//! statement and connection means the same row.

use std::borrow::Cow;
use std::fmt;

use pgretry_core::Engine;

use crate::error::Fault;

/// A parameter. It displays as the expression that stands for its text.
pub(super) struct Bound<'a> {
    number: u8,
    pub(super) value: Cow<'a, str>,
}

impl<'a> Bound<'a> {
    pub(super) fn new(number: u8, text: &'a str, engine: Engine) -> Self {
        // ASCII means the same in every encoding.
        let is_plain = text.is_ascii() || !engine.capabilities().is_postgres_server;
        Self { number, value: if is_plain { text.into() } else { hex::encode(text).into() } }
    }
}

impl fmt::Display for Bound<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let number = self.number;
        match self.value {
            Cow::Borrowed(_) => write!(f, "${number}"),
            // It would have the collation of the encoding's name, which the index cannot serve.
            Cow::Owned(_) => {
                write!(
                    f,
                    "pg_catalog.convert_from(pg_catalog.decode(${number}, 'hex'), 'UTF8') \
                     COLLATE pg_catalog.\"default\""
                )
            }
        }
    }
}

/// An expression for a column, as [`decode`] reads it. It needs a secure `search_path`.
pub(super) fn encode_sql(column: &str, engine: Engine) -> String {
    if engine.capabilities().is_postgres_server {
        format!("encode(convert_to({column}, 'UTF8'), 'hex')")
    } else {
        column.to_owned()
    }
}

pub(super) fn decode(reply: &str, engine: Engine) -> Result<String, Fault> {
    if !engine.capabilities().is_postgres_server {
        return Ok(reply.to_owned());
    }
    let text = hex::decode(reply).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    text.ok_or_else(|| Fault::odd_reply("a key"))
}
