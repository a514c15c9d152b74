//! Whether a login may use the tables without running the code of a role that it does not trust.
//!
//! The decision is made in SQL, since the script of `install_sql` makes it too. SECURITY.md has the
//! rule in words. All of this SQL needs a secure `search_path`.

use pgretry_core::sqlstate;
use serde_json::Value;

use super::protection::{CODE_PRIVILEGES, TRIGGER_FUNCTION, TRIGGERS};
use super::routines::ROUTINES;
use super::tables::{INSTALLATION, Tables};
use crate::error::Fault;
use crate::nodes::AdminConn;
use crate::sql::{Sql, json, literal};

const IS_BEFORE_16: &str = "current_setting('server_version_num')::int < 160000";

/// The rank of a trigger's condition, which counts as PUBLIC's. The catalog does not record who wrote
/// it, and it can do harm with built-in functions alone, such as `query_to_xml`.
const UNKNOWN_AUTHOR: u8 = 8;

/// What the login may do with the schema of pgretry's tables.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Trust {
    NoSchema,
    Granted,
    /// With a sentence that names the role, and the remedy.
    Refused(String),
}

impl Trust {
    /// An expression for what [`read`](Self::read) takes.
    pub(super) fn sql(tables: &Tables) -> String {
        format!(
            "json_build_array(EXISTS (SELECT 1 FROM pg_namespace WHERE nspname = '{}'), ({}))",
            tables.schema,
            TrustCheck::for_login(tables).quick_sql()
        )
    }

    pub(super) async fn read(
        conn: &mut AdminConn,
        tables: &Tables,
        reply: &Value,
    ) -> Result<Self, Fault> {
        let doubt = match (reply[0].as_bool(), reply[1].as_str()) {
            (None, _) => return Err(Fault::odd_reply("the tables' owner")),
            (Some(false), _) => return Ok(Self::NoSchema),
            (Some(true), None) => return Ok(Self::Granted),
            (Some(true), Some(doubt)) => doubt.to_owned(),
        };
        match conn.text(&TrustCheck::for_login(tables).full_sql(), &[]).await {
            // A server may keep its list of roles or databases to itself.
            Err(fault) if fault.has_code(sqlstate::INSUFFICIENT_PRIVILEGE) => {
                Ok(Self::Refused(doubt))
            }
            refusal => Ok(refusal?.map_or(Self::Granted, Self::Refused)),
        }
    }

    /// Whether the schema exists, for a statement that no recent reading vouches for. It fails if
    /// the login must not use it.
    pub(crate) async fn require(conn: &mut AdminConn, tables: &Tables) -> Result<bool, Fault> {
        let reply = json(conn.text(&format!("SELECT {}::text", Self::sql(tables)), &[]).await?);
        match Self::read(conn, tables, &reply).await? {
            Self::NoSchema => Ok(false),
            Self::Granted => Ok(true),
            Self::Refused(why) => Err(Fault::setup(why)),
        }
    }
}

impl Tables {
    /// An array of the roles that the user has named.
    pub(super) fn trusted_roles_sql(&self) -> String {
        let names: Vec<_> = self.trusted_roles.iter().map(|role| literal(role)).collect();
        format!("ARRAY[{}]::text[]", names.join(", "))
    }
}

/// Queries that give a sentence about one untrusted role that can put code behind our statements, or
/// no row.
pub(super) struct TrustCheck<'a> {
    pub(super) tables: &'a Tables,
    /// An expression for an array of role names.
    pub(super) named: String,
    /// `install` revokes the privilege to add triggers, so it only minds one that has been used.
    pub(super) is_installing: bool,
}

impl<'a> TrustCheck<'a> {
    fn for_login(tables: &'a Tables) -> Self {
        Self { tables, named: tables.trusted_roles_sql(), is_installing: false }
    }

