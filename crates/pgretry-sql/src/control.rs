//! Transaction control: BEGIN, COMMIT, ROLLBACK and savepoints.

use super::statements::{Statement, Terminator};
use super::token::Token;

/// What a statement does to the transaction block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Control {
    /// It is not transaction control.
    #[default]
    None,
    /// BEGIN, or any statement that starts with START.
    Begin,
    /// COMMIT or END.
    Commit {
        /// It has AND CHAIN.
        chain: bool,
    },
    /// ROLLBACK or ABORT.
    Rollback {
        /// It has AND CHAIN.
        chain: bool,
    },
    /// SAVEPOINT or RELEASE.
    Savepoint,
    /// ROLLBACK TO a savepoint.
    RollbackTo,
}

impl Control {
    /// Reads a statement. `None` is for a statement of two-phase commit, and for a COMMIT or
    /// ROLLBACK that is malformed.
    pub fn of(statement: &Statement<'_>) -> Option<Self> {
        let first = &statement.first;
        if first.is_any(&["BEGIN", "START"]) {
            Some(Self::Begin)
        } else if first.is_any(&["COMMIT", "END", "ROLLBACK", "ABORT"]) {
            ending(statement)
        } else if first.is_any(&["SAVEPOINT", "RELEASE"]) {
            Some(Self::Savepoint)
        } else if first.is("PREPARE") && statement.prepares_transaction() {
            None
        } else {
            Some(Self::None)
        }
    }

    /// Whether it is a COMMIT, or a ROLLBACK of the whole transaction.
    pub fn ends_transaction(self) -> bool {
        matches!(self, Self::Commit { .. } | Self::Rollback { .. })
    }
}

/// Only exact forms count, since the proxy may have to answer for them.
fn ending(statement: &Statement<'_>) -> Option<Control> {
    let mut rest = statement.tokens().skip(1).peekable();
    rest.next_if(|token| token.is_any(&["WORK", "TRANSACTION"]));
    let rest: Vec<Token<'_>> = rest.take(4).collect();
    let is = |words: &[&str]| {
        rest.len() == words.len() && rest.iter().zip(words).all(|(token, word)| token.is(word))
    };
    let commits = statement.first.is_any(&["COMMIT", "END"]);
    let chain = is(&["AND", "CHAIN"]);
    if !commits && rest.first().is_some_and(|token| token.is("TO")) {
        return Some(Control::RollbackTo);
    }
    let is_exact = (chain || is(&[]) || is(&["AND", "NO", "CHAIN"]))
        && matches!(statement.ending, Terminator::Semicolon | Terminator::EndOfText);
    is_exact.then_some(if commits {
        Control::Commit { chain }
    } else {
        Control::Rollback { chain }
    })
}
