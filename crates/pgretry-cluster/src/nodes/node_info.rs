//! What kind of server a node is, and how it is set up.

use std::time::Duration;

use pgretry_core::Engine;
use pgretry_core::capabilities::Capabilities;

use super::look::{ABILITIES, Abilities};
use super::pgd::{PgdSession, Scopes};
use crate::error::Fault;
use crate::sql::{Begin, Guard, NE, Sql, json};

const ACCEPTS_WRITES: &str = "(NOT pg_catalog.pg_is_in_recovery() \
    AND NOT pg_catalog.current_setting('transaction_read_only')::boolean)";

/// It asks the catalog, because merely calling an xid function has crashed YugabyteDB.
const XID_FUNCTIONS_USABLE: &str = "\
    SELECT (count(DISTINCT proname) = 6 AND bool_and(has_function_privilege(oid, 'EXECUTE')))::text \
    FROM pg_catalog.pg_proc WHERE pronamespace = 'pg_catalog'::regnamespace \
    AND substr(proname, 4) IN ('current_xact_id', 'xact_status', 'control_system', \
    'logical_emit_message', 'postmaster_start_time', 'last_wal_replay_lsn')";

#[derive(Default)]
pub struct NodeInfo {
    pub engine: Engine,
    pub writable: bool,
    /// Why the xid witness cannot work here.
    pub(crate) xid_problem: Option<&'static str>,
    pub(crate) scopes: Scopes,
    pub(crate) abilities: Abilities,
    pub timeouts: Timeouts,
    /// The settings that a transaction must turn off, since work would commit before COMMIT.
    pub early_commit_settings: Vec<&'static str>,
    /// The server can be told to end a statement whose client has gone.
    pub can_check_client: bool,
}

/// The session's own timeouts, which pgretry never loosens.
#[derive(Default)]
pub struct Timeouts {
    pub statement: Option<Duration>,
    pub lock: Option<Duration>,
    pub idle: Option<Duration>,
}

impl NodeInfo {
    /// `declared` overrules what the server says. `pooled` is an earlier reading: it tells what the
    /// pool's hooks set, which `conn` may lack.
    pub async fn read(
        conn: &mut dyn Sql,
        declared: Option<Engine>,
        pooled: Option<&Self>,
    ) -> Result<Self, Fault> {
        let sql = format!(
            "SELECT json_build_object('version', version(), 'writable', {ACCEPTS_WRITES}, \
             'abilities', json_build_array({ABILITIES}), \
             'extension', {extension}, \
             'aurora', EXISTS (SELECT 1 FROM pg_catalog.pg_proc WHERE proname = 'aurora_version'), \
             'settings', (SELECT json_object_agg(name, setting) FROM pg_catalog.pg_settings \
             WHERE name IN ('statement_timeout', 'lock_timeout', 'autocommit_before_ddl', \
             'idle_in_transaction_session_timeout', 'client_connection_check_interval')))::text",
            extension = Engine::EXTENSION_SQL
        );
        let facts = json(conn.secure_text(&sql).await?);
        let version = facts["version"].as_str().ok_or_else(|| Fault::odd_reply("its version"))?;
        let found = Engine::recognise(version, facts["extension"].as_str());
        let engine = declared.unwrap_or(found);
        let both = [engine, found].map(Engine::capabilities);
        let stock = both.iter().all(|can| can.is_postgres_server) && facts["aurora"] != true;
        let xid_problem = if !stock || both.iter().any(|can| !can.commits_rows_together) {
            Some("transaction ids can only be trusted on stock PostgreSQL")
        } else if conn.secure_text(XID_FUNCTIONS_USABLE).await?.as_deref() != Some("true") {
            Some(
                "it needs PostgreSQL 13 or later, and EXECUTE on pg_xact_status, pg_control_system \
                 and pg_logical_emit_message",
            )
        } else {
            None
        };
        let settings = &facts["settings"];
        let timeout = |name: &str, of_pool: fn(&Timeouts) -> Option<Duration>| {
            let millis = settings[name].as_str().and_then(|millis| millis.parse().ok());
            let own = millis.map(Duration::from_millis).filter(|timeout| !timeout.is_zero());
            own.into_iter().chain(pooled.and_then(|info| of_pool(&info.timeouts))).min()
        };
        // CockroachDB commits the open transaction before DDL, unless it is told not to.
        let has_ddl_setting = settings["autocommit_before_ddl"].is_string();
        let mut early_commit_settings =
            Vec::from_iter(has_ddl_setting.then_some("autocommit_before_ddl"));
        if let Some(name) = engine.capabilities().early_commit_setting {
            let sql = format!("SELECT current_setting('{name}', true)");
            let is_on = conn.secure_text(&sql).await?.is_some_and(|value| value != "off");
            if is_on || pooled.is_some_and(|info| info.early_commit_settings.contains(&name)) {
                early_commit_settings.push(name);
            }
        }
        let mut scopes = Scopes::default();
        if engine.capabilities().has_commit_scopes {
            scopes = Scopes::read(conn).await?;
            scopes.session = pooled.and_then(|info| info.scopes.session.clone()).or(scopes.session);
        }
        Ok(Self {
            engine,
            writable: facts["writable"] == true,
            xid_problem,
            scopes,
            abilities: Abilities::of(&facts["abilities"], declared),
            timeouts: Timeouts {
                statement: timeout("statement_timeout", |pool| pool.statement),
                lock: timeout("lock_timeout", |pool| pool.lock),
                idle: timeout("idle_in_transaction_session_timeout", |pool| pool.idle),
            },
            early_commit_settings,
            // Elsewhere the setting may exist, and yet be refused.
            can_check_client: stock
                && version.contains("linux")
                && settings["client_connection_check_interval"].is_string(),
        })
    }

    /// What its engine can do.
    pub fn can(&self) -> &'static Capabilities {
        self.engine.capabilities()
    }

    /// Whether this was read on another node of PGD than the one that `session` is on.
    pub fn is_of_other_node(&self, session: &PgdSession) -> bool {
        self.can().has_commit_scopes && self.scopes.node_id != session.node_id
    }

    /// A statement that must run before a marker, so that a fence surely stops its commit.
    pub fn before_marker_sql(&self, named_scope: Option<&str>) -> Option<String> {
        let can = self.can();
        // Under it a late marker would overwrite its fence. A release may lack the setting.
        let no_upsert = can.upsert_setting.map(|name| {
            format!(
                "CASE WHEN pg_catalog.current_setting('{name}', true) {NE} 'off' \
                 THEN pg_catalog.set_config('{name}', 'off', true) END"
            )
        });
        let in_quorum = can.has_commit_scopes.then(|| self.scopes.require_quorum_sql(named_scope));
        no_upsert.or(in_quorum).map(|expression| format!("SELECT {expression}"))
    }

    /// An expression that has the server end this transaction if COMMIT does not follow in time,
    /// as it will not once the link is lost.
    pub(crate) fn limit_idle_sql(&self, limit: Duration) -> String {
        let millis = Begin::millis(self.timeouts.idle.map_or(limit, |own| own.min(limit)));
        format!("pg_catalog.set_config('idle_in_transaction_session_timeout', '{millis}', true)")
    }

    pub fn guard(&self) -> Guard {
        if self.can().has_own_storage { Guard::Setting } else { Guard::Savepoint }
    }
}