    /// Trusts only the named roles and those that can become the login, as superusers can. It reads
    /// no catalog that hardened servers hide.
    pub(super) fn quick_sql(&self) -> String {
        self.refusal_sql("")
    }

    pub(super) fn full_sql(&self) -> String {
        let named = &self.named;
        let can_become = |other| can_become_sql("r.oid", other);
        self.refusal_sql(&format!(
            "
    AND NOT EXISTS (
        SELECT 1 FROM pg_roles login, pg_database d, LATERAL (
            SELECT CASE WHEN w.name = 'pg_database_owner' THEN d.datdba ELSE w.oid END AS oid) r
        WHERE login.rolname = session_user AND d.datname = current_database() AND (
            {}
            OR EXISTS (
                SELECT 1 FROM pg_roles a WHERE (a.rolsuper OR a.rolname::text = ANY ({named})
                    OR a.rolcreaterole AND NOT login.rolsuper AND {IS_BEFORE_16})
                AND {})
            OR NOT EXISTS (
                SELECT 1 FROM pg_roles a WHERE (a.rolsuper OR a.rolcreaterole OR a.rolcreatedb
                    OR a.rolreplication OR a.rolbypassrls
                    OR a.rolname ~ '^pg_' AND a.rolname <> 'pg_database_owner')
                AND pg_has_role(login.oid, a.oid, 'MEMBER'))
            AND ({} OR EXISTS (
                SELECT 1 FROM ({SEARCH_PATH}) p LEFT JOIN pg_namespace n ON n.nspname = p.name
                WHERE p.name !~ '^pg_|\"' AND p.name <> '' AND CASE
                    WHEN n.oid IS NULL THEN has_database_privilege(r.oid, d.oid, 'CREATE')
                    ELSE has_schema_privilege(r.oid, n.oid, 'CREATE') END))))",
            can_become("login.oid"),
            can_become("a.oid"),
            can_become("d.datdba"),
        ))
    }

    fn refusal_sql(&self, more_conditions: &str) -> String {
        let Self { tables: Tables { schema, installation, ledger, keys, .. }, named, .. } = self;
        format!(
            "SELECT CASE WHEN w.rank = {UNKNOWN_AUTHOR} THEN format('trigger %I in schema {schema} has a \
             condition that any role with the TRIGGER privilege could have written, and that would run \
             as %I; drop the trigger, or move its condition into its function', w.how, session_user)
        ELSE format('role %s %s schema {schema}, so it could run code as %I, which does not \
             trust it; if you trust that role, name it with --trust-role or Builder::trust_role, or else %s',
            CASE WHEN w.oid = 0 THEN w.name ELSE quote_ident(w.name) END, w.how, session_user,
            CASE WHEN w.rank = 7 THEN 'have the owner run REVOKE TRIGGER, REFERENCES ON {installation}, \
             {ledger}, {keys} FROM ' || CASE WHEN w.oid = 0 THEN w.name ELSE quote_ident(w.name) END
            ELSE 'take that right from it and drop what it has attached, or use another schema' END) END
    FROM (
        SELECT oid, CASE WHEN oid = 0 THEN 'PUBLIC' ELSE pg_get_userbyid(oid)::text END AS name, how, rank
        FROM ({}) ways (oid, rank, how)) w
    WHERE w.name <> ALL ({named}) AND NOT {}{more_conditions}
    ORDER BY w.rank, w.name LIMIT 1",
            self.ways_sql(),
            can_become_sql("w.oid", "session_user"),
        )
    }

