//! Creating the tables.

use pgretry_core::sqlstate::INVALID_TEXT_REPRESENTATION;
use pgretry_core::{Engine, Phase, sqlstate};

use super::DatabaseInfo;
use super::routines::create_routines_sql;
use super::tables::{INSTALLATION, KEYS, LEDGER, LEDGER_REPLACED, TOKEN_EXPIRED, Tables, VERSION};
use crate::cluster::AdminConn;
use crate::error::{ConfigError, Fault, FaultKind};
use crate::sql::Sql;

/// The SQL that [`Db::install`](crate::Db::install) runs, for an application's own migrations. It
/// holds no BEGIN or COMMIT, and can be run again.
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
    Ok(statements(engine, &Tables::new(schema)?).join(";\n\n") + ";\n")
}

pub(super) fn statements(engine: Engine, tables: &Tables) -> Vec<String> {
    let Tables { schema, installation, ledger, keys, .. } = tables;
    // A key that starts with the time is cheapest on one server, and makes one node hot on many.
    let (ledger_key, expiry_index) = match engine.is_distributed() {
        true => ("token, expires", "bucket, expires"),
        false => ("expires, token", "expires"),
    };
    let mut statements = vec![
        format!("CREATE SCHEMA IF NOT EXISTS \"{schema}\""),
        format!(
            "CREATE TABLE IF NOT EXISTS {installation} (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    version integer NOT NULL,
    id uuid NOT NULL,
    token_seconds integer NOT NULL DEFAULT 600 CHECK (token_seconds > 0),
    grace_seconds integer NOT NULL DEFAULT 300 CHECK (grace_seconds >= 0)
)"
        ),
        format!(
            "-- A table that is made anew has forgotten its commits, so it gets a new id.
DELETE FROM {installation} WHERE version = {VERSION} AND 2 > (
    SELECT count(*) FROM pg_catalog.pg_tables
    WHERE schemaname = '{schema}' AND tablename IN ('{LEDGER}', '{KEYS}')
)"
        ),
        format!(
            "CREATE TABLE IF NOT EXISTS {ledger} (
    expires bigint NOT NULL,
    token uuid NOT NULL,
    committed boolean NOT NULL,
    PRIMARY KEY ({ledger_key})
)"
        ),
        format!(
            "CREATE TABLE IF NOT EXISTS {keys} (
    key text NOT NULL,
    scope text NOT NULL,
    fingerprint text,
    token uuid NOT NULL,
    bucket smallint NOT NULL,
    expires bigint NOT NULL,
    result text,
    PRIMARY KEY (key, scope)
)"
        ),
        format!("CREATE INDEX IF NOT EXISTS {KEYS}_expiry ON {keys} ({expiry_index})"),
    ];
    statements.extend((engine == Engine::Postgres).then(|| first_procedure(tables)));
    statements.push(format!(
        "INSERT INTO {installation} (version, id)
VALUES ({VERSION}, md5(random()::text || clock_timestamp()::text)::uuid)
ON CONFLICT (only_row) DO NOTHING"
    ));
    statements.extend(additions(engine, tables));
    statements
}

/// What later releases have added to format 1. None of it waits for a running transaction.
fn additions(engine: Engine, tables: &Tables) -> Vec<String> {
    let Tables { installation, ledger, mark_commit, .. } = tables;
    if engine != Engine::Postgres {
        return Vec::new();
    }
    // The server keeps its plans, where SQL sent with each COMMIT is planned each time.
    let procedure = format!(
        "CREATE OR REPLACE PROCEDURE {mark_commit}(
    expires bigint, token uuid, meant_for uuid, ledger_oid bigint, wait boolean, callers_role text
) LANGUAGE plpgsql AS $$
DECLARE
    is_the_ledger boolean;
BEGIN
    IF NOT wait THEN
        {};
    END IF;
    INSERT INTO {ledger} AS l VALUES ($1, $2, true)
    RETURNING l.tableoid = $4 AND EXISTS (SELECT FROM {installation} WHERE id = $3)
    INTO is_the_ledger;
    IF NOT is_the_ledger THEN
        RAISE '{LEDGER_REPLACED}' USING ERRCODE = '{INVALID_TEXT_REPRESENTATION}';
    END IF;
    -- After the insert, which may have waited while its fence was pruned.
    IF pg_catalog.date_part('epoch', pg_catalog.clock_timestamp()) >= $1 THEN
        RAISE '{TOKEN_EXPIRED}' USING ERRCODE = '{INVALID_TEXT_REPRESENTATION}';
    END IF;
    IF callers_role IS NOT NULL THEN
        callers_role := pg_catalog.set_config('role', callers_role, true);
    END IF;
END $$",
        tables.lock_now_sql().replace("; ", ";\n        ")
    );
    let vacuum = format!(
        "-- Truncating takes a lock that would turn markers away.
ALTER TABLE {ledger} SET (vacuum_truncate = off)"
    );
    let analyze = format!(
        "-- The planner then knows that it has one row, which is too few for autovacuum to count.
ANALYZE {installation}"
    );
    vec![procedure, vacuum, analyze, create_routines_sql(&tables.schema)]
}

