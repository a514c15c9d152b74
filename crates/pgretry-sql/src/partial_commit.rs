//! What a text does, as far as its keywords tell. What a function or trigger does is not seen.

use pgretry_core::Engine;

use super::effects::Effects;
use super::lexer::{Lexer, Strings};
use super::statements::{Statement, Statements, Terminator};
use super::token::Kind;

/// `pg_stat_activity` keeps 1,023 bytes by default, less the start of a character that is cut.
const MIN_CUT_TEXT_LEN: usize = 1020;

/// Whether an error from this text, sent in autocommit on PostgreSQL, may follow a commit.
///
/// The text may be cut short at 1 kB. It is judged by the statements in sight, and the answer is
/// `true` if there is none, or if the cut hides what the last one is. An empty text gives `false`.
pub fn commits_inside(sql: &[u8]) -> bool {
    let may_be_cut = sql.len() >= MIN_CUT_TEXT_LEN;
    let has_statement = Lexer::new(sql, Strings::Standard).any(|t| !t.is_blank() && !t.is(";"));
    (!has_statement && !sql.is_empty())
        || any_statement(sql, |statement| {
            statement.commits_inside()
                || statement.first.kind == Kind::Comment
                || (may_be_cut && is_cut_too_early(statement, sql.len()))
        })
}

/// [`commits_inside`] for any engine.
pub fn commits_inside_on(sql: &[u8], engine: Engine) -> bool {
    let mut effects = Effects::empty();
    effects.set(Effects::CHANGES_SCHEMA, changes_schema(sql));
    // Any COPY counts as a write, since a cut may hide its direction.
    effects.set(Effects::COPIES | Effects::WRITES, copies(sql));
    commits_inside(sql)
        || effects
            .on(engine, Effects::empty())
            .intersects(Effects::MAY_COMMIT | Effects::STANDS_ALONE)
}

/// Whether any statement is DDL or TRUNCATE.
pub fn changes_schema(sql: &[u8]) -> bool {
    any_statement(sql, |statement| statement.changes_schema())
}

/// Whether any statement is COPY.
pub fn copies(sql: &[u8]) -> bool {
    any_statement(sql, |statement| statement.first.is("COPY"))
}

/// The session's `standard_conforming_strings` is not known, so either reading counts.
fn any_statement(sql: &[u8], test: impl Fn(&Statement<'_>) -> bool) -> bool {
    let holds = |strings| Statements::new(sql, strings).any(|statement| test(&statement));
    holds(Strings::Standard) || (sql.contains(&b'\\') && holds(Strings::Escaped))
}

/// Whether more text could still make this a statement that commits inside itself.
fn is_cut_too_early(statement: &Statement<'_>, cut: usize) -> bool {
    const MAX_HEAD_LEN: usize = ["CREATE", "UNIQUE", "INDEX", "CONCURRENTLY"].len();
    let first = &statement.first;
    statement.ending == Terminator::EndOfText
        && (first.end() == cut
            || first.is("ALTER")
            || (first.is_any(&["CREATE", "DROP", "PREPARE"])
                && statement.tokens().nth(MAX_HEAD_LEN).is_none()))
}

impl Statement<'_> {
    /// Whether it commits, or outside a transaction block can do work that its failure leaves done.
    pub fn commits_inside(&self) -> bool {
        const MAINTENANCE: &[&str] =
            &["VACUUM", "ANALYZE", "ANALYSE", "CLUSTER", "REINDEX", "REPACK"];
        // These also change files or another server, which no rollback undoes.
        const BEYOND_ONE_DATABASE: &[&str] = &["DATABASE", "TABLESPACE", "SUBSCRIPTION", "SYSTEM"];
        let is_definition = self.first.is_any(&["CREATE", "ALTER", "DROP", "REFRESH"]);
        self.first.is_any(&["CALL", "DO", "COMMIT", "END"])
            || self.first.is_any(MAINTENANCE)
            || self.prepares_transaction()
            || (is_definition && self.tokens().any(|word| word.is("CONCURRENTLY")))
            || (is_definition
                && self.tokens().nth(1).is_some_and(|t| t.is_any(BEYOND_ONE_DATABASE)))
    }

    /// Whether it is PREPARE TRANSACTION, and not the PREPARE of a statement named "transaction".
    pub fn prepares_transaction(&self) -> bool {
        self.starts_with(&["PREPARE", "TRANSACTION"])
            && !self.tokens().nth(2).is_some_and(|next| next.is_any(&["AS", "("]))
    }

    /// Whether it is DDL or TRUNCATE.
    pub fn changes_schema(&self) -> bool {
        const DDL: &[&str] = &[
            "ALTER", "CLUSTER", "COMMENT", "CREATE", "DROP", "GRANT", "IMPORT", "REASSIGN",
            "REFRESH", "REINDEX", "REPACK", "REVOKE", "SECURITY", "TRUNCATE",
        ];
        let holds_query = self.first.is_any(&["SELECT", "WITH", "(", "EXPLAIN", "PREPARE"]);
        self.first.is_any(DDL) || (holds_query && self.creates_table_from_query())
    }

    /// SELECT INTO, or a CREATE TABLE AS that EXPLAIN ANALYZE runs.
    fn creates_table_from_query(&self) -> bool {
        // After AS or a dot, even a reserved word is a name.
        let mut latest = self.first;
        self.tokens().any(|token| {
            let previous = std::mem::replace(&mut latest, token);
            token.is_any(&["CREATE", "INTO"]) && !previous.is_any(&["INSERT", "MERGE", "AS", "."])
        })
    }
}
