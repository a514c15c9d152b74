//! The names of pgretry's tables.

use pgretry_core::sqlstate;

use super::routines::{FILL_KEY, MARK_TOKEN, TAKE_KEY};
use crate::error::{ConfigError, Fault};

/// The format of the tables that this release reads and writes.
pub(super) const VERSION: u32 = 1;

pub(super) const INSTALLATION: &str = "installation";
pub(super) const LEDGER: &str = "commit_ledger";
pub(super) const KEYS: &str = "idempotency_keys";
pub(super) const MARK_COMMIT: &str = "mark_commit";

/// What a marker fails with. Casting one to a number is the cheapest way to raise an error that is
/// surely ours.
pub(crate) const TOKEN_EXPIRED: &str = "pgretry_token_expired";
pub(crate) const LEDGER_REPLACED: &str = "pgretry_ledger_replaced";

/// The tables' qualified and quoted names.
#[derive(Clone)]
pub(crate) struct Tables {
    pub(crate) schema: String,
    pub(crate) installation: String,
    pub(crate) ledger: String,
    pub(crate) keys: String,
    /// The procedure that inserts a token, on PostgreSQL.
    pub(crate) mark_commit: String,
    /// The functions that insert a token, claim a key and store its result, on PostgreSQL.
    pub(crate) mark_token: String,
    pub(crate) take_key: String,
    pub(crate) fill_key: String,
}

impl Default for Tables {
    fn default() -> Self {
        Self::in_schema("pgretry")
    }
}

impl Tables {
    pub(crate) fn new(schema: &str) -> Result<Self, ConfigError> {
        let plain =
            schema.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'_');
        if !plain || !(1..=63).contains(&schema.len()) || schema.starts_with("pg_") {
            return Err(ConfigError(
                "schema: must have 1 to 63 lower-case letters, digits or underscores, and must \
                 not start with pg_"
                    .to_owned(),
            ));
        }
        Ok(Self::in_schema(schema))
    }

    fn in_schema(schema: &str) -> Self {
        let name = |table| format!("\"{schema}\".{table}");
        Self {
            schema: schema.to_owned(),
            installation: name(INSTALLATION),
            ledger: name(LEDGER),
            keys: name(KEYS),
            mark_commit: name(MARK_COMMIT),
            mark_token: name(MARK_TOKEN),
            take_key: name(TAKE_KEY),
            fill_key: name(FILL_KEY),
        }
    }

    /// Fails at once where writing a marker would wait for a lock on a whole table.
    pub(crate) fn lock_now_sql(&self) -> String {
        format!(
            "LOCK {} IN ROW EXCLUSIVE MODE NOWAIT; LOCK {} IN ACCESS SHARE MODE NOWAIT",
            self.ledger, self.installation
        )
    }

    /// Whether the error names something that a marker uses.
    pub(crate) fn is_about_ledger(&self, fault: &Fault) -> bool {
        self.is_named_in(fault, &[LEDGER, MARK_COMMIT, MARK_TOKEN])
    }

    /// Whether the error names something that a key's routines use.
    pub(crate) fn is_about_keys(&self, fault: &Fault) -> bool {
        self.is_named_in(fault, &[KEYS, TAKE_KEY, FILL_KEY])
    }

    fn is_named_in(&self, fault: &Fault, names: &[&str]) -> bool {
        // As whole words, which `app_installations` or `pgretry_jobs` is not.
        let message = fault.server.as_deref().map_or("", |error| error.message());
        let mut words = message.split(|c: char| !c.is_alphanumeric() && c != '_');
        words.any(|word| names.contains(&word) || word == INSTALLATION || word == self.schema)
    }

    pub(crate) fn remedy(&self, problem: &str) -> String {
        format!("{problem}; {}, and {}", self.install_remedy(), self.grant_remedy())
    }

    pub(super) fn install_remedy(&self) -> String {
        format!(
            "create the tables in schema {} with Db::install or `pgretry ledger install`",
            self.schema
        )
    }

    pub(super) fn grant_remedy(&self) -> String {
        format!(
            "grant the role that logs in USAGE on schema {}, SELECT on {INSTALLATION}, and SELECT, \
             INSERT, UPDATE and DELETE on {LEDGER} and {KEYS}, as \
             `pgretry ledger install --grant ROLE` does",
            self.schema
        )
    }
}

pub(crate) fn is_missing(fault: &Fault) -> bool {
    matches!(fault.sqlstate(), Some(sqlstate::UNDEFINED_TABLE | sqlstate::INVALID_SCHEMA_NAME))
}
