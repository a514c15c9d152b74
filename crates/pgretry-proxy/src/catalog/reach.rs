//! Reading what each name of a database can reach, which a session needs before it hides a fault.

use std::sync::Arc;

use pgretry_cluster::error::Fault;
use pgretry_cluster::sql::{Sql, json};
use pgretry_sql::{Access, Effects, FIRST_USER_OID, Reach, ReachBuilder};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::routines::declared;

const READ: &str = include_str!("reach.sql");

/// The connection may be a client's, with settings that would fail these queries.
const SETTINGS: &str =
    "SET LOCAL client_encoding = 'UTF8'; SET LOCAL statement_timeout = 0; SET LOCAL jit = off;";

/// Those that [`READ`] depends on, each with a column that holds the OID of a user's object.
const CATALOGS: [(&str, &str); 11] = [
    ("pg_attrdef", "oid"),
    ("pg_class", "oid"),
    ("pg_constraint", "oid"),
    ("pg_description", "objoid"),
    ("pg_inherits", "inhrelid"),
    ("pg_operator", "oid"),
    ("pg_policy", "oid"),
    ("pg_proc", "oid"),
    ("pg_rewrite", "oid"),
    ("pg_trigger", "oid"),
    ("pg_type", "oid"),
];

/// The latest reading. Sessions take turns, so those that failed together share one.
#[derive(Default)]
pub(crate) struct ReachCache(Mutex<Option<Reading>>);

struct Reading {
    reach: Arc<Reach>,
    node: usize,
    version: Option<String>,
    /// It was found current after this time.
    checked_at: Instant,
}

impl ReachCache {
    /// As it was on `node` at some time after `since`. `connect` is awaited only if a question is due.
    pub(crate) async fn read<'c>(
        &self,
        node: usize,
        since: Instant,
        connect: impl Future<Output = Result<&'c mut dyn Sql, Fault>>,
    ) -> Result<Arc<Reach>, Fault> {
        let mut cached = self.0.lock().await;
        cached.take_if(|reading| reading.node != node);
        if let Some(reading) = cached.as_ref().filter(|reading| reading.checked_at >= since) {
            return Ok(reading.reach.clone());
        }
        let conn = connect.await?;
        let checked_at = Instant::now();
        // The version is read first, so a change in between makes the next one differ.
        let version = conn.secure_text(&format!("{SETTINGS} {}", version_sql())).await?;
        let reach = match cached.as_ref().filter(|reading| reading.version == version) {
            Some(reading) => reading.reach.clone(),
            None => {
                let reply = conn.secure_text(&format!("{SETTINGS} {READ}")).await?;
                let building = tokio::task::spawn_blocking(|| build(&json(reply)));
                let reach = building.await.ok().flatten();
                Arc::new(reach.ok_or_else(|| Fault::odd_reply("the catalog"))?)
            }
        };
        *cached = Some(Reading { reach: reach.clone(), node, version, checked_at });
        Ok(reach)
    }
}

/// Gives a text that changes with any row of the [`CATALOGS`].
fn version_sql() -> String {
    let rows = CATALOGS.map(|(catalog, oid)| {
        format!("SELECT xmin FROM {catalog} WHERE {oid} >= {FIRST_USER_OID}")
    });
    format!(
        "SELECT concat(count(*), ' ', sum(hashtext(xmin::text))) FROM ({}) objects",
        rows.join(" UNION ALL ")
    )
}

fn build(catalog: &Value) -> Option<Reach> {
    let catalog = catalog.as_object()?;
    let list = |name| catalog.get(name).and_then(Value::as_array).into_iter().flatten();
    let mut builder = ReachBuilder::default();
    for edge in list("edges") {
        let (name, target) = (edge[0].as_str()?, edge[2].as_str()?);
        let accesses: &[(Access, Access)] = match edge[1].as_str()? {
            "any" => &[(Access::Read, Access::Read), (Access::Write, Access::Write)],
            "read" => &[(Access::Read, Access::Read)],
            "write" => &[(Access::Write, Access::Write)],
            "call" => &[(Access::Call, Access::Write)],
            _ => &[(Access::Call, Access::Read)],
        };
        for &(from, to) in accesses {
            builder
                .add_edge((name, from), (target, if edge[3] == true { Access::Call } else { to }));
        }
    }
    for routine in list("routines") {
        let (name, is_volatile) = (routine[0].as_str()?, routine[1] == true);
        let is_native = routine[2] == "c" || routine[2] == "internal";
        match (routine[4].as_str().and_then(declared), routine[3].as_str()) {
            (Some(effects), _) => {
                builder.add_native(name, is_volatile);
                builder.add_effects(name, Access::Call, effects);
            }
            // The edges say what a body in standard SQL uses.
            (_, Some("")) => builder.add_native(name, is_volatile),
            (_, Some(source)) => builder.add_source(name, source),
            (_, None) if is_native || !is_volatile => builder.add_native(name, is_volatile),
            (_, None) => {
                builder.add_opaque(name);
                builder.add_effects(name, Access::Call, Effects::UNREAD_ROUTINE);
            }
        }
    }
    for name in list("foreign") {
        builder.add_effects(name.as_str()?, Access::Write, Effects::WRITES | Effects::EXTERNAL);
    }
    for name in list("unlogged") {
        builder.add_effects(name.as_str()?, Access::Read, Effects::USES_UNLOGGED);
    }
    Some(builder.build())
}
