//! The rows with generated keys that a transaction's client has been shown.

use std::collections::BTreeMap;

use crate::generated::catalog::Table;
use crate::generated::refusal::KeyRefusal;
use crate::protocol::frame::Frame;
use crate::protocol::reply::{self, Column};

/// By the number, within the transaction, of the Query or Bind that made them.
#[derive(Default)]
pub(super) struct ShownKeys {
    pub(super) results: BTreeMap<usize, Shown>,
    /// The server has refused the proxy's questions, so replays go on without them.
    pub(super) is_catalog_closed: bool,
    /// A replay has taken their values from `currval` and `lastval`.
    pub(super) has_discarded_sequences: bool,
}

pub(super) struct Shown {
    /// `None` if there was no room for one of them.
    pub(super) rows: Option<Vec<Frame>>,
    /// How many bytes of the transaction's replies came before the first.
    pub(super) offset: u64,
    /// The session's `server_changes` at the time.
    pub(super) server_changes: u32,
    /// An earlier attempt got them, so this one only repeats them.
    pub(super) is_repeated: bool,
}

impl ShownKeys {
    /// Starts a replay for a client that has `given` bytes of replies. What it never saw may change.
    pub(super) fn rewind(&mut self, given: u64) {
        self.results.retain(|_, shown| shown.offset < given);
        self.results.values_mut().for_each(|shown| shown.is_repeated = true);
    }
}

/// What one replay has learnt.
#[derive(Default)]
pub(super) struct Keeping {
    pub(super) tables: BTreeMap<u32, Table>,
    /// What to blame if the replies up to the next ReadyForQuery differ, and on which table.
    pub(super) suspect: Option<(KeyRefusal, Vec<u8>)>,
}

/// The server's answers about the statement that is next.
#[derive(Default)]
pub(super) struct Inquiry {
    /// The body of ParameterDescription.
    pub(super) parameter_types: Vec<u8>,
    pub(super) columns: Vec<Column>,
    /// `None` until the catalog has been asked.
    pub(super) table: Option<Table>,
}

impl Inquiry {
    pub(super) fn take(&mut self, answer: &Frame) {
        match (answer.tag(), &mut self.table) {
            (b't', _) => self.parameter_types = answer.body().to_vec(),
            (b'T', _) => self.columns = reply::columns(answer).collect(),
            (b'D', Some(table)) => drop(table.add(answer)),
            _ => {}
        }
    }

    /// In RETURNING, only the columns of the INSERT's own table say where they are from.
    pub(super) fn table_oid(&self) -> u32 {
        self.columns.iter().map(|column| column.table).find(|oid| *oid != 0).unwrap_or(0)
    }
}
