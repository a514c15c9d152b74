//! Creating the tables, and migrating them beside running traffic.

use std::time::Duration;

use pgretry_core::capabilities::Ddl;
use pgretry_core::{Phase, sqlstate};

use super::DatabaseInfo;
use super::protection::is_protected_sql;
use super::script::Script;
use super::tables::{INSTALLATION, Tables, VERSION};
use crate::error::{Fault, FaultKind};
use crate::nodes::AdminConn;
use crate::sql::{Begin, Sql};

/// How long the first attempt at a migration may hold traffic up while it waits for a table. Each
/// further attempt waits this much longer.
const LOCK_WAIT_STEP: Duration = Duration::from_millis(100);
/// Below the usual `deadlock_timeout`, so that the migration gives way before any transaction must.
const MAX_LOCK_WAIT: Duration = Duration::from_millis(900);

/// One attempt to install.
pub struct Installer<'a> {
    pub tables: &'a Tables,
    pub info: &'a DatabaseInfo,
    pub allow_publication: bool,
    /// From 1.
    pub attempt: u32,
}

impl Installer<'_> {
    /// Creates or migrates the tables. `phase` becomes [`Phase::Commit`] before anything is changed.
    pub async fn run(&self, conn: &mut AdminConn, phase: &mut Phase) -> Result<(), Fault> {
        let DatabaseInfo { node, installed, .. } = self.info;
        let may_change = installed.is_owner && node.writable;
        if let Some(why) = &installed.distrust {
            // The script decides for the owner, who can take a stray privilege back.
            if !may_change || !node.can().has_postgres_catalog {
                return Err(Fault::setup(why));
            }
        } else if installed.unread || installed.version > Some(VERSION) {
            return Err(installed.refuse(installed.ledger.as_ref().err().map_or("", |why| why)));
        }
        let is_usable = installed.complete && installed.version.is_some();
        let is_current = is_usable
            && installed.version == Some(VERSION)
            && (installed.is_protected || !node.can().has_postgres_catalog);
        // The tables work as they are, and a standby gets the migration from its primary.
        if (is_current && !installed.lacks_routines(node.engine)) || (is_usable && !may_change) {
            return Ok(());
        }

        // The tables are owned by the role that the pool gives its connections.
        conn.role = None;
        *phase = Phase::Commit;
        let script = Script {
            engine: node.engine,
            tables: self.tables,
            trusted_roles: self.tables.trusted_roles_sql(),
            creates_schema: installed.schema_oid.is_none(),
            publication_remedy: (!self.allow_publication)
                .then_some("pass --allow-publication or call Builder::allow_publication"),
        };
        if node.can().ddl != Ddl::RollsBack {
            for statement in script.whole() {
                conn.batch(&statement).await.map_err(install_fault)?;
            }
            return Ok(());
        }
        if installed.complete {
            // First and apart, so that no call of an old routine is left waiting for the tables.
            self.change(conn, script.routines()).await.map_err(install_fault)?;
        }
        if !is_current {
            let locks = if installed.complete { self.lock_tables_sql() } else { Vec::new() };
            self.change(conn, [locks, script.whole()].concat()).await.map_err(install_fault)?;
        }
        Ok(())
    }

    /// Runs the statements in a transaction, unless another process has just done their work.
    async fn change(&self, conn: &mut AdminConn, statements: Vec<String>) -> Result<(), Fault> {
        conn.begin().await?;
        conn.batch(&lock_sql()).await?;
        let asking = format!("SELECT ({})::text", is_protected_sql(self.tables));
        if !self.info.installed.is_protected
            && conn.text(&asking, &[]).await?.as_deref() == Some("true")
        {
            conn.rollback().await?;
            return Err(Fault::new(FaultKind::Queued));
        }
        // With COMMIT in the same message, the locks are not held for a round trip.
        conn.commit_with(&statements.join("; ")).await
    }

    /// Writers queue behind a session that waits for a table, so it waits only briefly, and tries
    /// again.
    fn lock_tables_sql(&self) -> Vec<String> {
        let Tables { installation, ledger, keys, .. } = self.tables;
        let wait = Begin::millis(LOCK_WAIT_STEP.saturating_mul(self.attempt).min(MAX_LOCK_WAIT));
        let mut statements = vec![
            // No writer minds this lock, and a longer wait for it makes autovacuum give way.
            format!("LOCK {installation}, {ledger}, {keys} IN SHARE UPDATE EXCLUSIVE MODE"),
            format!("SET LOCAL lock_timeout = {wait}"),
            // Keys are held for a whole transaction. Markers need not wait for those.
            format!("LOCK {keys} IN SHARE ROW EXCLUSIVE MODE"),
        ];
        if let Ok(found) = &self.info.installed.ledger {
            statements.push(format!("SELECT pg_advisory_xact_lock({})", found.migration_lock()));
        }
        statements.push(format!("LOCK {ledger} IN SHARE ROW EXCLUSIVE MODE"));
        statements
    }
}

/// Has those who change the set-up take turns.
pub(super) fn lock_sql() -> String {
    format!("SELECT pg_advisory_xact_lock(hashtext('pgretry.{INSTALLATION}'))")
}

fn install_fault(fault: Fault) -> Fault {
    match (fault.sqlstate(), &fault.server) {
        // Another process is creating the same thing, or a transaction holds a table.
        (
            Some(
                sqlstate::UNIQUE_VIOLATION
                | sqlstate::DUPLICATE_SCHEMA
                | sqlstate::DUPLICATE_TABLE
                | sqlstate::DUPLICATE_OBJECT
                | sqlstate::LOCK_NOT_AVAILABLE,
            ),
            _,
        ) => fault.seen_as(FaultKind::Queued),
        (Some(sqlstate::READ_ONLY_SQL_TRANSACTION), _) => fault.seen_as(FaultKind::NodeReadOnly),
        // The script's own checks, whose messages have the remedy.
        (Some(sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE), Some(error)) => {
            Fault::setup(error.message())
        }
        _ => fault.in_own_sql(
            "the tables could not be created; use a role that may, or put the output of \
             `pgretry ledger sql` in a migration",
        ),
    }
}
