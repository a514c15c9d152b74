//! What a role must be granted to use the tables: the SQL for it, what is missing, and giving it.

use pgretry_core::capabilities::{Ddl, Routines};
use pgretry_core::{Engine, Phase, sqlstate};
use serde_json::Value;

use super::install::lock_sql;
use super::installed::LOGIN;
use super::routines::signatures;
use super::tables::{INSTALLATION, KEYS, LEDGER, Tables, check_role_name};
use super::{DatabaseInfo, Installed};
use crate::error::{ConfigError, Fault, FaultKind};
use crate::nodes::AdminConn;
use crate::sql::{Sql, json, literal};

const WRITING: &[&str] = &["SELECT", "INSERT", "UPDATE", "DELETE"];
const NEEDED: [(&str, &[&str]); 3] =
    [(INSTALLATION, &["SELECT"]), (LEDGER, WRITING), (KEYS, WRITING)];

/// The SQL that lets `role` use what [`install_sql`](super::install_sql) creates, and nothing else
/// in its schema. It holds no BEGIN or COMMIT, and can be run again.
///
/// `role` is the name as `pg_roles` has it, without quotes. Its letter case counts.
///
/// ```
/// let sql = pgretry::grant_sql(pgretry::Engine::Postgres, "pgretry", "shop-api")?;
/// assert!(sql.contains(r#"GRANT USAGE ON SCHEMA "pgretry" TO "shop-api";"#));
/// # Ok::<_, pgretry::ConfigError>(())
/// ```
///
/// # Errors
///
/// A schema that `install_sql` refuses; a role whose name does not have 1 to 63 bytes or has a
/// control character; and `public`, which would let every role forge a commit.
pub fn grant_sql(engine: Engine, schema: &str, role: &str) -> Result<String, ConfigError> {
    let tables = Tables::new(schema)?;
    check_role_name(role).map_err(ConfigError)?;
    // Tables from an earlier release lack the routines for keys, which any role may call by default.
    let has_routines = engine.capabilities().routines == Routines::All;
    let routines =
        signatures().filter(|_| has_routines).map(|signature| format!("\"{schema}\".{signature}"));
    let lacks = Lacks {
        role: role.to_owned(),
        schema: true,
        tables: NEEDED.map(|(table, rights)| (table, rights.to_vec())).into(),
        routines: routines.collect(),
    };
    Ok(lacks.grants(&tables).join("\n") + "\n")
}

/// The signatures of the routines that the engine has.
fn routines_of(engine: Engine) -> impl Iterator<Item = String> {
    signatures().filter(move |_| engine.capabilities().routines != Routines::None)
}

/// What one role may not do.
struct Lacks {
    role: String,
    schema: bool,
    tables: Vec<(&'static str, Vec<&'static str>)>,
    /// Qualified and quoted.
    routines: Vec<String>,
}

impl Lacks {
    /// Of the objects that exist. `role` is an expression. `None` if there is no such role.
    async fn read(
        conn: &mut AdminConn,
        tables: &Tables,
        engine: Engine,
        role: &str,
    ) -> Result<Option<Self>, Fault> {
        let may =
            WRITING.iter().map(|w| format!("'{w}', has_table_privilege(r.oid, c.oid, '{w}')"));
        let routines = match &Vec::from_iter(routines_of(engine))[..] {
            [] => "NULL".to_owned(),
            signatures => format!(
                "(SELECT json_agg(format('%I.%I(%s)', n.nspname, p.proname, \
                 oidvectortypes(p.proargtypes)) ORDER BY p.proname) FROM pg_catalog.pg_proc p \
                 WHERE p.pronamespace = n.oid \
                 AND format('%s(%s)', p.proname, oidvectortypes(p.proargtypes)) IN ('{}') \
                 AND NOT has_function_privilege(r.oid, p.oid, 'EXECUTE'))",
                signatures.join("', '").replace("pg_catalog.", "")
            ),
        };
        let sql = format!(
            "SELECT json_build_object('role', r.rolname, \
             'schema', has_schema_privilege(r.oid, n.oid, 'USAGE'), 'routines', {routines}, \
             'tables', (SELECT json_object_agg(c.relname, json_build_object({})) \
             FROM pg_catalog.pg_class c WHERE c.relnamespace = n.oid \
             AND c.relname IN ('{INSTALLATION}', '{LEDGER}', '{KEYS}')))::text \
             FROM pg_catalog.pg_roles r LEFT JOIN pg_catalog.pg_namespace n ON n.nspname = '{}' \
             WHERE r.rolname = {role}",
            may.collect::<Vec<_>>().join(", "),
            tables.schema
        );
        let found = json(conn.text(&sql, &[]).await?);
        let lacking = |(table, rights): (&'static str, &[&'static str])| {
            let rights = rights.iter().filter(|right| found["tables"][table][**right] == false);
            (table, rights.copied().collect())
        };
        let routines = found["routines"].as_array().into_iter().flatten();
        Ok(found["role"].as_str().map(|role| Self {
            role: role.to_owned(),
            schema: found["schema"] == false && found["tables"].is_object(),
            tables: NEEDED.map(lacking).into(),
            routines: routines.filter_map(Value::as_str).map(str::to_owned).collect(),
        }))
    }

    fn grants(&self, Tables { schema, .. }: &Tables) -> Vec<String> {
        let usage = self.schema.then(|| format!("USAGE ON SCHEMA \"{schema}\""));
        let tables = self.tables.iter().filter(|(_, rights)| !rights.is_empty());
        let tables =
            tables.map(|(table, rights)| format!("{} ON \"{schema}\".{table}", rights.join(", ")));
        let routines = self.routines.iter().map(|routine| format!("EXECUTE ON ROUTINE {routine}"));
        let role = self.role.replace('"', "\"\"");
        let all = usage.into_iter().chain(tables).chain(routines);
        all.map(|what| format!("GRANT {what} TO \"{role}\";")).collect()
    }
}

