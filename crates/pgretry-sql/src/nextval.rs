//! `SELECT nextval(..)` alone, as Hibernate sends it before an INSERT.

use super::routines::name_of;
use super::statements::Statement;
use super::token::Kind;

/// A statement that only draws one value from a sequence.
#[derive(Debug)]
pub struct Nextval<'a> {
    /// A string or a parameter.
    sequence: &'a [u8],
    column: &'a [u8],
}

impl<'a> Nextval<'a> {
    /// Reads a statement. `None` for any other form.
    pub fn read(statement: &Statement<'a>) -> Option<Self> {
        let mut tokens = statement.tokens().peekable();
        let mut word = |word| tokens.next_if(|token| token.is(word));
        word("SELECT")?;
        if word("pg_catalog").is_some() {
            word(".")?;
        }
        word("nextval")?;
        word("(")?;
        let sequence = tokens.next_if(|t| matches!(t.kind, Kind::String | Kind::Parameter))?.text;
        let mut word = |word| tokens.next_if(|token| token.is(word));
        if word("::").is_some() {
            word("regclass")?;
        }
        word(")")?;
        let column = match word("AS") {
            Some(_) => tokens.next_if(|token| name_of(token).is_some())?.text,
            None => b"nextval",
        };
        tokens.next().is_none().then_some(Self { sequence, column })
    }

    /// A statement that answers with `constant`, or with NULL if the sequence has been set back.
    pub fn answering(&self, constant: &str) -> Vec<u8> {
        let start = format!(
            "SELECT CASE WHEN (SELECT CASE WHEN seqincrement OPERATOR(pg_catalog.>) 0 \
             THEN drawn OPERATOR(pg_catalog.>=) {constant} \
             ELSE drawn OPERATOR(pg_catalog.<=) {constant} END FROM pg_catalog.pg_sequence, \
             pg_catalog.pg_sequence_last_value(seqrelid) AS drawn \
             WHERE seqrelid OPERATOR(pg_catalog.=) ("
        );
        let rest = format!(")::pg_catalog.regclass) THEN {constant} END AS ");
        [start.as_bytes(), self.sequence, rest.as_bytes(), self.column].concat()
    }
}