    /// Each role that can attach code to the tables or stand in for them, and how.
    fn ways_sql(&self) -> String {
        let schema = &self.tables.schema;
        let relations = self.tables.relations_sql();
        let triggers = format!("pg_trigger t WHERE t.tgrelid IN (SELECT c.oid {relations})");
        let others_triggers = format!(
            "{triggers} AND NOT (t.tgname IN ('{}') AND t.tgrelid IN (SELECT c.oid {relations} \
             AND c.relname <> '{INSTALLATION}') AND t.tgfoid IN (SELECT p.oid FROM pg_proc p, \
             pg_namespace n WHERE n.oid = p.pronamespace AND n.nspname = '{schema}' \
             AND p.proname = '{TRIGGER_FUNCTION}'))",
            TRIGGERS.join("', '")
        );
        let mut if_used = String::new();
        if self.is_installing {
            if_used = format!("\n            AND EXISTS (SELECT 1 FROM {others_triggers})");
        }
        format!(
            "
            SELECT nspowner, 1, 'owns' FROM pg_namespace WHERE nspname = '{schema}'
            UNION SELECT c.relowner, 2, 'owns a table in' {relations}
            UNION SELECT p.proowner, 3, 'owns a routine in' FROM pg_proc p, pg_namespace n
            WHERE n.oid = p.pronamespace AND n.nspname = '{schema}'
            AND p.proname IN ('{}', '{TRIGGER_FUNCTION}')
            UNION SELECT p.proowner, 4, 'owns the function of a trigger in'
            FROM pg_proc p, {triggers} AND p.oid = t.tgfoid
            UNION SELECT CASE d.refclassid
                WHEN 'pg_proc'::regclass THEN (SELECT proowner FROM pg_proc WHERE oid = d.refobjid)
                WHEN 'pg_type'::regclass THEN (SELECT typowner FROM pg_type WHERE oid = d.refobjid)
                ELSE (SELECT oprowner FROM pg_operator WHERE oid = d.refobjid) END,
                5, 'owns a function, operator or type that is attached to a table in'
            FROM pg_depend d WHERE d.refclassid IN ('pg_proc'::regclass, 'pg_type'::regclass, 'pg_operator'::regclass)
            AND (d.classid, d.objid) IN (
                SELECT 'pg_class'::regclass::oid, c.oid {relations}
                UNION SELECT classid, objid FROM pg_depend WHERE refclassid = 'pg_class'::regclass
                AND deptype = 'a' AND refobjid IN (SELECT c.oid {relations}))
            UNION SELECT 0::oid, {UNKNOWN_AUTHOR}, t.tgname::text FROM {others_triggers} AND t.tgqual IS NOT NULL
            UNION SELECT f.relowner, 5, 'has a foreign key to a table in'
            FROM pg_class f, {triggers} AND f.oid = t.tgconstrrelid
            UNION SELECT a.grantee, 6, 'has the CREATE privilege on'
            FROM pg_namespace n, aclexplode(n.nspacl) a
            WHERE n.nspname = '{schema}' AND a.privilege_type = 'CREATE'
            UNION SELECT a.grantee, 7, 'has the TRIGGER or REFERENCES privilege in'
            FROM (SELECT c.relacl {relations}) c, aclexplode(c.relacl) a
            WHERE a.privilege_type IN ({CODE_PRIVILEGES}){if_used}",
            ROUTINES.join("', '")
        )
    }
}

/// The schemas that the login's sessions start with, whether or not they exist. A name with a comma
/// or a quote in it comes out with a quote. Diesel would take a dollar sign for a placeholder.
const SEARCH_PATH: &str = "
                    SELECT CASE WHEN btrim(entry, ' \"') = chr(36) || 'user' THEN session_user::text
                        WHEN btrim(entry) LIKE '\"%\"' THEN btrim(btrim(entry), '\"')
                        ELSE lower(btrim(entry)) END AS name
                    FROM pg_settings s, unnest(string_to_array(s.reset_val, ',')) AS path (entry)
                    WHERE s.name = 'search_path'";

/// Since PostgreSQL 16, a membership can come without any of these rights.
fn can_become_sql(role: &str, other: &str) -> String {
    format!(
        "pg_has_role({role}, {other}, CASE WHEN {IS_BEFORE_16} THEN 'MEMBER' \
         ELSE 'SET, USAGE, MEMBER WITH ADMIN OPTION' END)"
    )
}
