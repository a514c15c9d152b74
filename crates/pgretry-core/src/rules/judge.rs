//! From an error to its rule.

use super::custom::CustomRule;
use super::rule::{AtCommit, Class, Rule};
use super::server_error::ServerError;
use super::table;
use crate::engine::Engine;

/// Why an attempt failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause<'a> {
    /// The server sent an error.
    Server(&'a ServerError),
    /// The connection broke, or could not be made.
    ConnectionLost,
    /// One of the client's own time limits ran out.
    TimedOut,
    /// Time ran out in a queue of the client's own, before the server was involved.
    Queued,
    /// The node has turned read-only.
    NodeReadOnly,
    /// The server refused a ledger token as expired.
    TokenExpired,
    /// The work failed with an error that is not the server's, on a connection that still works.
    Application,
    /// The client refused to go on, for a reason that says nothing of the server's health.
    Refused,
    /// The ledger that a commit's marker was meant for has been replaced, dropped, locked or denied
    /// since the client last looked.
    LedgerChanged,
    /// One of the client's own look-ups failed before any work was sent.
    UpkeepFailed,
}

/// What the rule table says of one error.
#[derive(Clone, Copy, Debug)]
pub struct Verdict<'p> {
    rule: &'p Rule,
    at_commit: AtCommit,
    spent: bool,
    stale_statement: bool,
    pub(crate) shows_health: bool,
    /// The code says that the work committed, but CockroachDB does not seem to have sent it.
    pub(crate) borrowed_code: bool,
}

impl<'p> Verdict<'p> {
    /// The rule that matched.
    pub fn rule(&self) -> &'p Rule {
        self.rule
    }

    /// Whether, and on which schedule, the error is retried.
    pub fn class(&self) -> Class {
        self.rule.class
    }

    /// What the error proves if it answered COMMIT or an autocommit statement.
    pub fn at_commit(&self) -> AtCommit {
        self.at_commit
    }

    /// Whether the connection must be discarded.
    pub fn spends_connection(&self) -> bool {
        self.spent
    }

    /// Whether the server, or the pooler before it, is up but takes no more connections.
    #[doc(hidden)]
    pub fn is_at_capacity(&self) -> bool {
        self.rule.at_capacity
    }

    /// Whether a prepared statement has gone stale or missing, whichever rule of the policy matched.
    /// Another connection cures that at once or not at all, so a call allows only one more run.
    pub fn is_stale_statement(&self) -> bool {
        self.stale_statement
    }
}

/// A policy's rule table.
#[derive(Clone, Debug)]
pub(crate) struct Rules {
    custom: Vec<Rule>,
    built_in: Vec<Rule>,
}

impl Default for Rules {
    fn default() -> Self {
        Self { custom: Vec::new(), built_in: table::SERVER.to_vec() }
    }
}

impl Rules {
    /// The id may be that of a built-in rule, so that a new built-in rule breaks no policy.
    pub(crate) fn add(&mut self, rule: &CustomRule) -> Result<(), String> {
        let rule = rule.to_rule()?;
        if self.custom.iter().any(|other| other.id == rule.id) {
            return Err(format!("the id {} is taken by another rule", rule.id));
        }
        self.custom.push(rule);
        Ok(())
    }

    pub(crate) fn reclassify(&mut self, id: &str, class: Class) -> Result<(), String> {
        let Some(index) = table::SERVER.iter().position(|rule| rule.id == id) else {
            return Err(format!(
                "{id:?} is not a built-in rule about a server's error; `pgretry rules` lists them"
            ));
        };
        if table::SERVER[index].class == Class::Unfamiliar && class.is_retried() {
            return Err(format!(
                "{id} covers errors of which nothing is known, so it cannot be retried as a whole; \
                 add a rule for the code and message that you know"
            ));
        }
        self.built_in[index].class = class;
        Ok(())
    }

    /// In the order in which they are tried.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Rule> {
        let last = [&table::UNDOCUMENTED].into_iter().chain(table::CLIENT);
        self.custom.iter().chain(&self.built_in).chain(last)
    }

    pub(crate) fn judge(&self, cause: Cause<'_>, engine: Engine) -> Verdict<'_> {
        let (rule, shows_health) = match cause {
            Cause::Server(error) => return self.judge_server(error, engine),
            Cause::ConnectionLost => (&table::CONNECTION_LOST, true),
            Cause::TimedOut => (&table::TIMED_OUT, true),
            Cause::NodeReadOnly => (&table::NODE_READ_ONLY, true),
            Cause::Application => (&table::APPLICATION, true),
            Cause::Queued => (&table::QUEUED, false),
            Cause::TokenExpired => (&table::TOKEN_EXPIRED, false),
            Cause::Refused => (&table::REFUSED, false),
            Cause::LedgerChanged => (&table::LEDGER_CHANGED, false),
            Cause::UpkeepFailed => (&table::UPKEEP_FAILED, false),
        };
        Verdict {
            rule,
            at_commit: rule.at_commit,
            spent: rule.spent,
            stale_statement: false,
            shows_health,
            borrowed_code: false,
        }
    }

    fn judge_server(&self, error: &ServerError, engine: Engine) -> Verdict<'_> {
        let built_in = table::first_match(&self.built_in, error, engine);
        let at_commit = match built_in.at_commit {
            AtCommit::RolledBack if error.is_doubtful(engine) => AtCommit::InDoubt,
            as_listed => as_listed,
        };
        Verdict {
            rule: self.custom.iter().find(|rule| rule.matches(error)).unwrap_or(built_in),
            at_commit,
            spent: built_in.spent || error.is_fatal(),
            stale_statement: matches!(built_in.id(), table::STALE_PLAN | table::LOST_STATEMENT),
            shows_health: true,
            borrowed_code: at_commit == AtCommit::Committed
                && !engine.capabilities().commits_with_error
                && !error.message().starts_with("transaction committed"),
        }
    }
}
