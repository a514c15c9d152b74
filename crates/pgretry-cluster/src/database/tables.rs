//! The names of pgretry's tables.

use pgretry_core::sqlstate;

use super::routines::{FILL_CLAIM, FINISH_MARKER, INSTALLATION_ID, MARK_TOKEN, TAKE_CLAIM};
use crate::error::{ConfigError, Fault};

/// The format that this release installs. It also uses tables of format 1, without their routines.
pub const VERSION: u32 = 2;

pub const DEFAULT_SCHEMA: &str = "pgretry";

pub(super) const INSTALLATION: &str = "installation";
pub(super) const LEDGER: &str = "commit_ledger";
pub(super) const KEYS: &str = "idempotency_keys";

/// What a marker fails with. Casting one to a number is the cheapest way to raise an error that is
/// surely ours.
pub(crate) const TOKEN_EXPIRED: &str = "pgretry_token_expired";
pub(crate) const LEDGER_REPLACED: &str = "pgretry_ledger_replaced";

/// The tables' qualified and quoted names, and who may control them.
#[derive(Clone)]
pub struct Tables {
    pub schema: String,
    pub installation: String,
    pub ledger: String,
    pub keys: String,
    /// The function that inserts a token, on PostgreSQL.
    pub(crate) mark_token: String,
    /// The functions that a marker calls, on PostgreSQL.
    pub(crate) installation_id: String,
    pub(crate) finish_marker: String,
    /// The functions that write the library's keys, on PostgreSQL.
    pub(crate) take_claim: String,
    pub(crate) fill_claim: String,
    /// Those that the user has named.
    pub(super) trusted_roles: Vec<String>,
}

impl Default for Tables {
    fn default() -> Self {
        Self::in_schema(DEFAULT_SCHEMA)
    }
}

impl Tables {
    pub fn new(schema: &str) -> Result<Self, ConfigError> {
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
            mark_token: name(MARK_TOKEN),
            installation_id: name(INSTALLATION_ID),
            finish_marker: name(FINISH_MARKER),
            take_claim: name(TAKE_CLAIM),
            fill_claim: name(FILL_CLAIM),
            trusted_roles: Vec::new(),
        }
    }

    pub fn trusting(self, trusted_roles: Vec<String>) -> Result<Self, ConfigError> {
        trusted_roles.iter().try_for_each(|role| check_role_name(role)).map_err(ConfigError)?;
        Ok(Self { trusted_roles, ..self })
    }

    /// The FROM and WHERE of a query for the tables' rows in `pg_class`, as `c`.
    pub(super) fn relations_sql(&self) -> String {
        format!(
            "FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
             WHERE n.nspname = '{}' AND c.relname IN ('{INSTALLATION}', '{LEDGER}', '{KEYS}')",
            self.schema
        )
    }

    /// Fails at once where writing a marker would wait for a lock on a whole table.
    pub(crate) fn lock_now_sql(&self) -> [String; 2] {
        [
            format!("LOCK {} IN ROW EXCLUSIVE MODE NOWAIT", self.ledger),
            format!("LOCK {} IN ACCESS SHARE MODE NOWAIT", self.installation),
        ]
    }

    /// Whether the error names something that a marker uses.
    pub(crate) fn is_about_ledger(&self, fault: &Fault) -> bool {
        // As whole words, which `app_installations` or `pgretry_jobs` is not.
        let message = fault.server.as_deref().map_or("", |error| error.message());
        let mut words = message.split(|c: char| !c.is_alphanumeric() && c != '_');
        let ours = [LEDGER, MARK_TOKEN, INSTALLATION, INSTALLATION_ID, FINISH_MARKER, &self.schema];
        words.any(|word| ours.contains(&word))
    }

    pub fn remedy(&self, problem: &str) -> String {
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

pub fn check_role_name(role: &str) -> Result<(), String> {
    // The server would cut a longer name short, perhaps to another role's.
    if !(1..=63).contains(&role.len()) || role.contains(char::is_control) {
        return Err("role: must have 1 to 63 bytes, and no control character".to_owned());
    }
    // Even in quotes, it means everyone.
    if role.eq_ignore_ascii_case("public") {
        return Err("role: `public` would let every role forge a commit; name one role".to_owned());
    }
    Ok(())
}

pub(crate) fn is_missing(fault: &Fault) -> bool {
    matches!(fault.sqlstate(), Some(sqlstate::UNDEFINED_TABLE | sqlstate::INVALID_SCHEMA_NAME))
}
