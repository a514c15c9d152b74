//! Recording generated keys, and sending the statements that keep them in a replay.

use pgretry_core::sqlstate::{OBJECT_NOT_IN_PREREQUISITE_STATE, SERIALIZATION_FAILURE};
use pgretry_core::{Engine, ServerError};
use pgretry_sql::{Effects, Statements};

use super::host::{Event, Keep};
use super::link::{OWN, Owner, Standing};
use super::prepared::Prepared;
use super::shown::{Inquiry, Shown};
use super::state::Session;
use crate::generated::catalog::{Table, table_sql};
use crate::generated::plan::{Facts, Rewrite, Shape};
use crate::generated::refusal::KeyRefusal;
use crate::protocol::frame::Frame;
use crate::protocol::reply::{self, Block, Severity};
use crate::protocol::request::{self, Request, Target};

/// It stands before and after a statement that skips a draw. From then on, `currval` and `lastval`
/// either give what they would have given, or fail.
pub(super) const DISCARD_SEQUENCES: &[u8] = b"DISCARD SEQUENCES";

/// What to send for a request of the client's.
pub(super) enum Sending {
    AsItIs,
    /// Nothing, until the server has answered what it has been sent.
    AfterReplies,
    Instead {
        frame: Frame,
        skips_sequence: bool,
    },
}

enum Decision {
    Pending,
    Made(Rewrite),
}

