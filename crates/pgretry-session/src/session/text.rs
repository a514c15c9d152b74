//! Reading the SQL of one request.

use std::collections::VecDeque;

use pgretry_sql::{Control, Effects, StatementInfo, Statements};

use super::host::Host;
use super::parameters::Meaning;
use super::restorable::{Change, Restorable};
use crate::protocol::reply::Block;

/// The most routines of one request that the catalog is asked about.
const MOST_LOOKED_UP: usize = 256;

pub(super) struct Reader<'a> {
    pub(super) host: &'a dyn Host,
    pub(super) parameters: Meaning,
    /// The routines that the catalog has been asked about, and then the others that the host did
    /// not know.
    pub(super) unknown: Vec<String>,
}

impl Reader<'_> {
    /// Calls `visit` with each statement's intent and offset.
    pub(super) fn read(&mut self, sql: Option<&[u8]>, mut visit: impl FnMut(StatementInfo, usize)) {
        let Some(sql) = sql.filter(|sql| !self.parameters.has_unsafe_encoding || sql.is_ascii())
        else {
            return visit(StatementInfo::unreadable(), 0);
        };
        for statement in Statements::new(sql, self.parameters.strings) {
            let intent = StatementInfo::of(&statement, sql, &mut |name| self.routine(name));
            visit(intent, statement.first.start);
        }
    }

    fn routine(&mut self, name: &str) -> Effects {
        self.host.routine(name).unwrap_or_else(|| {
            if self.unknown.len() < MOST_LOOKED_UP && !self.unknown.iter().any(|n| n == name) {
                self.unknown.push(name.to_owned());
            }
            Effects::UNREAD_ROUTINE
        })
    }
}

/// A statement's effects, with those of the prepared statement that it runs.
pub(super) fn effects_of(intent: &StatementInfo, session: &Restorable) -> Effects {
    let Some(name) = &intent.executes else { return intent.effects };
    intent.effects
        | match session.statement(name) {
            Some(prepared) if prepared.intent.edit.is_some() => StatementInfo::unreadable().effects,
            Some(prepared) if prepared.intent.control == Control::None => prepared.intent.effects,
            _ => StatementInfo::unknown().effects,
        }
}

/// A simple query, apart from a COMMIT or ROLLBACK that is its last statement.
#[derive(Default)]
pub(super) struct Query {
    pub(super) statements: usize,
    pub(super) begins: bool,
    /// It has transaction control other than BEGIN.
    pub(super) controls: bool,
    /// It commits or rolls back before its last statement.
    pub(super) ends_inside: bool,
    /// Its statements' effects, in order and without repeats.
    pub(super) effects: Vec<Effects>,
    /// The status that its last BEGIN, COMMIT or ROLLBACK leads to.
    pub(super) block_after: Option<Block>,
    pub(super) changes: VecDeque<(usize, Change)>,
    /// The prepared statements that it runs.
    pub(super) executes: Vec<Vec<u8>>,
    /// That last statement, and its offset.
    pub(super) ending: Option<(Control, usize)>,
}

impl Query {
    pub(super) fn add(&mut self, intent: StatementInfo, offset: usize, session: &Restorable) {
        self.block_after = match intent.control {
            Control::Commit { chain: false } | Control::Rollback { chain: false } => {
                Some(Block::Idle)
            }
            Control::Begin | Control::Commit { .. } | Control::Rollback { .. } => Some(Block::Open),
            _ => self.block_after,
        };
        let effects = effects_of(&intent, session);
        if self.effects.last() != Some(&effects) {
            self.effects.push(effects);
        }
        if self.ending.take().is_some() {
            (self.ends_inside, self.statements) = (true, self.statements + 1);
        }
        if intent.control.ends_transaction() {
            self.ending = Some((intent.control, offset));
            return;
        }
        self.executes.extend(intent.executes);
        self.begins |= intent.control == Control::Begin;
        self.controls |= matches!(intent.control, Control::Savepoint | Control::RollbackTo);
        self.changes.extend(intent.edit.map(|edit| (self.statements, Change::Sql(edit))));
        self.statements += 1;
    }
}
