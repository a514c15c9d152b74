//! The SQL that creates the tables, or brings those of format 1 to format 2.

use pgretry_core::Engine;
use pgretry_core::capabilities::{Ddl, Routines};
use pgretry_core::sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE as REFUSED;

use super::protection::{TRIGGER_FUNCTION, create_triggers_sql, revoke_stray_grants_block};
use super::routines::{create_routines_sql, drop_retired_sql, signatures};
use super::tables::{KEYS, LEDGER, Tables, VERSION};
use super::trust::TrustCheck;
use crate::error::ConfigError;
use crate::sql::{EQ, LT, SECURE_PATH};

/// The SQL that `Db::install` runs, for an application's own migrations. It
/// holds no BEGIN or COMMIT, and can be run again. It also migrates tables of an earlier format,
/// which then stay locked against writes until its transaction ends.
///
/// ```
/// let sql = pgretry::install_sql(pgretry::Engine::Postgres, "pgretry")?;
/// assert!(sql.contains("CREATE TABLE"));
/// # Ok::<_, pgretry::ConfigError>(())
/// ```
///
/// # Errors
///
/// A schema whose name is not 1 to 63 lower-case letters, digits or underscores.
pub fn install_sql(engine: Engine, schema: &str) -> Result<String, ConfigError> {
    let script = Script {
        engine,
        tables: &Tables::new(schema)?,
        // Whoever runs a script after SET ROLE has named that role.
        trusted_roles: "ARRAY[current_user::text]".to_owned(),
        creates_schema: true,
        publication_remedy: Some("take this check out of the script"),
    };
    Ok(script.whole().join(";\n\n") + ";\n")
}

pub(super) struct Script<'a> {
    pub(super) engine: Engine,
    pub(super) tables: &'a Tables,
    /// An expression for an array of names.
    pub(super) trusted_roles: String,
    /// Even IF NOT EXISTS needs the right to create a schema.
    pub(super) creates_schema: bool,
    /// How to go on although a publication would take the tables in; `None` to go on.
    pub(super) publication_remedy: Option<&'a str>,
}

enum ScriptPart {
    /// It qualifies its names, unless it is for PostgreSQL alone.
    Statement(String),
    /// PL/pgSQL, which gets a secure `search_path`. The types of its variables are resolved before that.
    Block(String),
}

