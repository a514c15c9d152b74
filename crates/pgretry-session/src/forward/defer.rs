//! Answering BEGIN and its like at once, which saves the client a round trip.

use std::time::Duration;

use pgretry_sql::{Control, Edit, StatementInfo};

use super::{Abort, Forwarder};
use crate::action::Actions;
use crate::backend::{Expected, Owner};
use crate::protocol::frame::Frame;
use crate::protocol::reply::{self, TxStatus};
use crate::protocol::request::{self, MAX_NAME_LEN, Request, Target};
use crate::protocol::tag::RequestTag;
use crate::state::Change;

/// How long a statement waits for the next request. Until then the transaction has not started.
const DELAY: Duration = Duration::from_millis(2);
const MAX_DEFERRED_MESSAGES: usize = 64;
const MAX_SQL_LEN: usize = 256;

impl Forwarder<'_> {
    /// The command tag of a statement that cannot fail here, once its form has succeeded.
    pub(super) fn sure_tag(
        &self,
        info: &StatementInfo,
        status: TxStatus,
        sql: &[u8],
    ) -> Option<&'static str> {
        match (info.control, &info.edit, status) {
            // After other work, an isolation level would be refused.
            (Control::Begin, _, TxStatus::Idle) if self.execution.effects().all().is_empty() => {
                match sql.first()?.to_ascii_uppercase() {
                    b'B' => Some("BEGIN"),
                    b'S' => Some("START TRANSACTION"),
                    _ => None,
                }
            }
            // A longer name gets a notice.
            (_, Some(Edit::Savepoint(name)), TxStatus::Open) if name.len() + 4 < MAX_NAME_LEN => {
                Some("SAVEPOINT")
            }
            (_, Some(Edit::Release(name)), TxStatus::Open)
                if self.execution.has_savepoint_named(name) =>
            {
                Some("RELEASE")
            }
            (_, Some(Edit::Deallocate(name)), TxStatus::Open)
                if self.state.statement(name).is_some() =>
            {
                Some("DEALLOCATE")
            }
            _ => None,
        }
    }

    /// A pooler may run a request although it has failed the one before.
    fn may_defer(&mut self, sql: &[u8]) -> bool {
        let backend = &self.backend;
        let server = backend.server();
        if server.is_pooled || !self.can().is_postgres_server || sql.len() > MAX_SQL_LEN {
            return false;
        }
        if !backend.has_run_form(form(sql)) {
            self.trying_form = Some(form(sql).collect());
            return false;
        }
        !self.next.is_recovering
            && !backend.has_missing()
            && backend.queue().len() < MAX_DEFERRED_MESSAGES
            && !self.execution.is_unprotected()
    }

    /// Takes a Query of one statement that has this sure `tag`, and returns whether it was deferred.
    pub(super) fn defer_query(
        &mut self,
        sql: &[u8],
        tag: &str,
        expected: &Expected,
        actions: &mut Actions,
    ) -> Result<bool, Abort> {
        if !self.may_defer(sql) {
            return Ok(false);
        }
        self.requests.take();
        self.backend.run_for_query(&Owner::Deferred, sql);
        self.answer_early(&[], expected.changes().cloned().collect(), tag, actions)
    }

    /// The same for the Sync behind a statement's Execute.
    pub(super) fn defer_batch(&mut self, tag: &str, actions: &mut Actions) -> Result<bool, Abort> {
        let Some(batch) = self.batch_of_one_statement() else { return Ok(false) };
        let statement = self.portals.get(b"").and_then(|portal| portal.statement()).cloned();
        if !statement.as_ref().and_then(|it| it.sql()).is_some_and(|sql| self.may_defer(sql)) {
            return Ok(false);
        }
        let changes =
            self.backend.queue().of_client().flat_map(Expected::changes).cloned().collect();
        self.requests.take();
        self.answer_early(&batch, changes, tag, actions)
    }

    /// The replies before the CommandComplete, if the server owes those of one plain statement, and
    /// nothing else: an unnamed Parse or none, Bind, perhaps Describe, and Execute.
    fn batch_of_one_statement(&self) -> Option<Vec<&'static [u8]>> {
        let recorded = self.requests.recorded();
        let start = recorded.iter().rposition(|frame| RequestTag::from(frame.tag()).gets_ready());
        let batch = &recorded[start.map_or(0, |ended| ended + 1)..];
        let (_, steps) = batch.split_last().filter(|(last, _)| last.is(RequestTag::Execute))?;
        let mut replies = Vec::with_capacity(3);
        for frame in steps {
            replies.push(match (Request::read(frame).ok()?, replies.last().copied()) {
                (Request::Parse { name: [], .. }, None) if request::has_no_types(frame) => {
                    reply::PARSE_COMPLETE
                }
                (Request::Bind { portal: [], .. }, None | Some(reply::PARSE_COMPLETE))
                    if request::binds_nothing(frame) =>
                {
                    reply::BIND_COMPLETE
                }
                (Request::Describe(Target::Portal([])), Some(reply::BIND_COMPLETE)) => {
                    reply::NO_DATA
                }
                _ => return None,
            });
        }
        let is_unanswered = self.backend.queue().of_client().count() == batch.len();
        (is_unanswered && replies.contains(&reply::BIND_COMPLETE)).then_some(replies)
    }

    fn answer_early(
        &mut self,
        replies: &[&[u8]],
        changes: Vec<Change>,
        tag: &str,
        actions: &mut Actions,
    ) -> Result<bool, Abort> {
        self.backend.defer(self.after(DELAY));
        for change in changes {
            self.backend.on_change(&change);
            self.apply(change);
        }
        self.execution.on_command_tag(tag.as_bytes());
        let complete: Frame = reply::command_complete(tag);
        for reply in replies.iter().copied().chain([complete.bytes()]) {
            self.replies.push(reply)?;
        }
        self.on_ready(TxStatus::Open, actions).map(|_| true)
    }
}

/// A text with each number as one digit, since drivers number their savepoints and statements.
fn form(sql: &[u8]) -> impl Iterator<Item = u8> + Clone {
    let runs = sql.chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit());
    runs.map(|run| if run[0].is_ascii_digit() { b'0' } else { run[0] })
}
