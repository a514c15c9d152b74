//! A query of the proxy's own on the session's connection, between transactions.

use super::{Backend, BackendState, Batch, Owner};
use crate::protocol::frame::Frame;
use crate::protocol::reply::{self, TxStatus};
use crate::protocol::request;
use crate::protocol::tag::ReplyTag;

/// A longer row counts as no answer.
const MAX_ROW_LEN: usize = 64 << 20;

/// What has come of the answer.
#[derive(Default)]
pub(super) struct Reply {
    /// The body of the latest row.
    row: Vec<u8>,
    has_failed: bool,
}

impl Reply {
    pub(super) fn on_row(&mut self, row: &Frame) {
        self.row = row.body().to_vec();
    }

    pub(super) fn on_error(&mut self) {
        self.has_failed = true;
    }
}

impl Backend {
    /// Whether it is outside any transaction, and owes nothing.
    pub(crate) fn can_ask(&self) -> bool {
        (self.is_synced() || self.is_clean())
            && self.conn.queue.is_empty()
            && self.conn.batch == Batch::Empty
            && self.conn.status == TxStatus::Idle
    }

    /// The client's requests wait until it is answered.
    pub(crate) fn ask(&mut self, sql: &str) {
        debug_assert!(self.can_ask());
        let before = Box::new(std::mem::replace(&mut self.state, BackendState::Synced));
        if let BackendState::Synced = *before {
            // A Query would destroy the client's unnamed statement.
            self.run_own(&Owner::Question, sql.as_bytes());
            self.send_for(Owner::Question, &request::sync());
        } else {
            self.send_for(Owner::Question, &request::query(sql.as_bytes()));
        }
        self.enter(BackendState::Asking { before, reply: Reply::default() }, None);
    }

    pub(crate) fn is_asking(&self) -> bool {
        matches!(self.state, BackendState::Asking { .. })
    }

    /// More of a long row of the answer.
    pub(crate) fn gather(&mut self, bytes: &[u8]) {
        if let BackendState::Asking { reply, .. } = &mut self.state {
            reply.has_failed |= reply.row.len() + bytes.len() > MAX_ROW_LEN;
            if !reply.has_failed {
                reply.row.extend_from_slice(bytes);
            }
        }
    }

    /// Once the server has answered: the first column of its last row, unless the query failed.
    pub(crate) fn take_answer(&mut self) -> Option<Option<String>> {
        if !self.is_asking() || !self.conn.queue.is_empty() {
            return None;
        }
        let BackendState::Asking { before, reply } = self.enter(BackendState::Synced, None) else {
            return None;
        };
        self.enter(*before, None);
        let row = (!reply.has_failed).then(|| Frame::new(ReplyTag::DataRow, &[&reply.row]));
        Some(row.as_ref().and_then(reply::first_column))
    }
}
