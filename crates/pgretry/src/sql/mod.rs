//! The little that pgretry needs of any connection: send text, read a row, see an error.

#![allow(unused_imports, reason = "some of these serve only one driver")]

mod begin;
mod connection;
mod guard;
mod locals;
mod prelude;
mod search_path;
mod text;

pub(crate) use begin::Begin;
pub(crate) use connection::{Session, Source, Sql, Step, Usage};
pub(crate) use guard::{GUARD, Guard, RELEASED_GUARD, TRANSACTION_ENDED};
pub(crate) use locals::{add_locals, blame_locals};
pub(crate) use prelude::Prelude;
pub(crate) use search_path::{CLOCK, EQ, LT, NE, SECURE_PATH};
pub(crate) use text::{host_and_port, json, literal};
