//! Deciding whether a statement's values can be kept, and writing the statement that keeps them.

use pgretry_sql::{Insert, Nextval, Statements, Strings, Supplied};

use super::catalog::{Position, Table, TableColumn};
use super::constant::Constant;
use super::generator::Generator;
use crate::protocol::frame::Frame;
use crate::protocol::reply::{self, Column};
use crate::reason::KeyRefusal;

/// A statement of a form that can be rewritten.
pub(crate) enum Shape<'a> {
    Insert(Insert, &'a [u8]),
    Nextval(Nextval<'a>),
}

/// What is known of one run of a statement.
pub(crate) struct RewriteFacts<'a> {
    /// What the client was shown.
    pub(crate) rows: &'a [Frame],
    pub(crate) columns: &'a [Column],
    pub(crate) table: &'a Table,
    /// The server has surely run since then, so its sequences have forgotten nothing.
    pub(crate) is_same_server: bool,
    /// No sequence of this engine forgets a value, whatever becomes of a server.
    pub(crate) has_replicated_sequences: bool,
    /// The transaction holds DDL, which may have restarted a sequence.
    pub(crate) has_altered: bool,
    pub(crate) keeps_times: bool,
}

pub(crate) struct Rewrite {
    pub(crate) sql: Vec<u8>,
    /// It leaves out a draw from a sequence, which `currval` and `lastval` would miss.
    pub(crate) skips_sequence: bool,
    /// What to blame if its results differ all the same.
    pub(crate) suspect: KeyRefusal,
}

impl<'a> Shape<'a> {
    pub(crate) fn read(text: &'a [u8], strings: Strings) -> Option<Self> {
        let only = Statements::new(text, strings).only()?;
        let insert = Insert::read(&only).map(|insert| Self::Insert(insert, text));
        insert.or_else(|| Nextval::read(&only).map(Self::Nextval))
    }

    pub(crate) fn rewrite(&self, facts: &RewriteFacts<'_>) -> Result<Rewrite, KeyRefusal> {
        let rewrite = match self {
            Self::Insert(insert, text) => rewrite_insert(insert, text, facts)?,
            Self::Nextval(nextval) => rewrite_nextval(nextval, facts)?,
        };
        require(!rewrite.skips_sequence || facts.table.recalls_nothing, KeyRefusal::Currval)?;
        Ok(rewrite)
    }
}

fn require(holds: bool, otherwise: KeyRefusal) -> Result<(), KeyRefusal> {
    if holds { Ok(()) } else { Err(otherwise) }
}

/// No index is known to guard this value, so only the server that gave it out may repeat it.
fn rewrite_nextval(nextval: &Nextval<'_>, facts: &RewriteFacts<'_>) -> Result<Rewrite, KeyRefusal> {
    let is_remembered = facts.is_same_server || facts.has_replicated_sequences;
    require(is_remembered && !facts.has_altered, KeyRefusal::ServerChanged)?;
    let constant = constant(facts, (0, 0), Generator::Sequence).ok_or(KeyRefusal::OddValue)?;
    let sql = nextval.answering(&constant.sql());
    Ok(Rewrite { sql, skips_sequence: true, suspect: KeyRefusal::SequenceBehind })
}

fn rewrite_insert(
    insert: &Insert,
    text: &[u8],
    facts: &RewriteFacts<'_>,
) -> Result<Rewrite, KeyRefusal> {
    let table = facts.table;
    require(!table.columns.is_empty(), KeyRefusal::NotGenerated)?;
    require(table.is_plain, KeyRefusal::NotATable)?;
    let names: Vec<&[u8]> = table.columns.iter().map(|column| &column.name[..]).collect();
    let mut supplied = Vec::new();
    let mut returns_time = false;
    let mut skips_sequence = false;
    let mut needs_overriding = false;
    for column in &table.columns {
        let is_it = |returned: &Column| returned.table != 0 && returned.number == column.number;
        let Some((at, generator)) = facts.columns.iter().position(is_it).zip(column.generator)
        else {
            continue;
        };
        let has_default = |row: &usize| insert.has_default(*row, &column.name, &names);
        let rows: Vec<_> = (0..facts.rows.len()).filter(has_default).collect();
        if rows.is_empty() {
            continue;
        }
        if generator == Generator::Time && !facts.keeps_times {
            returns_time = true;
            continue;
        }
        require(column.may_insert, KeyRefusal::NoPrivilege)?;
        match insert.row_count() {
            Some(count) => require(count == facts.rows.len(), KeyRefusal::OddValue)?,
            // A row that the client has not seen would get NULL, which must fail.
            None => require(column.refuses_null, KeyRefusal::Shape)?,
        }
        let constants = rows.into_iter().map(|row| constant(facts, (row, at), generator));
        let constants: Vec<_> = constants.collect::<Option<_>>().ok_or(KeyRefusal::OddValue)?;
        if generator == Generator::Sequence {
            check_sequence(column, &constants, facts)?;
            skips_sequence = true;
        }
        needs_overriding |= column.refuses_values;
        let constants = constants.iter().map(Constant::sql).collect();
        supplied.push(Supplied { name: &column.name, constants });
    }
    let or_time = |refusal| if returns_time { KeyRefusal::Time } else { refusal };
    require(!supplied.is_empty(), or_time(KeyRefusal::NotGenerated))?;
    let sql = insert.supplying(text, &names, &supplied, needs_overriding);
    Ok(Rewrite { sql, skips_sequence, suspect: or_time(KeyRefusal::Rejected) })
}

/// One value of those that the client was shown.
fn constant(
    facts: &RewriteFacts<'_>,
    (row, at): (usize, usize),
    generator: Generator,
) -> Option<Constant> {
    let value = (*reply::values(facts.rows.get(row)?)?.get(at)?)?;
    Constant::read(value, facts.columns.get(at)?, generator)
}

/// A crash or a failover can make a sequence forget a value and give it to another session. No index
/// helps then, since that session may write its row later, over ours.
///
/// On the same server, a sequence that was set back must be past the value again.
fn check_sequence(
    column: &TableColumn,
    constants: &[Constant],
    facts: &RewriteFacts<'_>,
) -> Result<(), KeyRefusal> {
    require(column.is_unique, KeyRefusal::NoUniqueIndex)?;
    let sequence = column.sequence.as_ref().ok_or(KeyRefusal::NotGenerated)?;
    let never_repeats = matches!(sequence.position, Position::NeverRepeats);
    require(facts.is_same_server || never_repeats, KeyRefusal::ServerChanged)?;
    require(!facts.has_altered || !sequence.is_shared, KeyRefusal::ServerChanged)?;
    let last = match sequence.position {
        Position::Hidden | Position::NeverRepeats => {
            return require(!facts.has_altered, KeyRefusal::ServerChanged);
        }
        Position::Unused => return Err(KeyRefusal::SequenceBehind),
        Position::At(last) => last,
    };
    let is_drawn = |value| if sequence.ascends { value <= last } else { value >= last };
    let are_drawn = constants.iter().all(|constant| constant.number().is_some_and(is_drawn));
    require(are_drawn, KeyRefusal::SequenceBehind)
}
