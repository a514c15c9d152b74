//! Which of pgretry's tables one node has, and which role may use them.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pgretry_core::{Engine, sqlstate};
use serde_json::Value;
use uuid::Uuid;

use super::routines::ROUTINES;
use super::tables::{INSTALLATION, KEYS, LEDGER, MARK_COMMIT, Tables, VERSION};
use crate::cluster::AdminConn;
use crate::error::{Fault, FaultKind};
use crate::sql::{Sql, json, literal};

/// How `SET ROLE` names the role that logged in.
pub(super) const LOGIN: &str = "none";

/// Whether the login can take another role, as a field of a JSON object.
const CAN_SWITCH: &str = "'can_switch', EXISTS (SELECT 1 FROM pg_catalog.pg_roles r \
    WHERE rolname = session_user AND (rolsuper \
    OR EXISTS (SELECT 1 FROM pg_catalog.pg_auth_members WHERE member = r.oid)))";

/// The one row of the installation table.
#[derive(Clone)]
pub(crate) struct Installation {
    pub(crate) id: Uuid,
    pub(crate) token_seconds: u64,
    pub(crate) grace_seconds: u64,
    /// The ledger's OID, which unlike the id a transaction sees change whatever its snapshot.
    pub(crate) ledger_oid: u64,
}

/// An error says why a table cannot be used, and what to do.
pub(crate) struct Installed {
    pub(crate) version: Option<u32>,
    pub(crate) ledger: Result<Installation, String>,
    pub(crate) keys: Result<Installation, String>,
    /// The role that may use the tables, if the session can be in another.
    pub(crate) role: Option<String>,
    /// The ledger's procedure exists, and the role may call it.
    pub(crate) can_mark: bool,
    /// The routines of `routines.sql` exist, and the role may call them.
    pub(crate) has_routines: bool,
    /// Someone holds or awaits a lock that a marker would wait for.
    ledger_locked: AtomicBool,
    pub(super) keys_locked: bool,
    /// The installation's row could not be read for a lock.
    pub(super) unread: bool,
    /// All three tables exist, whoever may use them.
    pub(super) complete: bool,
    /// The connection that read this was in another role than `role`.
    pub(crate) must_switch: bool,
}

impl Tables {
    /// A JSON object that [`Installed::read`] takes. `pooled` stands in for the pool's own role.
    pub(crate) fn access_sql(&self, pooled: Option<&Installed>) -> String {
        let role = pooled.and_then(|pooled| pooled.role.as_deref()).filter(|role| *role != LOGIN);
        let role = role.map_or_else(|| "current_user".to_owned(), |role| literal(role) + "::name");
        format!(
            "json_build_object('current', current_user, 'login', session_user, 'role', {role}, \
             'of_role', ({}), 'of_login', ({}), \
             'ledger_oid', (SELECT c.oid::bigint {} AND c.relname = '{LEDGER}'))",
            self.privileges_sql(&role),
            self.privileges_sql("session_user"),
            self.relations_sql(),
        )
    }

    /// A JSON object with each table that exists, and whether `role` can use it.
    fn privileges_sql(&self, role: &str) -> String {
        let may = |what| format!("has_table_privilege({role}, c.oid, '{what}')");
        format!(
            "SELECT json_object_agg(c.relname, has_schema_privilege({role}, n.oid, 'USAGE') \
             AND {} AND (c.relname = '{INSTALLATION}' OR {})) {}",
            may("SELECT"),
            ["INSERT", "UPDATE", "DELETE"].map(may).join(" AND "),
            self.relations_sql()
        )
    }

    fn relations_sql(&self) -> String {
        format!(
            "FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace \
             WHERE n.nspname = '{}' AND c.relname IN ('{INSTALLATION}', '{LEDGER}', '{KEYS}')",
            self.schema
        )
    }

    /// What the calls can do without, from catalogs that a server may keep to itself. Asking for
    /// locks keeps a reading from queueing behind one. A lock on an index stops its table too.
    fn hints_sql(&self, engine: Engine, role: &str) -> String {
        if engine.is_distributed() {
            return format!("SELECT json_build_object({CAN_SWITCH})::text");
        }
        format!(
            "SELECT json_build_object({CAN_SWITCH}, \
             'locked', (SELECT json_object_agg(c.relname, EXISTS (SELECT 1 \
             FROM pg_catalog.pg_locks l WHERE l.locktype = 'relation' AND l.database = (SELECT oid \
             FROM pg_catalog.pg_database WHERE datname = current_database()) AND (l.relation = c.oid \
             OR l.relation IN (SELECT indexrelid FROM pg_catalog.pg_index WHERE indrelid = c.oid)) \
             AND (l.mode = 'AccessExclusiveLock' OR c.relname <> '{INSTALLATION}' AND l.mode IN \
             ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock')))) {}), \
             'routines', (SELECT json_object_agg(p.proname, \
             has_function_privilege({}::name, p.oid, 'EXECUTE')) \
             FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_namespace n ON n.oid = p.pronamespace \
             WHERE n.nspname = '{}' AND p.proname IN ('{MARK_COMMIT}', '{}')))::text",
            self.relations_sql(),
            literal(role),
            self.schema,
            ROUTINES.join("', '")
        )
    }
}