impl Session<'_> {
    /// The number under which to record the rows of the request that is next, if they hold keys.
    pub(super) fn recorded_as(&self, effects: Effects) -> Option<usize> {
        let records = effects.contains(Effects::SHOWS_KEYS) && self.options.keep != Keep::Nothing;
        records.then(|| self.log.taken())
    }

    /// Takes a row that is about to go to the outbox.
    pub(super) fn record_keys(&mut self, request: usize, row: &Frame) {
        if self.outbox.is_comparing() || !self.outbox.digests {
            return;
        }
        let shown = self.transaction.keys.results.entry(request).or_insert_with(|| Shown {
            rows: Some(Vec::new()),
            offset: self.outbox.length(),
            server_changes: self.server_changes,
            is_repeated: false,
        });
        match &mut shown.rows {
            _ if shown.is_repeated => {}
            Some(rows) if row.is_whole() && self.log.make_room_for_reply(row) => {
                rows.push(row.detached());
            }
            rows => *rows = None,
        }
    }

    fn repeats_keys(&self) -> bool {
        self.transaction.keys.results.contains_key(&self.log.taken())
    }

    pub(super) fn keep_in_query(&mut self, sql: Option<&[u8]>) -> Sending {
        if !self.repeats_keys() {
            return Sending::AsItIs;
        }
        // Outside a block, the proxy's questions would open a transaction that the query did not.
        let sql = sql.filter(|_| self.work.block == Block::Open);
        self.send_rewritten(sql, None, |_, Rewrite { sql, skips_sequence, .. }, _| {
            let parts = [DISCARD_SEQUENCES, b";", &sql, b"\n;", DISCARD_SEQUENCES];
            request::query(&if skips_sequence { parts.concat() } else { sql.clone() })
        })
    }

    /// The client's statement stays as it is, for its later runs. Only this portal gets another.
    pub(super) fn keep_in_bind(&mut self, bind: &Frame, prepared: &Prepared) -> Sending {
        if !self.repeats_keys() {
            return Sending::AsItIs;
        }
        let sql = match prepared.source.as_ref().map(Request::read) {
            Some(Ok(Request::Parse { sql, .. })) => sql,
            _ => None,
        };
        self.send_rewritten(sql, Some((bind, &prepared.name)), |session, rewrite, inquiry| {
            // The types must be those that the client's values were written for.
            let parse = request::typed_parse(OWN, &rewrite.sql, &inquiry.parameter_types);
            session.link.send_for(Owner::Keeper, &request::close(Target::Statement(OWN)));
            session.link.send_for(Owner::Keeper, &parse);
            request::bound_to(bind, OWN)
        })
    }

    fn send_rewritten(
        &mut self,
        sql: Option<&[u8]>,
        bind: Option<(&Frame, &[u8])>,
        write: impl FnOnce(&mut Self, Rewrite, Inquiry) -> Frame,
    ) -> Sending {
        let decision = self.decide(sql, bind);
        if let Ok(Decision::Pending) = decision {
            return Sending::AfterReplies;
        }
        let inquiry = self.next.inquiry.take().unwrap_or_default();
        let table = self.work.keeping.tables.get(&inquiry.table_oid());
        let name = table.map_or(Vec::new(), |table| table.name.clone());
        let (suspect, sending) = match decision {
            Ok(Decision::Made(rewrite)) => {
                self.host.note(Event::KeyKept);
                let (suspect, skips_sequence) = (rewrite.suspect, rewrite.skips_sequence);
                self.transaction.keys.has_discarded_sequences |= skips_sequence;
                (suspect, Sending::Instead { frame: write(self, rewrite, inquiry), skips_sequence })
            }
            other => (other.err().unwrap_or(KeyRefusal::Shape), Sending::AsItIs),
        };
        let keeping = &mut self.work.keeping;
        // Of several statements in a batch, one that was refused is the likelier cause.
        if keeping.suspect.as_ref().is_none_or(|(other, _)| *other == KeyRefusal::Rejected) {
            keeping.suspect = Some((suspect, name));
        }
        sending
    }

    /// It is called again after each question to the server.
    fn decide(
        &mut self,
        sql: Option<&[u8]>,
        bind: Option<(&Frame, &[u8])>,
    ) -> Result<Decision, KeyRefusal> {
        if !self.link.expected.is_empty() || self.link.standing == Standing::Lost {
            return Ok(Decision::Pending);
        }
        let keys = &self.transaction.keys;
        // A unique index of PGD's holds on one node only, and CockroachDB's catalog is its own.
        if keys.is_catalog_closed
            || !matches!(self.server.engine, Engine::Postgres | Engine::Yugabyte)
        {
            return Err(KeyRefusal::Catalog);
        }
        let sql = sql.ok_or(KeyRefusal::Shape)?;
        // The transaction itself may have altered the table, or restarted its sequence.
        let has_altered =
            self.work.sum.effects.intersects(Effects::CHANGES_SCHEMA | Effects::CALLS_DDL);
        let Some(inquiry) = &mut self.next.inquiry else {
            self.work.keeping.tables.retain(|_, _| !has_altered);
            self.describe(sql, bind.map(|(_, statement)| statement))?;
            return Ok(Decision::Pending);
        };
        let (oid, tables) = (inquiry.table_oid(), &mut self.work.keeping.tables);
        tables.extend(inquiry.table.take().map(|table| (oid, table)));
        let Some(table) = tables.get(&oid) else {
            inquiry.table = Some(Table::default());
            self.link.run_own(&Owner::Keeper, table_sql(oid, tables.values().next()).as_bytes());
            return Ok(Decision::Pending);
        };
        if let Some((bind, _)) = bind {
            request::apply_result_formats(bind, &mut inquiry.columns).ok_or(KeyRefusal::Shape)?;
        }
        let shown = keys.results.get(&self.log.taken()).ok_or(KeyRefusal::Shape)?;
        let facts = Facts {
            rows: shown.rows.as_ref().ok_or(KeyRefusal::TooLarge)?,
            columns: &inquiry.columns,
            table,
            is_same_server: shown.server_changes == self.server_changes && !has_altered,
            keeps_times: self.options.keep == Keep::KeysAndTimes,
        };
        let shape =
            Shape::read(sql, self.outbox.parameters.meaning.strings).ok_or(KeyRefusal::Shape)?;
        shape.rewrite(&facts).map(Decision::Made)
    }

    /// Has the server say which columns the statement returns, for which it locks their table. One
    /// of another form is described too, so that its table can be named in the log.
    fn describe(&mut self, sql: &[u8], statement: Option<&[u8]>) -> Result<(), KeyRefusal> {
        let close = request::close(Target::Statement(OWN));
        let steps = match statement {
            Some(name) => vec![request::describe_statement(name)],
            None if Statements::new(sql, self.outbox.parameters.meaning.strings)
                .only()
                .is_some() =>
            {
                vec![
                    close.clone(),
                    request::parse(OWN, sql),
                    request::describe_statement(OWN),
                    close,
                ]
            }
            None => return Err(KeyRefusal::Shape),
        };
        steps.iter().for_each(|step| self.link.send_for(Owner::Keeper, step));
        self.next.inquiry = Some(Inquiry::default());
        Ok(())
    }

    /// The replay may well succeed without keeping anything, so it starts again and does not ask.
    pub(super) fn keeping_failed(&mut self) {
        self.transaction.keys.is_catalog_closed = true;
        self.link.follow_error();
        self.leave_step();
        self.restart_replay();
    }

    /// Reports why a replay has differed, if a key may be the cause. Returns that for the client.
    pub(super) fn blame_keys(&mut self) -> Option<String> {
        let (refusal, table) = self.work.keeping.suspect.take()?;
        let table = String::from_utf8_lossy(&table);
        self.host.note(Event::KeyNotKept { refusal, table: &table });
        let (code, cause, remedy) = (refusal.as_str(), refusal.cause(), refusal.remedy());
        Some(format!("A generated key was not kept ({code}): {cause}. Remedy: {remedy}."))
    }

    /// What the client gets for `error`, if that is the server's way to say that `currval` or
    /// `lastval` has lost its value to a replay. Once that transaction may have committed, 40001
    /// would have the application repeat it, so the server's error stands.
    pub(super) fn forgotten_draw(&self, error: &ServerError) -> Option<Frame> {
        let is_forgotten = error.sqlstate() == OBJECT_NOT_IN_PREREQUISITE_STATE
            && self.work.sum.effects.contains(Effects::RECALLS_SEQUENCE)
            && self.work.exposed.is_none()
            && self.transaction.keys.has_discarded_sequences;
        let message = "a replay kept a generated key, so currval and lastval have no value; the \
                       transaction did not commit";
        is_forgotten
            .then(|| reply::own_error(Severity::Error, SERIALIZATION_FAILURE, message, None))
    }
}
