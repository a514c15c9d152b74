//! How a transaction starts, and the settings that it starts with.

use std::time::Duration;

use super::text::literal;
use crate::settings::Isolation;

/// The terms of a BEGIN. Nothing in it takes a snapshot, unless a key's claim is about to.
#[derive(Debug, Default)]
pub struct Begin {
    pub isolation: Option<Isolation>,
    pub read_only: bool,
    /// `SET LOCAL` statements, each with its semicolon.
    pub locals: String,
    /// One of the locals can fail in a way that the caller must hear of.
    pub may_be_refused: bool,
    /// The timeouts among the application's locals, which stand in for the session's.
    pub(crate) own_timeouts: Vec<(String, Duration)>,
}

impl Begin {
    pub fn new(isolation: Option<Isolation>, read_only: bool) -> Self {
        Self { isolation, read_only, ..Self::default() }
    }

    /// Sets a timeout for this transaction, unless the session's own is stricter.
    pub fn limit(&mut self, setting: &str, limit: Duration, session: Option<Duration>) {
        let own = self.own_timeouts.iter().find(|(name, _)| name == setting);
        let session = own.map_or(session, |&(_, own)| (!own.is_zero()).then_some(own));
        if session.is_none_or(|session| limit < session) {
            self.locals += &format!("SET LOCAL {setting} = {};", Self::millis(limit));
        }
    }

    /// A timeout as the server takes it, for which zero would mean none.
    pub(crate) fn millis(limit: Duration) -> u128 {
        limit.as_millis().clamp(1, i32::MAX.unsigned_abs().into())
    }

    pub fn set(&mut self, setting: &str, value: &str) {
        self.locals += &format!("SET LOCAL {setting} = {};", literal(value));
    }

    pub fn commit_scope(&mut self, scope: Option<&str>) {
        if let Some(scope) = scope {
            self.set("bdr.commit_scope", scope);
            self.may_be_refused = true;
        }
    }

    /// What follows BEGIN or SET TRANSACTION.
    pub fn modes(&self) -> String {
        let mut modes = String::new();
        if let Some(isolation) = self.isolation {
            modes = format!(" ISOLATION LEVEL {}", isolation.as_sql());
        }
        if self.read_only {
            modes += " READ ONLY";
        }
        modes
    }

    pub fn sql(&self) -> String {
        let separator = if self.locals.is_empty() { "" } else { "; " };
        ["BEGIN", &self.modes(), separator, &self.locals].concat()
    }
}
