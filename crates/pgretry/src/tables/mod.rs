//! pgretry's tables: their names, and whether this role can use them.

mod install;
mod prune;

use serde_json::Value;
use uuid::Uuid;

pub(crate) use install::install;
pub use install::install_sql;
pub(crate) use prune::{Pruner, count_backlog, prune};

use crate::fault::Fault;
use crate::nodes::Side;
use crate::{ConfigError, Engine};

/// The format of the tables that this release reads and writes.
const VERSION: u32 = 1;

/// How many rows of each table a look at a node may read.
const BACKLOG_SAMPLE: u64 = 100;

const INSTALLATION: &str = "installation";
const LEDGER: &str = "commit_ledger";
const KEYS: &str = "idempotency_keys";
const RECORD_COMMIT: &str = "record_commit";

/// The tables' qualified and quoted names.
pub(crate) struct Tables {
    schema: String,
    pub(crate) installation: String,
    pub(crate) ledger: String,
    pub(crate) keys: String,
    /// The procedure that inserts a token, on PostgreSQL.
    pub(crate) record_commit: String,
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
            record_commit: name(RECORD_COMMIT),
        }
    }

    /// A JSON object with each table that exists, and whether this role can use it.
    pub(crate) fn privileges_sql(&self) -> String {
        format!(
            "SELECT json_object_agg(c.relname, has_schema_privilege(n.oid, 'USAGE') \
             AND has_table_privilege(c.oid, 'SELECT') AND (c.relname = '{INSTALLATION}' \
             OR has_table_privilege(c.oid, 'INSERT') AND has_table_privilege(c.oid, 'UPDATE') \
             AND has_table_privilege(c.oid, 'DELETE'))) \
             FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace \
             WHERE n.nspname = '{}' AND c.relname IN ('{INSTALLATION}', '{LEDGER}', '{KEYS}')",
            self.schema
        )
    }

    pub(crate) fn is_about_ledger(&self, fault: &Fault) -> bool {
        let denied = fault.sqlstate() == Some("42501");
        let no_procedure = fault.sqlstate() == Some("42883") && fault.mentions(RECORD_COMMIT);
        let ours = [LEDGER, RECORD_COMMIT, &self.schema].iter().any(|name| fault.mentions(name));
        no_procedure || ((denied || is_missing(fault)) && ours)
    }

    fn can_record_sql(&self) -> String {
        format!(
            "SELECT has_function_privilege(p.oid, 'EXECUTE')::text FROM pg_catalog.pg_proc p \
             JOIN pg_catalog.pg_namespace n ON n.oid = p.pronamespace \
             WHERE n.nspname = '{}' AND p.proname = '{RECORD_COMMIT}'",
            self.schema
        )
    }

    pub(crate) fn remedy(&self, problem: &str) -> String {
        format!("{problem}; {}, and {}", self.install_remedy(), self.grant_remedy())
    }

    fn install_remedy(&self) -> String {
        format!(
            "create the tables in schema {} with Db::install or `pgretry ledger install`",
            self.schema
        )
    }

    fn grant_remedy(&self) -> String {
        format!(
            "grant this role USAGE on schema {}, SELECT on {INSTALLATION}, and SELECT, INSERT, \
             UPDATE and DELETE on {LEDGER} and {KEYS}",
            self.schema
        )
    }
}

pub(crate) fn is_missing(fault: &Fault) -> bool {
    matches!(fault.sqlstate(), Some("42P01" | "3F000"))
}

/// The one row of the installation table.
#[derive(Clone)]
pub(crate) struct Installation {
    pub(crate) id: Uuid,
    pub(crate) token_seconds: u64,
    pub(crate) grace_seconds: u64,
}

/// What one node has. An error says why a table cannot be used, and what to do.
pub(crate) struct Installed {
    pub(crate) version: Option<u32>,
    pub(crate) ledger: Result<Installation, String>,
    pub(crate) keys: Result<Installation, String>,
    /// The ledger's procedure exists, and this role may call it.
    pub(crate) can_record: bool,
    /// All three tables exist, whoever may use them.
    complete: bool,
    /// There are rows to prune.
    backlog: bool,
}

impl Installed {
    pub(crate) async fn read(
        side: &mut Side<'_>,
        tables: &Tables,
        engine: Engine,
        privileges: &Value,
    ) -> Result<Self, Fault> {
        let usable = |table: &str| match privileges[table].as_bool() {
            Some(true) => Ok(()),
            Some(false) => Err(format!("this role may not use {table}; {}", tables.grant_remedy())),
            None => Err(format!("{table} does not exist; {}", tables.install_remedy())),
        };
        let mut row = Value::Null;
        if usable(INSTALLATION).is_ok() {
            let sql = format!("SELECT row_to_json(i)::text FROM {} i", tables.installation);
            let reply = side.text(&sql, &[]).await?.unwrap_or_default();
            row = serde_json::from_str(&reply).unwrap_or_default();
        }
        let version = row["version"].as_u64().and_then(|version| version.try_into().ok());
        let installation = usable(INSTALLATION).and_then(|()| match version {
            Some(other) if other != VERSION => Err(format!(
                "the tables have format {other}, and this release knows {VERSION}; upgrade pgretry"
            )),
            _ => Installation::parse(&row).ok_or_else(|| {
                format!("{INSTALLATION} has no valid row; {}", tables.install_remedy())
            }),
        });
        let ledger = usable(LEDGER).and(installation.clone());
        let can_record = engine == Engine::Postgres
            && ledger.is_ok()
            && side.text(&tables.can_record_sql(), &[]).await?.as_deref() == Some("true");
        let mut installed = Self {
            version,
            ledger,
            can_record,
            keys: usable(KEYS).and(installation),
            complete: [INSTALLATION, LEDGER, KEYS].iter().all(|t| privileges[t].is_boolean()),
            backlog: false,
        };
        installed.backlog =
            count_backlog(side, tables, &installed, engine, BACKLOG_SAMPLE).await? > Some(0);
        Ok(installed)
    }

    fn installation(&self) -> Option<&Installation> {
        self.ledger.as_ref().or(self.keys.as_ref()).ok()
    }
}

impl Installation {
    fn parse(row: &Value) -> Option<Self> {
        Some(Self {
            id: row["id"].as_str()?.parse().ok()?,
            token_seconds: row["token_seconds"].as_u64()?,
            grace_seconds: row["grace_seconds"].as_u64()?,
        })
    }
}