/// For processes of the first release, which may be running beside this one.
fn first_procedure(Tables { schema, ledger, .. }: &Tables) -> String {
    format!(
        "CREATE OR REPLACE PROCEDURE \"{schema}\".record_commit(bigint, uuid) LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO {ledger} VALUES ($1, $2, true);
    -- After the insert, which may have waited while its fence was pruned.
    IF pg_catalog.date_part('epoch', pg_catalog.clock_timestamp()) >= $1 THEN
        RAISE 'pgretry_token_expired' USING ERRCODE = '{INVALID_TEXT_REPRESENTATION}';
    END IF;
END $$"
    )
}

/// Creates or upgrades the tables. `phase` becomes [`Phase::Commit`] before anything is changed.
pub(crate) async fn install_tables(
    conn: &mut AdminConn,
    tables: &Tables,
    info: &DatabaseInfo,
    phase: &mut Phase,
) -> Result<(), Fault> {
    let (engine, installed) = (info.node.engine, &info.installed);
    let upgrading = installed.version == Some(VERSION) && installed.complete;
    let mut statements = match (installed.version, &installed.ledger) {
        _ if upgrading && !installed.lacks_routines(engine) => return Ok(()),
        // The tables work without the additions, which a standby gets from its primary.
        _ if upgrading && !info.node.writable => return Ok(()),
        _ if upgrading => additions(engine, tables),
        (Some(VERSION) | None, _) if !installed.unread => statements(engine, tables),
        (_, ledger) => {
            return Err(installed.refuse(ledger.as_ref().err().map_or("", |e| e)));
        }
    };
    // Even IF NOT EXISTS needs the right to create a schema.
    let exists = "SELECT nspname::text FROM pg_catalog.pg_namespace WHERE nspname = ";
    let exists = conn.text(&format!("{exists}'{}'", tables.schema), &[]).await?;
    if exists.is_some() && !upgrading {
        statements.remove(0);
    }
    *phase = Phase::Commit;
    let messages = match engine {
        Engine::Postgres => vec![format!(
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; {}; {}",
            lock_sql(),
            statements.join("; ")
        )],
        // These limit what may share a transaction with DDL.
        _ => statements,
    };
    for message in &messages {
        match conn.batch(message).await {
            // A role that may use the tables need not own them, and does without.
            Err(fault) if upgrading && fault.has_code(sqlstate::INSUFFICIENT_PRIVILEGE) => {}
            other => other.map_err(install_fault)?,
        }
    }
    Ok(())
}

/// Has those who change the set-up take turns.
pub(super) fn lock_sql() -> String {
    format!("SELECT pg_advisory_xact_lock(hashtext('pgretry.{INSTALLATION}'))")
}

fn install_fault(fault: Fault) -> Fault {
    match fault.sqlstate() {
        // Another process is creating the same thing.
        Some(
            sqlstate::UNIQUE_VIOLATION
            | sqlstate::DUPLICATE_SCHEMA
            | sqlstate::DUPLICATE_TABLE
            | sqlstate::DUPLICATE_OBJECT,
        ) => fault.seen_as(FaultKind::Queued),
        Some(sqlstate::READ_ONLY_SQL_TRANSACTION) => fault.seen_as(FaultKind::NodeReadOnly),
        _ => fault.in_own_sql(
            "the tables could not be created; use a role that may, or put the output of \
             `pgretry ledger sql` in a migration",
        ),
    }
}