impl Installed {
    pub(crate) fn unknown(why: &str) -> Self {
        Self {
            version: None,
            ledger: Err(why.to_owned()),
            keys: Err(why.to_owned()),
            role: None,
            can_mark: false,
            has_routines: false,
            ledger_locked: AtomicBool::new(false),
            keys_locked: false,
            unread: false,
            complete: false,
            must_switch: false,
        }
    }

    pub(crate) async fn read(
        conn: &mut AdminConn,
        tables: &Tables,
        engine: Engine,
        access: &Value,
    ) -> Result<Self, Fault> {
        // A closure may have left the session in a tenant's role, which can be dropped later.
        let granted = |to: &str| {
            [INSTALLATION, LEDGER, KEYS].iter().filter(|table| access[to][table] == true).count()
        };
        let as_login =
            access["role"] == access["login"] || granted("of_login") >= granted("of_role");
        let (role, privileges) = match as_login {
            true => (&access["login"], &access["of_login"]),
            false => (&access["role"], &access["of_role"]),
        };
        let name = role.as_str().ok_or_else(|| Fault::odd_reply("its roles"))?;
        let usable = |table: &str| match privileges[table].as_bool() {
            Some(true) => Ok(()),
            Some(false) => Err(format!("this role may not use {table}; {}", tables.grant_remedy())),
            None => Err(format!("{table} does not exist; {}", tables.install_remedy())),
        };
        let mut installed = Self::unknown("");
        installed.complete =
            [INSTALLATION, LEDGER, KEYS].iter().all(|t| privileges[t].is_boolean());
        let mut row = Value::Null;
        if usable(INSTALLATION).is_ok() {
            let role_to_set = if as_login { LOGIN } else { name };
            let hints = match conn.text(&tables.hints_sql(engine, name), &[]).await {
                Err(fault) if fault.has_code(sqlstate::INSUFFICIENT_PRIVILEGE) => Value::Null,
                reply => json(reply?),
            };
            installed.role = (hints["can_switch"] != false).then(|| role_to_set.to_owned());
            let locked = |table: &str| hints["locked"][table] == true;
            let may_call = |name| engine == Engine::Postgres && hints["routines"][name] == true;
            installed.has_routines = ROUTINES.into_iter().all(may_call);
            installed.can_mark = may_call(MARK_COMMIT);
            (installed.unread, installed.keys_locked) = (locked(INSTALLATION), locked(KEYS));
            installed.ledger_locked = AtomicBool::new(locked(LEDGER) || installed.unread);
            installed.must_switch = *role != access["current"];
            if !installed.unread {
                let sql = format!("SELECT row_to_json(i)::text FROM {} i", tables.installation);
                row = json(installed.query(conn, &sql).await?);
            }
        }
        installed.version = row["version"].as_u64().and_then(|version| version.try_into().ok());
        let installation = usable(INSTALLATION).and_then(|()| match installed.version {
            _ if installed.unread => Err(format!("another session has locked {INSTALLATION}")),
            Some(other) if other != VERSION => Err(format!(
                "the tables have format {other}, and this release knows {VERSION}; upgrade pgretry"
            )),
            _ => Installation::parse(&row, &access["ledger_oid"]).ok_or_else(|| {
                format!("{INSTALLATION} has no valid row; {}", tables.install_remedy())
            }),
        });
        installed.ledger = usable(LEDGER).and(installation.clone());
        installed.keys = usable(KEYS).and(installation);
        Ok(installed)
    }

    /// Reads our tables, on the connection that found them.
    pub(super) async fn query(
        &self,
        conn: &mut AdminConn,
        sql: &str,
    ) -> Result<Option<String>, Fault> {
        if !self.must_switch {
            return conn.text(sql, &[]).await;
        }
        conn.role.clone_from(&self.role);
        conn.begin().await?;
        let reply = conn.text(sql, &[]).await?;
        conn.rollback().await.map(|()| reply)
    }

    pub(super) fn installation(&self) -> Option<&Installation> {
        self.ledger.as_ref().or(self.keys.as_ref()).ok()
    }

    /// The tables are this release's, on PostgreSQL, but the role cannot call all of its routines.
    pub(crate) fn lacks_routines(&self, engine: Engine) -> bool {
        engine == Engine::Postgres
            && self.version == Some(VERSION)
            && self.complete
            && !(self.can_mark && self.has_routines)
    }

    pub(crate) fn is_locked(&self) -> bool {
        self.ledger_locked.load(Relaxed)
    }

    pub(crate) fn note_lock(&self) {
        self.ledger_locked.store(true, Relaxed);
    }

    /// The fault of a call that cannot do without a table. A lock will pass.
    pub(crate) fn refuse(&self, why: &str) -> Fault {
        if self.unread { Fault::new(FaultKind::LedgerChanged) } else { Fault::setup(why) }
    }
}

impl Installation {
    fn parse(row: &Value, ledger_oid: &Value) -> Option<Self> {
        Some(Self {
            id: row["id"].as_str()?.parse().ok()?,
            token_seconds: row["token_seconds"].as_u64()?,
            grace_seconds: row["grace_seconds"].as_u64()?,
            ledger_oid: ledger_oid.as_u64().unwrap_or_default(),
        })
    }
}