impl Script<'_> {
    /// The statements to send, one at a time.
    pub(super) fn whole(&self) -> Vec<String> {
        let Tables { schema, installation, ledger, .. } = self.tables;
        let can = self.engine.capabilities();
        let mut parts = Vec::new();
        parts.extend(self.publication_remedy.map(|remedy| self.check_publications(remedy)));
        if self.creates_schema {
            parts.push(self.create_schema());
        }
        // Only once the schema exists, or another role could create it after the check.
        parts.push(self.check_schema());
        let mut statements = self.create_tables();
        if can.is_postgres_server {
            statements.extend([
                format!(
                    "-- Truncating takes a lock that would turn markers away.
ALTER TABLE {ledger} SET (vacuum_truncate = off)"
                ),
                format!(
                    "-- The planner then knows that it has one row, which is too few for autovacuum to count.
ANALYZE {installation}"
                ),
            ]);
        }
        if can.routines == Routines::All {
            statements.extend([create_routines_sql(schema), drop_retired_sql(schema)]);
        }
        if can.has_postgres_catalog {
            statements.extend(create_triggers_sql(self.tables));
        }
        parts.extend(statements.into_iter().map(ScriptPart::Statement));
        if can.routines == Routines::All {
            parts.push(self.give_routines_to_owner());
        }
        parts.push(ScriptPart::Block(revoke_stray_grants_block(self.tables)));
        parts.push(ScriptPart::Statement(format!(
            "UPDATE {installation} SET version = {VERSION} WHERE version {LT} {VERSION}"
        )));
        // Last, so that the tables work even on a release that refuses one of them.
        if can.routines == Routines::ForKeys {
            parts.push(ScriptPart::Statement(create_routines_sql(schema)));
            parts.push(self.give_routines_to_owner());
        }
        self.render(parts)
    }

    /// Only the routines, on PostgreSQL. This takes no lock that a transaction could wait for.
    pub(super) fn routines(&self) -> Vec<String> {
        let mut parts = vec![self.check_schema()];
        if self.engine.capabilities().routines != Routines::None {
            parts.push(ScriptPart::Statement(create_routines_sql(&self.tables.schema)));
        }
        self.render(parts)
    }

    fn render(&self, parts: Vec<ScriptPart>) -> Vec<String> {
        let parts = parts.into_iter();
        let can = self.engine.capabilities();
        match can.ddl {
            // As one statement, since psql goes on after a check that has failed.
            Ddl::RollsBack => {
                let texts =
                    parts.map(|(ScriptPart::Statement(text) | ScriptPart::Block(text))| text);
                vec![do_block(&Vec::from_iter(texts).join(";\n\n"))]
            }
            // The others limit what may share a transaction with DDL.
            _ => parts
                .filter_map(|part| match part {
                    ScriptPart::Statement(sql) => Some(sql),
                    // Not all of its releases have DO.
                    ScriptPart::Block(_) if !can.has_postgres_catalog => None,
                    ScriptPart::Block(block) => Some(do_block(&block)),
                })
                .collect(),
        }
    }

    fn create_schema(&self) -> ScriptPart {
        let schema = &self.tables.schema;
        if self.engine.capabilities().ddl != Ddl::RollsBack {
            return ScriptPart::Statement(format!("CREATE SCHEMA IF NOT EXISTS \"{schema}\""));
        }
        ScriptPart::Block(format!(
            "-- Default privileges may give others CREATE on a new schema, and so control of it.
DECLARE
    holder pg_catalog.text;
BEGIN
    IF to_regnamespace('\"{schema}\"') IS NULL THEN
        CREATE SCHEMA \"{schema}\";
        FOR holder IN
            SELECT CASE WHEN a.grantee = 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END
            FROM pg_namespace n, aclexplode(n.nspacl) a
            WHERE n.nspname = '{schema}' AND a.grantee <> n.nspowner AND a.privilege_type = 'CREATE'
        LOOP
            EXECUTE 'REVOKE CREATE ON SCHEMA \"{schema}\" FROM ' || holder;
        END LOOP;
    END IF;
END"
        ))
    }

    fn give_routines_to_owner(&self) -> ScriptPart {
        let Tables { schema, ledger, .. } = self.tables;
        ScriptPart::Block(format!(
            "-- After a superuser has run this, the tables' owner must still be able to.
DECLARE
    transfer pg_catalog.text;
BEGIN
    FOR transfer IN
        SELECT format('ALTER ROUTINE %s OWNER TO %s', p.oid::regprocedure, c.relowner::regrole)
        FROM pg_proc p, pg_class c WHERE c.oid = '{ledger}'::regclass AND p.proowner <> c.relowner
        AND p.pronamespace = '\"{schema}\"'::regnamespace AND current_setting('is_superuser')::boolean
        AND format('%s(%s)', p.proname, oidvectortypes(p.proargtypes)) IN ('{TRIGGER_FUNCTION}()', '{}')
    LOOP
        EXECUTE transfer;
    END LOOP;
END",
            Vec::from_iter(signatures()).join("', '").replace("pg_catalog.", "")
        ))
    }

    fn create_tables(&self) -> Vec<String> {
        let Tables { schema, installation, ledger, keys, .. } = self.tables;
        // A key that starts with the time is cheapest on one server, and makes one node hot on many.
        let (ledger_key, expiry_index) = if self.engine.capabilities().has_own_storage {
            ("token, expires", "bucket, expires")
        } else {
            ("expires, token", "expires")
        };
        vec![
            format!(
                "CREATE TABLE IF NOT EXISTS {installation} (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    version integer NOT NULL,
    id pg_catalog.uuid NOT NULL,
    token_seconds integer NOT NULL DEFAULT 600 CHECK (token_seconds OPERATOR(pg_catalog.>) 0),
    grace_seconds integer NOT NULL DEFAULT 300 CHECK (grace_seconds OPERATOR(pg_catalog.>=) 0)
)"
            ),
            format!(
                "-- A table that is made anew has forgotten its commits, so it gets a new id.
DELETE FROM {installation} WHERE version OPERATOR(pg_catalog.<=) {VERSION} AND (
    SELECT pg_catalog.count(*) FROM pg_catalog.pg_tables WHERE schemaname {EQ} '{schema}'
    AND (tablename {EQ} '{LEDGER}' OR tablename {EQ} '{KEYS}')
) {LT} 2"
            ),
            format!(
                "CREATE TABLE IF NOT EXISTS {ledger} (
    expires bigint NOT NULL,
    token pg_catalog.uuid NOT NULL,
    committed boolean NOT NULL,
    PRIMARY KEY ({ledger_key})
)"
            ),
            format!(
                "CREATE TABLE IF NOT EXISTS {keys} (
    key pg_catalog.text NOT NULL,
    scope pg_catalog.text NOT NULL,
    fingerprint pg_catalog.text,
    token pg_catalog.uuid NOT NULL,
    bucket smallint NOT NULL,
    expires bigint NOT NULL,
    result pg_catalog.text,
    PRIMARY KEY (key, scope)
)"
            ),
            format!("CREATE INDEX IF NOT EXISTS {KEYS}_expiry ON {keys} ({expiry_index})"),
            // The new tables have their format only once they have their triggers.
            format!(
                "INSERT INTO {installation} (version, id)
VALUES (1, pg_catalog.md5(pg_catalog.concat(
    pg_catalog.random()::pg_catalog.text, pg_catalog.clock_timestamp()::pg_catalog.text
))::pg_catalog.uuid)
ON CONFLICT (only_row) DO NOTHING"
            ),
        ]
    }

    /// Refuses a schema that an untrusted role controls, and tables of a later format.
    fn check_schema(&self) -> ScriptPart {
        let tables = self.tables;
        let installation = &self.tables.installation;
        let check = TrustCheck { tables, named: self.trusted_roles.clone(), is_installing: true };
        ScriptPart::Block(format!(
            "-- Whoever controls the schema can run code as each role that uses it, this one first.
DECLARE
    refusal pg_catalog.text := ({});
BEGIN
    IF refusal IS NOT NULL THEN
        refusal := ({});
    END IF;
    IF refusal IS NULL AND to_regclass('{installation}') IS NOT NULL THEN
        SELECT format('the tables have format %s, and this release knows {VERSION}; upgrade pgretry', version)
        INTO refusal FROM {installation} WHERE version > {VERSION};
    END IF;
    IF refusal IS NOT NULL THEN
        RAISE USING MESSAGE = refusal, ERRCODE = '{REFUSED}';
    END IF;
END",
            check.quick_sql(),
            check.full_sql()
        ))
    }

    /// Refuses to create a table that a publication would take in.
    fn check_publications(&self, remedy: &str) -> ScriptPart {
        let schema = &self.tables.schema;
        ScriptPart::Block(format!(
            "-- A subscriber stops at the first row of a table that it lacks.
DECLARE
    published pg_catalog.name;
BEGIN
    IF (SELECT count(*) {}) < 3 THEN
        SELECT pubname INTO published FROM pg_publication WHERE puballtables;
        IF published IS NULL AND to_regclass('pg_publication_namespace') IS NOT NULL THEN
            SELECT pubname INTO published FROM pg_publication p, pg_publication_namespace, pg_namespace n
            WHERE pnpubid = p.oid AND pnnspid = n.oid AND n.nspname = '{schema}';
        END IF;
    END IF;
    IF published IS NOT NULL THEN
        RAISE USING ERRCODE = '{REFUSED}', MESSAGE = format('publication %I would send the tables of \
             schema {schema} and their stored results to its subscribers, which stop if they lack \
             the tables; publish only your own schemas or tables, or else create these on each \
             subscriber with an empty installation table, and {remedy}', published);
    END IF;
END",
            self.tables.relations_sql()
        ))
    }
}

/// Runs PL/pgSQL with a secure `search_path`, and leaves the transaction's as it was.
fn do_block(body: &str) -> String {
    format!(
        "DO $pgretry$
DECLARE
    callers_path pg_catalog.text := pg_catalog.current_setting('search_path');
BEGIN
{SECURE_PATH};

{body};

PERFORM set_config('search_path', callers_path, true);
END $pgretry$"
    )
}
