//! Forwarding the client's requests.
//!
//! At most one request that gets ReadyForQuery is outstanding, so that the server's state is known
//! whenever the next one is read.

use std::sync::Arc;

use pgretry_sql::{Control, Edit, Effects, StatementInfo};

use super::host::Need;
use super::keeping::{DISCARD_SEQUENCES, Sending};
use super::link::{Expected, FAIL, KeyHandling, OWN, Owner, Standing};
use super::prepared::Prepared;
use super::reason::Reason;
use super::restorable::Change;
use super::stand::Trouble;
use super::state::{Break, Doing, Next, Session};
use super::text::{Query, Reader, effects_of};
use super::work::{Cover, End, Form, Portal, Stage, Sum};
use crate::protocol::frame::{Frame, Malformed, Piece, SMALL_BUFFER};
use crate::protocol::reply::Block;
use crate::protocol::request::{self, Request, Target};

/// The most requests whose replies are outstanding.
const MOST_EXPECTED: usize = 4096;

/// A longer Parse waits for the replies before it, since the proxy keeps each until it is answered.
const LONGEST_PIPELINED_PARSE: usize = 16 << 10;

/// What came of looking at the next request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    Taken,
    /// It has to wait for the replies to those before it.
    AfterReplies,
    Later,
}

impl Session<'_> {
    /// Deals with the next piece of the client's stream. Returns whether anything changed.
    pub(super) fn forward(&mut self) -> Result<bool, Break> {
        let is_held_up = self.link.output.len() > 4 * SMALL_BUFFER;
        if is_held_up || self.next.awaits_catalog || self.is_waiting() {
            return Ok(false);
        }
        // Nothing new is sent until the replay has shown that the client would have sent it.
        let sent = self.recovery.as_ref().map(|recovery| recovery.stand.sent);
        if self.outbox.is_comparing() && sent.is_some_and(|sent| self.log.taken() >= sent) {
            return self.await_replies(None);
        }
        let frame = match self.log.peek().map_err(Break::Client)? {
            None if self.client_is_gone => {
                self.close(None);
                return Ok(false);
            }
            None => return Ok(false),
            Some(Piece::More(bytes)) => {
                self.log.skip();
                if self.link.is_inside_request {
                    self.link.write(&bytes);
                    self.link.is_inside_request = self.log.is_inside_message();
                }
                return Ok(true);
            }
            Some(Piece::Start(frame)) => frame,
        };
        match self.route(&frame, Request::read(&frame).map_err(Break::Client)?)? {
            Turn::Taken => {
                (self.next, self.link.is_reviving) = (Next::default(), false);
                if self.why_no_replay().is_some() {
                    self.outbox.stop_digesting();
                }
                Ok(true)
            }
            Turn::AfterReplies => self.await_replies(Some(&frame)),
            Turn::Later => Ok(false),
        }
    }

    fn is_waiting(&self) -> bool {
        if self.link.is_inside_request {
            return false;
        }
        let is_busy = self.link.awaits_ready() || self.work.end.is_some();
        self.recovery.as_ref().is_some_and(|recovery| recovery.doing != Doing::Replaying)
            || (self.link.standing == Standing::InStep && is_busy && !self.link.is_copying_in)
    }

    fn await_replies(&mut self, next: Option<&Frame>) -> Result<bool, Break> {
        if self.link.standing == Standing::Lost {
            self.wake(next);
            return Ok(true);
        }
        if self.link.expected.is_empty() || self.link.is_copying_in {
            return Err(Break::Differs);
        }
        self.link.flush();
        Ok(false)
    }

    fn route(&mut self, frame: &Frame, request: Request<'_>) -> Result<Turn, Break> {
        let is_copy = matches!(request, Request::CopyData | Request::CopyEnd);
        let is_quiet = self.link.expected.is_empty();
        match (request, self.link.standing) {
            (Request::Terminate, _) => {
                self.link.write(frame.bytes());
                self.close(None);
                return Ok(Turn::Later);
            }
            (Request::Sync, _) if self.is_skipping => {
                self.is_skipping = false;
                self.log.skip();
                self.outbox.give_ready(self.work.block.ready_for_query());
                self.outbox.clear();
            }
            _ if self.is_skipping => self.log.skip(),
            (_, Standing::Draining | Standing::Clean | Standing::Restoring) => {
                return Ok(Turn::Later);
            }
            _ if self.link.is_copying_in => self.copy(frame, request)?,
            // The server ignores what comes after a COPY has ended.
            _ if is_copy && is_quiet => self.log.skip(),
            _ if is_copy || self.link.expected.len() >= MOST_EXPECTED => {
                return Ok(Turn::AfterReplies);
            }
            _ if self.work.may_copy && !is_quiet => return Ok(Turn::AfterReplies),
            _ if self.link.is_skipping && request != Request::Sync => self.log.take(),
            _ => {
                self.work.may_copy = false;
                return self.dispatch(frame, request);
            }
        }
        Ok(Turn::Taken)
    }

    fn copy(&mut self, frame: &Frame, request: Request<'_>) -> Result<(), Break> {
        match request {
            // The server ignores them only while it copies, which it may have stopped doing.
            Request::Sync | Request::Flush => {}
            Request::CopyData | Request::CopyEnd => {
                self.link.write_request(frame);
                self.link.is_copying_in = request == Request::CopyData;
            }
            _ => {
                let name = frame.tag().escape_ascii();
                return Err(Break::Client(Malformed(format!("a message '{name}' during COPY"))));
            }
        }
        self.log.take();
        Ok(())
    }

    fn dispatch(&mut self, frame: &Frame, request: Request<'_>) -> Result<Turn, Break> {
        let mut expected = Expected::new(frame, Owner::Client);
        let ends = |intent: &StatementInfo| intent.control.ends_transaction();
        let (mut parsed, mut bound, mut rewritten) = (None, None, None);
        let is_quiet = self.link.expected.is_empty();
        match request {
            Request::Query(_)
            | Request::Parse { .. }
            | Request::Bind { .. }
            | Request::Execute { .. }
                if self.next.is_cancelled && self.work.block != Block::Failed =>
            {
                return Ok(self.fail_as_cancelled(request));
            }
            Request::Parse { .. } if frame.bytes().len() > LONGEST_PIPELINED_PARSE && !is_quiet => {
                return Ok(Turn::AfterReplies);
            }
            Request::Bind { statement, .. } | Request::Describe(Target::Statement(statement))
                if self.awaits_revival(statement) =>
            {
                return Ok(Turn::AfterReplies);
            }
            Request::Query(sql) => return self.query(frame, sql),
            Request::Execute { portal } => return self.execute(frame, portal),
            Request::Sync => return self.sync(frame),
            Request::FunctionCall => return Ok(self.function_call(frame)),
            Request::Parse { name, sql } => {
                let mut intent = StatementInfo::default();
                if !self.read(sql, |statement, _| intent = statement) {
                    return Ok(Turn::Later);
                }
                expected.foreseen = ends(&intent).then_some(b"1\0\0\0\x04");
                if !intent.calls.is_empty() && !request::has_only_text_parameters(frame) {
                    intent.calls.clear();
                }
                let is_kept =
                    frame.is_whole() && self.restorable.has_room(name, frame.bytes().len());
                let prepared = Prepared::new(name, is_kept.then(|| frame.detached()), intent);
                expected.changes.push_back((0, Change::Parse(prepared.clone())));
                parsed = Some((name, prepared));
            }
            Request::Bind { portal, statement } => {
                let mut intent = self.intent_of(Target::Statement(statement));
                expected.foreseen = ends(&intent).then_some(b"2\0\0\0\x04");
                if !intent.calls.is_empty() {
                    let known = request::bound_values(frame).and_then(|all| intent.bound_to(&all));
                    intent = known.map_or(intent, Arc::new);
                }
                let statement = self.statement(statement).cloned();
                let recorded_as = self.recorded_as(effects_of(&intent, &self.restorable));
                let mut keys = KeyHandling { recorded_as, skips_sequence: false };
                let with_keys = statement.as_ref().filter(|_| recorded_as.is_some());
                match with_keys.map_or(Sending::AsItIs, |p| self.keep_in_bind(frame, p)) {
                    Sending::AsItIs => {}
                    Sending::AfterReplies => return Ok(Turn::AfterReplies),
                    Sending::Instead { frame, skips_sequence } => {
                        (rewritten, keys.skips_sequence) = (Some(frame), skips_sequence);
                    }
                }
                bound = Some((portal, Portal { intent, statement, has_run: false, keys }));
            }
            Request::Describe(target @ Target::Portal(name)) => {
                expected.foreseen = ends(&self.intent_of(target)).then_some(b"n\0\0\0\x04");
                expected.describes = self.work.portals.get(name).and_then(|p| p.statement.clone());
            }
            Request::Describe(Target::Statement(name)) => {
                expected.describes = self.statement(name).cloned();
            }
            Request::Close(target) => {
                expected.foreseen = Some(b"3\0\0\0\x04");
                match target {
                    Target::Statement(name) => {
                        expected.changes.push_back((0, Change::Close(name.into())));
                    }
                    Target::Portal(name) => self.work.portals.remove(name),
                }
            }
            _ => {}
        }
        // Without a connection, the proxy reads on only to see whether a COMMIT or ROLLBACK comes.
        if self.link.standing == Standing::Lost && expected.foreseen.is_none() {
            return Ok(Turn::AfterReplies);
        }
        parsed.into_iter().for_each(|(name, prepared)| self.work.parsed.insert(name, prepared));
        bound.into_iter().for_each(|(name, portal)| self.work.portals.insert(name, portal));
        self.pass(rewritten.as_ref().unwrap_or(frame), expected);
        if rewritten.is_some() {
            // The portal keeps what it needs.
            self.link.send_for(Owner::Keeper, &request::close(Target::Statement(OWN)));
        }
        self.follow_flushes();
        Ok(Turn::Taken)
    }

    /// The server fails a request too, so that the client's savepoints work as after any cancel.
    fn fail_as_cancelled(&mut self, request: Request<'_>) -> Turn {
        if !self.is_ready_for_query(false) {
            return Turn::AfterReplies;
        }
        let failing = if let Request::Query(_) = request {
            self.restorable.unnamed = None;
            request::query(FAIL)
        } else {
            request::parse(OWN, FAIL)
        };
        let mut expected = Expected::new(&failing, Owner::Client);
        (expected.is_cancellation, self.is_cancelled) = (true, true);
        self.pass(&failing, expected);
        Turn::Taken
    }

    /// Whether a request for this statement must wait until the server has it again.
    fn awaits_revival(&mut self, name: &[u8]) -> bool {
        let is_quiet = self.link.expected.is_empty();
        if self.link.is_reviving || self.link.missing.is_empty() {
            return self.link.is_reviving && !is_quiet;
        }
        let executed = || self.missing(self.statement(name)?.intent.executes.as_ref()?);
        let Some(missing) = self.missing(name).or_else(executed) else { return false };
        if is_quiet {
            self.link.revive(&missing);
        }
        true
    }

    fn missing(&self, name: &[u8]) -> Option<Arc<Prepared>> {
        self.statement(name).filter(|prepared| self.link.missing.contains(prepared)).cloned()
    }

    /// Keeps a DEALLOCATE of a missing statement from failing.
    fn stand_in_for_deallocated(&mut self, expected: &Expected) {
        for (_, change) in &expected.changes {
            if let Change::Sql(Edit::Deallocate(name)) = change
                && let Some(missing) = self.missing(name)
            {
                self.link.stand_in_for(&missing);
            }
        }
    }

    pub(super) fn pass(&mut self, frame: &Frame, expected: Expected) {
        self.log.take();
        self.link.send(frame, expected);
    }

    /// Releases the replies that the client has asked for with a Flush.
    pub(super) fn follow_flushes(&mut self) {
        while self.link.expected.pop_front_if(|expected| expected.tag == b'H').is_some() {
            self.outbox.release();
        }
    }

    /// Returns `false` if the catalog must first be asked about a routine that the text calls.
    fn read(&mut self, sql: Option<&[u8]>, visit: impl FnMut(StatementInfo, usize)) -> bool {
        let asked = self.next.looked_up.len();
        let unknown = self.next.looked_up.clone();
        let mut reader =
            Reader { host: self.host, parameters: self.outbox.parameters.meaning, unknown };
        reader.read(sql, visit);
        let unknown = reader.unknown.split_off(asked);
        if !unknown.is_empty() && self.link.standing != Standing::Lost {
            self.next.looked_up.extend_from_slice(&unknown);
            (self.next.awaits_catalog, self.need) = (true, Some(Need::Routines(unknown)));
        }
        !self.next.awaits_catalog
    }

    fn statement(&self, name: &[u8]) -> Option<&Arc<Prepared>> {
        self.work.parsed.get(name).or_else(|| self.restorable.statement(name))
    }

    fn intent_of(&self, target: Target<'_>) -> Arc<StatementInfo> {
        match target {
            Target::Statement(name) => (self.statement(name)).map_or_else(
                || StatementInfo::unknown().into(),
                |prepared| prepared.intent.clone(),
            ),
            // One that no Bind made is a cursor.
            Target::Portal(name) => {
                (self.work.portals.get(name).map(|portal| portal.intent.clone())).unwrap_or_else(
                    || StatementInfo::with(Effects::READS | Effects::MOVES_CURSOR).into(),
                )
            }
        }
    }

    fn adopt(&mut self, sum: Sum) {
        self.work.sum = sum;
        // What pins a session may be a setting that the proxy could not follow.
        self.may_be_in_role |=
            sum.effects.intersects(Effects::SWITCHES_ROLE | Effects::PINS | Effects::PINS_AT_ONCE);
        self.pin(sum.effects & Effects::LASTING_PINS);
    }

    fn execute(&mut self, frame: &Frame, portal: &[u8]) -> Result<Turn, Break> {
        let intent = self.intent_of(Target::Portal(portal));
        if intent.control.ends_transaction() {
            let is_foreseen = |expected: &Expected| expected.foreseen.is_some();
            if self.outbox.is_comparing() || !self.link.expected.iter().all(is_foreseen) {
                return Ok(Turn::AfterReplies);
            }
            self.log.take();
            self.reach_end(End::new(intent.control, Form::Execute(frame.clone(), false)))?;
            return Ok(Turn::Taken);
        }
        let effects = effects_of(&intent, &self.restorable);
        let own = self.added(Sum::default(), effects);
        let may_commit = own.may_commit(self.work.block);
        if self.link.standing == Standing::Lost || (may_commit && self.outbox.is_comparing()) {
            return Ok(Turn::AfterReplies);
        }
        if self.transaction.is_read_in_doubt
            && own.touches_data()
            && self.work.block != Block::Failed
        {
            self.link.run_own(&Owner::Guard, b"SET transaction_read_only = on");
        }
        if may_commit {
            self.expose(Reason::CommitsInside);
        }
        self.adopt(self.added(self.work.sum, effects));
        self.work.may_copy = effects.contains(Effects::COPIES);
        self.work.block = match (intent.control, self.work.block) {
            (Control::Begin, Block::Idle) | (Control::RollbackTo, Block::Failed) => Block::Open,
            (_, block) => block,
        };
        let mut expected = Expected::new(frame, Owner::Client);
        let mut skips_sequence = false;
        if let Some(portal) = self.work.portals.get_mut(portal) {
            expected.keys.recorded_as = portal.keys.recorded_as;
            if !std::mem::replace(&mut portal.has_run, true) {
                expected.changes.extend(intent.edit.clone().map(|edit| (0, Change::Sql(edit))));
                skips_sequence = portal.keys.skips_sequence;
            }
        }
        self.stand_in_for_deallocated(&expected);
        if skips_sequence {
            self.link.run_own(&Owner::Keeper, DISCARD_SEQUENCES);
        }
        self.pass(frame, expected);
        if skips_sequence {
            self.link.run_own(&Owner::Keeper, DISCARD_SEQUENCES);
        }
        Ok(Turn::Taken)
    }

    fn sync(&mut self, frame: &Frame) -> Result<Turn, Break> {
        let work = &self.work;
        let commits = work.block == Block::Idle && work.exposed.is_none() && !work.is_after_error;
        let gets_marker = commits && work.sum.wrote && self.options.protect_autocommit;
        if self.link.standing == Standing::Lost
            || (commits && self.outbox.is_comparing())
            || (gets_marker && !self.link.expected.is_empty())
        {
            return Ok(Turn::AfterReplies);
        }
        if commits {
            self.log.take();
            self.reach_end(End::commit(Form::Implicit, Stage::Due))?;
        } else {
            self.pass(frame, Expected::new(frame, Owner::Client));
        }
        Ok(Turn::Taken)
    }

    fn function_call(&mut self, frame: &Frame) -> Turn {
        if !self.is_ready_for_query(self.work.block == Block::Idle) {
            return Turn::AfterReplies;
        }
        if self.work.block == Block::Idle {
            self.expose(Reason::CommitsInside);
        }
        self.adopt(self.added(self.work.sum, Effects::WRITES));
        self.pass(frame, Expected::new(frame, Owner::Client));
        Turn::Taken
    }

    /// After an error that has yet to arrive, the server would drop a Query without a reply.
    fn is_ready_for_query(&self, may_commit: bool) -> bool {
        self.link.expected.is_empty()
            && self.link.standing != Standing::Lost
            && !(may_commit && self.outbox.is_comparing())
    }

    fn query(&mut self, frame: &Frame, sql: Option<&[u8]>) -> Result<Turn, Break> {
        if !self.link.expected.is_empty() {
            return Ok(Turn::AfterReplies);
        }
        let (mut query, restorable) = (Query::default(), self.restorable.clone());
        if !self.read(sql, |intent, offset| query.add(intent, offset, &restorable)) {
            return Ok(Turn::Later);
        }
        let add = |sum, effects: &Effects| self.added(sum, *effects);
        let own = query.effects.iter().fold(Sum::default(), add);
        let sum = query.effects.iter().fold(self.work.sum, add);
        let block = match (query.begins, self.work.block) {
            (true, Block::Idle) => Block::Open,
            (_, block) => block,
        };
        // Outside a block such statements warn or fail, which wrapping them would change.
        let is_stray = block == Block::Idle && (query.controls || query.ending.is_some());
        let is_exposed = self.work.exposed.is_some()
            || query.ends_inside
            || own.may_commit(block)
            || (is_stray && (sum.touches_data() || sum.effects.contains(Effects::SETS)));
        let ending = query.ending.filter(|_| !is_exposed && !is_stray);
        let is_only_ending = ending.is_some() && query.statements == 0;
        let is_ready = match is_only_ending {
            true => !self.outbox.is_comparing(),
            false => self.is_ready_for_query(is_exposed),
        };
        if !is_ready {
            return Ok(Turn::AfterReplies);
        }
        let mut expected = Expected::new(frame, Owner::Client);
        expected.keys.recorded_as = self.recorded_as(own.effects);
        let rewritten = match self.keep_in_query(sql) {
            Sending::AsItIs => None,
            Sending::AfterReplies => return Ok(Turn::AfterReplies),
            Sending::Instead { frame, skips_sequence } => {
                expected.keys.skips_sequence = skips_sequence;
                Some(frame)
            }
        };
        if self.transaction.is_read_in_doubt && own.touches_data() {
            if query.begins || query.controls || own.effects.contains(Effects::READ_WRITE) {
                self.take_stand_at(Some(frame), Trouble::Lost);
                return Err(Break::MayWrite);
            } else if block == Block::Open {
                self.link.send_for(Owner::Guard, &request::query(b"SET TRANSACTION READ ONLY"));
            }
        }
        self.adopt(sum);
        (self.work.block, self.restorable.unnamed) = (block, None);
        expected.changes = std::mem::take(&mut query.changes);
        let missing: Vec<_> = query.executes.iter().filter_map(|name| self.missing(name)).collect();
        if missing.is_empty() {
            self.stand_in_for_deallocated(&expected);
        }
        for prepared in &missing {
            self.link.revive_for_query(prepared);
        }
        if let (Some((control, offset)), Some(sql)) = (ending, sql) {
            // The COMMIT is held back until the replies to the rest are in hand.
            let (body, tail) = sql.split_at(if is_only_ending { 0 } else { offset });
            let end = End::new(control, Form::Query(tail.to_vec()));
            if is_only_ending {
                self.log.take();
                self.reach_end(end)?;
            } else {
                self.work.end = Some(End { stage: Stage::Body, ..end });
                self.pass(&request::query(body), expected);
            }
            return Ok(Turn::Taken);
        }
        if is_exposed {
            self.expose(Reason::CommitsInside);
            self.work.block = query.block_after.unwrap_or(block);
        } else if block == Block::Idle {
            self.start_autocommit();
        }
        self.pass(rewritten.as_ref().unwrap_or(frame), expected);
        Ok(Turn::Taken)
    }

    /// A read is wrapped too if a replay must see its replies, or stop its writes, before it commits.
    fn start_autocommit(&mut self) {
        let (sum, is_doubted) = (self.work.sum, self.transaction.is_read_in_doubt);
        let wraps = (sum.wrote && self.options.protect_autocommit)
            || (sum.touches_data() && (is_doubted || self.outbox.is_comparing()));
        self.work.end = Some(if wraps {
            let begin: &[u8] = if is_doubted { b"BEGIN READ ONLY" } else { b"BEGIN" };
            self.link.send_for(Owner::Opening, &request::query(begin));
            End::commit(Form::Wrapped, Stage::Body)
        } else if sum.wrote {
            End::commit(Form::Implicit, Stage::Sent(self.uncovered(Reason::Autocommit)))
        } else {
            End::commit(Form::Implicit, Stage::Sent(Cover::ReadOnly))
        });
    }
}
