//! An error's fields, and the doubt in them that its rule alone cannot see.

use std::fmt;

use crate::engine::Engine;
use crate::sqlstate::{self, class};

/// Words that cast doubt on a conflict: the commit may have gone through before time ran out.
const EXPIRY: [&str; 6] =
    ["expire", "expiry", "timeout", "timed out", "deadline", "unknown transaction"];

/// The classes that only a statement, constraint or trigger raises.
const STATEMENT_CLASSES: [&str; 9] = [
    class::FEATURE_NOT_SUPPORTED,
    class::CARDINALITY_VIOLATION,
    class::DATA_EXCEPTION,
    class::INTEGRITY_CONSTRAINT_VIOLATION,
    class::INVALID_TRANSACTION_STATE,
    class::INVALID_TRANSACTION_TERMINATION,
    class::SAVEPOINT_EXCEPTION,
    class::SYNTAX_OR_ACCESS_RULE,
    class::PLPGSQL_ERROR,
];

/// The classes and codes with which a server ends or refuses a session.
const CONNECTION_CODES: [&str; 4] = [class::CONNECTION_EXCEPTION, "53300", "57P", "25P03"];

/// What YugabyteDB adds as CONTEXT to any error that it meets with a stale catalog.
const STALE_CATALOG: &str =
    "Catalog Version Mismatch: A DDL occurred while processing this query. Try again.";

/// An error as the server sent it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerError {
    sqlstate: String,
    message: String,
    detail: Option<String>,
    context: Option<String>,
    fatal: bool,
}

impl ServerError {
    /// An error with this SQLSTATE and primary message.
    pub fn new(sqlstate: impl Into<String>, message: impl Into<String>) -> Self {
        let (sqlstate, message) = (sqlstate.into(), message.into());
        Self { sqlstate, message, detail: None, context: None, fatal: false }
    }

    /// Adds the DETAIL field. It can add doubt, but never makes an error retryable.
    #[must_use]
    pub fn with_detail(self, detail: Option<&str>) -> Self {
        Self { detail: detail.map(str::to_owned), ..self }
    }

    /// Adds the CONTEXT field, which the protocol calls "where". It never removes doubt, and makes
    /// an error retryable in one case: an XX000 that YugabyteDB puts down to a stale catalog.
    #[must_use]
    pub fn with_context(self, context: Option<&str>) -> Self {
        Self { context: context.map(str::to_owned), ..self }
    }

    /// Says whether the severity was FATAL or PANIC.
    #[must_use]
    pub fn with_fatal(self, fatal: bool) -> Self {
        Self { fatal, ..self }
    }

    /// The five-character code.
    pub fn sqlstate(&self) -> &str {
        &self.sqlstate
    }

    /// The primary message.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// The DETAIL field, which may echo user data.
    pub fn detail(&self) -> Option<&str> {
        self.detail.as_deref()
    }

    /// The CONTEXT field, which may echo user data and SQL.
    pub fn context(&self) -> Option<&str> {
        self.context.as_deref()
    }

    /// Whether the server ended the session.
    pub fn is_fatal(&self) -> bool {
        self.fatal
    }

    /// CONTEXT quotes the data and SQL that it echoes, so they cannot make up its whole last line.
    pub(super) fn blames_stale_catalog(&self) -> bool {
        let last_line = self.context().and_then(|context| context.lines().next_back());
        self.sqlstate == sqlstate::INTERNAL_ERROR
            && last_line.is_some_and(|line| line.eq_ignore_ascii_case(STALE_CATALOG))
            // The line is added to real damage too, if DDL happened to run at the time.
            && !self.speaks_of(&["corrupt"])
    }

    /// Whether an error with the code of a lost or refused connection is the statement's own. A pooler
    /// sends no CONTEXT. The other engines report trouble between their own nodes in this way, so
    /// there it must name a foreign server or a RAISE.
    pub(super) fn is_raised_by_statement(&self, engine: Engine) -> bool {
        let names_source = |context: &str| {
            let first = context.lines().next().unwrap_or_default();
            first.starts_with("remote SQL command:")
                || first.contains("dblink connection")
                || first.ends_with(" at RAISE")
        };
        let is_about_connection = CONNECTION_CODES.iter().any(|it| self.sqlstate.starts_with(it));
        let can = engine.capabilities();
        let is_one_server = can.is_postgres_server && can.commits_rows_together;
        !self.fatal
            && is_about_connection
            && self.context().is_some_and(|it| is_one_server || names_source(it))
    }

    fn speaks_of(&self, words: &[&str]) -> bool {
        let text =
            format!("{}\n{}", self.message, self.detail().unwrap_or_default()).to_lowercase();
        words.iter().any(|word| text.contains(word))
    }

    pub(super) fn is_doubtful(&self, engine: Engine) -> bool {
        let is_conflict = matches!(
            self.sqlstate(),
            sqlstate::SERIALIZATION_FAILURE | sqlstate::YUGABYTE_TRANSACTION_ABORTED
        );
        let can = engine.capabilities();
        self.fatal
            || (is_conflict && self.speaks_of(&EXPIRY))
            // lock_timeout is a signal, which the server may only notice after it has committed.
            || (self.sqlstate == sqlstate::LOCK_NOT_AVAILABLE && !self.message.starts_with("could not obtain lock"))
            || self.speaks_of(&["commit scope", "commit_scope"])
            || (can.has_commit_scopes && !self.is_rollback_on_pgd())
            // Citus commits on the worker before the coordinator looks for this conflict.
            || (!can.commits_rows_together && is_conflict && self.speaks_of(&["during commit"]))
    }

    /// EDB documents no code for a commit-scope timeout, so only well-known errors are believed.
    fn is_rollback_on_pgd(&self) -> bool {
        let well_known = match self.sqlstate() {
            sqlstate::SERIALIZATION_FAILURE => self.message.starts_with("could not serialize"),
            sqlstate::DEADLOCK_DETECTED => true,
            code => sqlstate::in_class(code, &STATEMENT_CLASSES),
        };
        well_known && !self.speaks_of(&["timeout", "timed out"])
    }
}

impl fmt::Display for ServerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let severity = if self.fatal { "FATAL" } else { "ERROR" };
        write!(f, "{severity} {}: {}", self.sqlstate, self.message)
    }
}
