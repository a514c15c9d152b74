//! Reading the server's replies.

use pgretry_core::sqlstate::{IN_FAILED_SQL_TRANSACTION, READ_ONLY_SQL_TRANSACTION};
use pgretry_core::{AtCommit, Cause, ServerError, Verdict};
use pgretry_sql::{Edit, Effects};

use super::by_name::ByName;
use super::host::Event;
use super::keeping::DISCARD_SEQUENCES;
use super::link::{Owner, Standing};
use super::reason::Reason;
use super::restorable::Change;
use super::settings::Pending;
use super::stand::Trouble;
use super::state::{Break, Fate, Route, Session};
use super::verdict::cancelled;
use super::work::{Cover, Form, Stage};
use crate::protocol::frame::{Frame, Malformed, Piece};
use crate::protocol::reply::{self, Block};

const WRITING_TAGS: [&[u8]; 4] = [b"INSERT", b"UPDATE", b"DELETE", b"MERGE"];

impl Session<'_> {
    /// Deals with the next piece of the server's stream. Returns whether there was one.
    pub(super) fn receive(&mut self) -> Result<bool, Break> {
        match self.link.input.take().map_err(Break::Server)? {
            None => return Ok(false),
            Some(Piece::Start(frame)) => {
                self.long_reply = Route::Dropped;
                self.reply(&frame)?;
            }
            Some(Piece::More(bytes)) => match self.long_reply {
                Route::Compared => self.outbox.push(&bytes)?,
                Route::Passed => self.outbox.pass(&bytes),
                Route::Dropped => {}
            },
        }
        let is_inside = self.link.input.is_inside_message();
        if (is_inside || self.outbox.is_inside_message)
            && self.long_reply != Route::Dropped
            && !self.outbox.is_comparing()
        {
            self.outbox.release();
            self.outbox.is_inside_message = is_inside;
        }
        if self.link.standing == Standing::InStep && !is_inside {
            self.follow_flushes();
        }
        Ok(true)
    }

    fn reply(&mut self, frame: &Frame) -> Result<(), Break> {
        match frame.tag() {
            b'E' => self.error(frame),
            b'N' => self.notice(frame),
            b'S' if frame.is_whole() => {
                self.outbox.parameters.set(frame);
                Ok(())
            }
            b'S' | b'A' => {
                self.pass_aside(frame);
                Ok(())
            }
            _ => self.answer(frame),
        }
    }

    /// For a message that is no reply to a request.
    fn pass_aside(&mut self, frame: &Frame) {
        if !self.outbox.is_inside_message && (frame.is_whole() || !self.outbox.is_comparing()) {
            self.outbox.pass(frame.bytes());
            self.long_reply = Route::Passed;
            self.work.tore_reply |= !frame.is_whole();
        }
    }

    fn notice(&mut self, frame: &Frame) -> Result<(), Break> {
        let is_clients = self.link.expected.front().is_none_or(|e| *e.owner() == Owner::Client);
        if self.link.standing == Standing::InStep && is_clients {
            self.give_withheld()?;
            if self.outbox.is_new_notice() {
                self.pass_aside(frame);
            }
        }
        Ok(())
    }

    fn give(&mut self, frame: &Frame) -> Result<(), Break> {
        self.give_withheld()?;
        self.long_reply = Route::Compared;
        Ok(self.outbox.push(frame.bytes())?)
    }

    /// More has come from a wrapped query, so the statement before was not its last.
    fn give_withheld(&mut self) -> Result<(), Break> {
        let end = self.work.end.as_mut().filter(|end| end.stage == Stage::Body);
        match end.and_then(|end| end.withheld.take()) {
            Some(withheld) => Ok(self.outbox.push(withheld.bytes())?),
            None => Ok(()),
        }
    }

    fn answer(&mut self, frame: &Frame) -> Result<(), Break> {
        let tag = frame.tag();
        let unasked = || {
            let name = tag.escape_ascii();
            Break::Server(Malformed(format!("a message '{name}' that answers no request")))
        };
        let expected = self.link.expected.front_mut().ok_or_else(unasked)?;
        let is_last = expected.is_ended_by(tag).ok_or_else(unasked)?;
        let owner = expected.owner().clone();
        let change =
            matches!(tag, b'1' | b'3' | b'C' | b's').then(|| expected.complete()).flatten();
        let (is_description, keys) = (expected.tag == b'D', expected.keys);
        expected.describes.iter().for_each(|prepared| prepared.describe(frame));
        if tag == b'Z' {
            self.link.block = Block::read(frame).ok_or(Break::Server(Malformed::body(tag)))?;
        }
        if is_last {
            self.link.expected.pop_front();
        }
        if is_description {
            self.link.refuse_other_types(&owner, frame);
        }
        self.link.is_copying_in |= tag == b'G';
        if self.link.standing != Standing::InStep {
            self.link.expected.retain(|expected| expected.tag != b'H');
            change.iter().for_each(|change| self.link.has.apply(change));
            return Ok(());
        }
        if let Some(change) = change {
            self.apply(change);
        }
        match (owner, tag) {
            (Owner::Client, b'Z') => self.ready(self.link.block)?,
            (Owner::Marker, b'Z') => return Err(unasked()),
            (Owner::Client, b'C') if keys.skips_sequence && is_discard(frame) => {}
            (Owner::Client, b'D') => {
                keys.recorded_as.into_iter().for_each(|request| self.record_keys(request, frame));
                self.give(frame)?;
            }
            (Owner::Keeper, _) => self.next.inquiry.iter_mut().for_each(|asked| asked.take(frame)),
            (Owner::Client, b'C') => self.command_complete(frame)?,
            (Owner::Client, _) => self.give(frame)?,
            (Owner::Probe, b'D') => self.transaction.probed = reply::first_column(frame),
            (Owner::Probe, _) if self.link.expected.is_empty() => {
                self.send_end(&[], Cover::Witness)
            }
            _ => {}
        }
        if tag == b'G' {
            self.outbox.release();
        }
        Ok(())
    }

    fn apply(&mut self, change: Change) {
        self.restorable.apply(&change);
        let settings = &mut self.work.settings;
        match change {
            Change::Sql(Edit::Set(changes)) => settings.set(&self.restorable.settings, changes),
            Change::Sql(Edit::Savepoint(name)) => settings.savepoint(name),
            Change::Sql(Edit::Release(name)) => settings.release(&name),
            Change::Sql(Edit::RollbackTo(name)) => settings.roll_back_to(&name),
            Change::Sql(Edit::Unpin(pins)) => self.work.unpinned |= pins,
            Change::Sql(Edit::DiscardAll) => {
                // A replay from the transaction's start would bring back what is gone.
                self.transaction.start.apply(&change);
                *settings = Pending::default();
                // Requests behind it may have been sent already.
                self.pins &= Effects::PINS_FOR_GOOD | self.work.sum.effects;
            }
            _ if self.restorable.lacks_text => self.pin(Effects::PINS),
            _ => {}
        }
    }

    fn command_complete(&mut self, frame: &Frame) -> Result<(), Break> {
        let tag = frame.body().strip_suffix(b"\0").unwrap_or_default();
        let work = &mut self.work;
        let is_sent = |stage| matches!(stage, Stage::Sent(_));
        let end = work.end.as_mut().filter(|end| !matches!(end.form, Form::Implicit));
        let Some(end) = end.filter(|end| is_sent(end.stage)) else {
            return self.statement_complete(frame, tag);
        };
        end.stage = Stage::Done;
        end.commits &= tag == b"COMMIT";
        let (block, fate) = (end.block_after(), fate(end.commits));
        let is_over = matches!(end.form, Form::Execute(_, false));
        let last = if matches!(end.form, Form::Wrapped) {
            end.withheld.take()
        } else {
            Some(frame.clone())
        };
        last.iter().try_for_each(|last| self.give(last))?;
        if is_over {
            self.complete_transaction(block, fate);
        }
        Ok(())
    }

    /// The tags check what the proxy has read in the SQL.
    fn statement_complete(&mut self, frame: &Frame, tag: &[u8]) -> Result<(), Break> {
        let work = &mut self.work;
        match tag {
            b"BEGIN" | b"START TRANSACTION" => work.shown_block = Block::Open,
            b"SAVEPOINT" => work.savepoints += 1,
            b"RELEASE" => work.savepoints = work.savepoints.saturating_sub(1),
            b"ROLLBACK" => work.rolled_back = true,
            _ if WRITING_TAGS.iter().any(|start| tag.starts_with(start)) => work.sum.wrote = true,
            b"COMMIT" | b"PREPARE TRANSACTION" => {
                work.shown_block = Block::Idle;
                if work.sum.touches_data() {
                    self.expose(Reason::CommitsInside);
                }
            }
            _ => {}
        }
        self.give_withheld()?;
        match self.work.end.as_mut().filter(|end| matches!(end.form, Form::Wrapped)) {
            Some(end) => end.withheld = Some(frame.clone()),
            None => self.give(frame)?,
        }
        Ok(())
    }

    fn ready(&mut self, block: Block) -> Result<(), Break> {
        let work = &mut self.work;
        let was_in_block = work.block != Block::Idle;
        (work.block, work.shown_block) = (block, block);
        work.parsed = ByName::default();
        if let Some(end) = work.end.take_if(|end| end.stage == Stage::Body) {
            if block == Block::Idle {
                self.expose(Reason::CommitsInside);
            }
            return self.reach_end(end);
        }
        let had_error = std::mem::take(&mut work.is_after_error);
        let is_new = self.outbox.push_ready(block.ready_for_query())?;
        self.work.keeping.suspect = None;
        if !is_new {
            return Ok(());
        }
        self.is_cancelled = false;
        match &self.work.end {
            Some(end) => self.complete_transaction(block, fate(end.commits)),
            None if block == Block::Idle && was_in_block && !had_error => {
                self.complete_transaction(block, Fate::Unknown);
            }
            None if block == Block::Idle || self.work.exposed.is_some() => {
                self.complete_transaction(block, Fate::RolledBack);
            }
            None => self.recovered(),
        }
        Ok(())
    }

    fn error(&mut self, frame: &Frame) -> Result<(), Break> {
        let error = reply::read_error(frame);
        let verdict = self.policy.judge(Cause::Server(&error), self.server.engine);
        let owner = self.link.expected.front().map(|expected| expected.owner().clone());
        let is_retried = verdict.class().is_retried() && !verdict.is_stale_statement();
        owner.iter().for_each(|owner| self.link.miss(owner));
        let is_cancellation = self.link.expected.front().is_some_and(|e| e.is_cancellation);
        let is_in_step = self.link.standing == Standing::InStep;
        let ends_link =
            verdict.spends_connection() && is_retried && (owner.is_none() || !is_in_step);
        match owner {
            _ if error.is_fatal() || ends_link => self.lose(Trouble::server(error, frame)),
            None => self.pass_aside(frame),
            Some(owner) if !is_in_step => self.restoring_failed(&owner, &error),
            Some(Owner::Statement(_)) => self.link.follow_error(),
            Some(_) if is_cancellation && !is_retried => {
                return self.pass_error(&cancelled(), false);
            }
            // The query behind it runs without a block, and commits by itself.
            Some(Owner::Opening) => {
                self.expose(Reason::CommitsInside);
                self.lose(Trouble::Lost);
            }
            Some(Owner::Marker | Owner::Probe) if !is_retried && !self.casts_doubt(&verdict) => {
                self.transaction.refusals += 1;
                self.transaction.is_read_only |= error.sqlstate() == READ_ONLY_SQL_TRANSACTION;
                self.host.note(Event::WitnessRefused(&error));
                self.fail(Trouble::WitnessRefused);
            }
            Some(Owner::Keeper) if !is_retried && self.outbox.is_comparing() => {
                self.keeping_failed()
            }
            Some(Owner::Client | Owner::Revival(_)) => {
                let instead = self.forgotten_draw(&error);
                let frame = instead.as_ref().unwrap_or(frame);
                return self.clients_error(frame, error, &verdict, is_retried);
            }
            Some(_) => self.fail(Trouble::server(error, frame)),
        }
        Ok(())
    }

    /// A pooler's error can stand in for all of a request's replies, so its place proves nothing.
    fn casts_doubt(&self, verdict: &Verdict<'_>) -> bool {
        self.stage() == Some(Stage::Sent(Cover::Witness))
            && verdict.at_commit() == AtCommit::InDoubt
    }

    pub(super) fn stage(&self) -> Option<Stage> {
        self.work.end.as_ref().map(|end| end.stage)
    }

    fn clients_error(
        &mut self,
        frame: &Frame,
        error: ServerError,
        verdict: &Verdict<'_>,
        is_retried: bool,
    ) -> Result<(), Break> {
        self.give_withheld()?;
        let stage = self.stage();
        let is_sent = matches!(stage, Some(Stage::Sent(_)));
        let may_replay = self.why_no_replay().is_none()
            && (is_sent || self.work.savepoints == 0)
            && stage != Some(Stage::Done)
            && (verdict.at_commit() == AtCommit::RolledBack
                || stage != Some(Stage::Sent(Cover::Nothing)));
        let is_wrapped =
            self.work.end.as_ref().is_some_and(|end| matches!(end.form, Form::Wrapped));
        let refused_write = error.sqlstate() == READ_ONLY_SQL_TRANSACTION;
        // Any other error could be due to what the first attempt wrote.
        let is_new = !(self.outbox.is_comparing() || (is_retried && may_replay));
        if self.transaction.is_read_in_doubt && (refused_write || is_new) {
            self.take_stand(Trouble::Lost);
            self.link.follow_error();
            return Err(Break::MayWrite);
        }
        let asked_to_write = !self.work.sum.effects.contains(Effects::READ_ONLY);
        if refused_write && may_replay && asked_to_write && !self.is_pinned() {
            self.doubt_node(Trouble::server(error, frame));
        } else if self.casts_doubt(verdict)
            || (is_retried && may_replay)
            || (is_wrapped && !is_sent)
        {
            self.fail(Trouble::server(error, frame));
        } else {
            let is_ignored = error.sqlstate() == IN_FAILED_SQL_TRANSACTION;
            let cause = self.transaction.own_error.clone().filter(|_| is_ignored);
            return self.pass_error(cause.as_ref().unwrap_or(frame), is_sent);
        }
        Ok(())
    }

    fn pass_error(&mut self, frame: &Frame, is_sent: bool) -> Result<(), Break> {
        let failed = self.link.expected.front();
        let ends_block = is_sent && failed.is_some_and(|failed| failed.foreseen.is_none());
        // The server drops the unnamed statement before it parses the next.
        if let Some((_, Change::Parse(prepared))) = failed.and_then(|failed| failed.changes.front())
            && prepared.name.is_empty()
        {
            self.restorable.unnamed = None;
        }
        self.link.follow_error();
        let work = &mut self.work;
        if work.end.take().is_some_and(|end| end.stage == Stage::Done) {
            work.exposed = Some(Reason::CommitsInside);
        }
        work.block = if ends_block { Block::Idle } else { work.shown_block.after_error() };
        (work.is_after_error, work.rolled_back, self.time_limit) = (true, true, None);
        self.give(frame)?;
        self.outbox.release();
        Ok(())
    }

    fn restoring_failed(&mut self, owner: &Owner, error: &ServerError) {
        self.link.follow_error();
        if *owner == Owner::Setting {
            let why = format!("a setting could not be restored (SQLSTATE {})", error.sqlstate());
            self.close_as_lost(&why);
        }
    }
}

fn is_discard(complete: &Frame) -> bool {
    complete.body().strip_suffix(b"\0") == Some(DISCARD_SEQUENCES)
}

fn fate(commits: bool) -> Fate {
    if commits { Fate::Committed } else { Fate::RolledBack }
}