/// The statements that would give the role which pgretry works as all that it lacks.
pub async fn missing_grants(
    conn: &mut AdminConn,
    tables: &Tables,
    DatabaseInfo { node, installed, .. }: &DatabaseInfo,
) -> Result<Vec<String>, Fault> {
    if installed.distrust.is_some() {
        return Ok(Vec::new());
    }
    let role = installed.role.as_deref().filter(|role| *role != LOGIN);
    let role = role.map_or_else(|| "session_user".to_owned(), literal);
    match Lacks::read(conn, tables, node.engine, &role).await {
        // A server may keep its catalogs to itself.
        Err(fault) if fault.has_code(sqlstate::INSUFFICIENT_PRIVILEGE) => Ok(Vec::new()),
        lacks => Ok(lacks?.map(|lacks| lacks.grants(tables)).unwrap_or_default()),
    }
}

/// A role that cannot read the tables would take them for absent, and fail to create them.
pub async fn refuse_unreadable(
    conn: &mut AdminConn,
    tables: &Tables,
    info: &DatabaseInfo,
) -> Result<(), Fault> {
    let Installed { complete, version, unread, .. } = info.installed;
    if !complete || version.is_some() || unread {
        return Ok(());
    }
    match &missing_grants(conn, tables, info).await?[..] {
        [] => Ok(()),
        grants => Err(owner_must_run("the tables exist, but this role may not use them", grants)),
    }
}

fn owner_must_run(problem: &str, grants: &[String]) -> Fault {
    Fault::setup(format!("{problem}; have their owner run: {}", grants.join(" ")))
}

/// What `roles` lack. It fails if one of them does not exist.
pub async fn grants_for(
    conn: &mut AdminConn,
    tables: &Tables,
    engine: Engine,
    roles: &[String],
) -> Result<Vec<String>, Fault> {
    let mut grants = Vec::new();
    for role in roles {
        let lacks = Lacks::read(conn, tables, engine, &literal(role)).await?.ok_or_else(|| {
            Fault::setup(format!(
                "there is no role {role:?}; create it first, and give its name in the letter case \
                 that pg_roles has, without quotes"
            ))
        })?;
        grants.extend(lacks.grants(tables));
    }
    Ok(grants)
}

/// On PostgreSQL, every role gets all that it lacks, or none gets anything.
pub async fn grant(
    conn: &mut AdminConn,
    tables: &Tables,
    engine: Engine,
    roles: &[String],
    phase: &mut Phase,
) -> Result<(), Fault> {
    let grants = grants_for(conn, tables, engine, roles).await?;
    if grants.is_empty() {
        return Ok(());
    }
    *phase = Phase::Commit;
    // The other engines limit what may share a transaction with DDL.
    let is_atomic = engine.capabilities().ddl == Ddl::RollsBack;
    if is_atomic {
        conn.begin().await?;
        // Two grants on one object at once would fail with an internal error.
        conn.batch(&lock_sql()).await.map_err(|f| refusal(f, &grants))?;
    }
    for grant in &grants {
        conn.batch(grant).await.map_err(|fault| refusal(fault, &grants))?;
    }
    // From a role that may use an object but not share it, GRANT only warns.
    if !grants_for(conn, tables, engine, roles).await?.is_empty() {
        if is_atomic {
            conn.rollback().await?;
        }
        return Err(owner_must_run(MAY_NOT_GRANT, &grants));
    }
    if is_atomic { conn.commit().await } else { Ok(()) }
}

const MAY_NOT_GRANT: &str = "this role may not grant the use of the tables";

fn refusal(fault: Fault, grants: &[String]) -> Fault {
    match fault.sqlstate() {
        Some(sqlstate::INSUFFICIENT_PRIVILEGE) => owner_must_run(MAY_NOT_GRANT, grants),
        Some(sqlstate::LOCK_NOT_AVAILABLE) => fault.seen_as(FaultKind::Queued),
        Some(sqlstate::READ_ONLY_SQL_TRANSACTION) => fault.seen_as(FaultKind::NodeReadOnly),
        _ => fault,
    }
}
