//! Counting and deleting expired tokens and keys, in small batches, from any number of processes.

use std::str::FromStr;

use pgretry_core::{Engine, sqlstate};
use uuid::Uuid;

use super::Installed;
use super::tables::Tables;
use crate::error::Fault;
use crate::nodes::AdminConn;
use crate::sql::Sql;

const BATCH: u64 = 1000;
const MAX_BATCH: u64 = 64 * BATCH;
/// How many expired tokens one scan collects, where no index finds them.
const SCAN_LIMIT: usize = 200_000;
/// On distributed engines the expiry index starts with the bucket. The others have more buckets.
const BUCKETS: &str = "bucket IN (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)";

pub(super) async fn delete_expired(
    conn: &mut AdminConn,
    tables: &Tables,
    installed: &Installed,
    engine: Engine,
    deleted: &mut u64,
) -> Result<(), Fault> {
    conn.role.clone_from(&installed.role);
    for target in targets(tables, installed, engine, true) {
        if target.table == tables.ledger && engine.capabilities().has_own_storage {
            delete_by_token(conn, tables, &target.expired, deleted).await?;
            continue;
        }
        // Each batch starts where the last ended. An old snapshot elsewhere keeps the deleted rows
        // in the index, and stepping over them all again would take quadratic time.
        let mut from = i64::MIN + 1;
        let mut size = BATCH;
        loop {
            let Some(reply) = run(conn, tables, &target.delete_sql(engine, from, size)).await?
            else {
                break;
            };
            let (count, last) = reply.split_once(' ').unwrap_or_default();
            let (count, last): (u64, i64) = (number(count)?, number(last)?);
            *deleted += count;
            if count < size {
                break;
            }
            // Rows that expire in the same second can only be read from their start.
            size = if last == from && !engine.capabilities().has_own_storage {
                MAX_BATCH.min(size * 2)
            } else {
                BATCH
            };
            from = last;
        }
    }
    Ok(())
}

/// The key starts with a random token, and may be hashed. So no batch could resume where another
/// ended, and one scan finds the rows for all of them.
async fn delete_by_token(
    conn: &mut AdminConn,
    tables: &Tables,
    expired: &str,
    deleted: &mut u64,
) -> Result<(), Fault> {
    let ledger = &tables.ledger;
    let scan = format!(
        "SELECT string_agg(token::text, ' ') \
         FROM (SELECT token FROM {ledger} WHERE {expired} LIMIT {SCAN_LIMIT}) e"
    );
    while let Some(found) = run(conn, tables, &scan).await? {
        let tokens: Vec<Uuid> = found.split_whitespace().map(number).collect::<Result<_, _>>()?;
        for batch in tokens.chunks(BATCH as usize) {
            let batch = Vec::from_iter(batch.iter().map(Uuid::to_string)).join("', '");
            let sql = format!(
                "WITH gone AS (DELETE FROM {ledger} WHERE token IN ('{batch}') AND {expired} \
                 RETURNING 1) SELECT count(*)::text FROM gone"
            );
            match run(conn, tables, &sql).await?.as_deref().map(number::<u64>).transpose()? {
                Some(count @ 1..) => *deleted += count,
                // Another process is at the same rows.
                _ => return Ok(()),
            }
        }
        if tokens.len() < SCAN_LIMIT {
            break;
        }
    }
    Ok(())
}

/// Runs a query in a transaction of its own. `None` if another process is at the same rows, or has
/// locked the table.
async fn run(conn: &mut AdminConn, tables: &Tables, sql: &str) -> Result<Option<String>, Fault> {
    conn.begin().await?;
    match conn.text(sql, &[]).await {
        Ok(reply) => conn.commit().await.map(|()| Some(reply.unwrap_or_default())),
        Err(fault) if fault.has_code(sqlstate::LOCK_NOT_AVAILABLE) => {
            conn.rollback().await.map(|()| None)
        }
        Err(fault) => Err(fault.in_own_sql(&tables.remedy("pruning failed"))),
    }
}

/// Counts up to `limit` prunable rows in each table; `None` if this role can use neither. Calls wait
/// for this, so it must never scan a table.
pub async fn count_expired(
    conn: &mut AdminConn,
    tables: &Tables,
    installed: &Installed,
    engine: Engine,
    limit: u64,
) -> Result<Option<u64>, Fault> {
    let counts: Vec<_> = targets(tables, installed, engine, false)
        .map(|target| target.count_sql(engine, limit))
        .collect();
    if counts.is_empty() {
        return Ok(None);
    }
    let count = installed.query(conn, &format!("SELECT ({})::text", counts.join(" + "))).await?;
    number(&count.unwrap_or_default()).map(Some)
}

struct PruneTarget<'t> {
    table: &'t str,
    key: &'static str,
    expired: String,
}

fn targets<'t>(
    tables: &'t Tables,
    installed: &Installed,
    engine: Engine,
    even_if_locked: bool,
) -> impl Iterator<Item = PruneTarget<'t>> {
    // The grace covers clocks that disagree after a failover.
    let expired = format!(
        "expires < (SELECT floor(date_part('epoch', now()))::bigint - grace_seconds FROM {})",
        tables.installation
    );
    let keys = PruneTarget {
        table: &tables.keys,
        key: "key, scope",
        expired: if engine.capabilities().has_own_storage {
            format!("{BUCKETS} AND {expired}")
        } else {
            expired.clone()
        },
    };
    let ledger = PruneTarget { table: &tables.ledger, key: "expires, token", expired };
    let ledger =
        (installed.ledger.is_ok() && (even_if_locked || !installed.is_locked())).then_some(ledger);
    let keys =
        (installed.keys.is_ok() && (even_if_locked || !installed.keys_locked)).then_some(keys);
    ledger.into_iter().chain(keys)
}

impl PruneTarget<'_> {
    fn count_sql(&self, engine: Engine, limit: u64) -> String {
        let Self { table, expired, .. } = self;
        let rows = if engine.capabilities().has_own_storage {
            // No index has the rows in order of expiry, so this is a sample.
            format!("(SELECT * FROM {table} LIMIT {limit}) s WHERE {expired}")
        } else {
            // Without the order, the planner expects to find them soon in a scan.
            format!("{table} WHERE {expired} ORDER BY expires LIMIT {limit}")
        };
        format!("(SELECT count(*) FROM (SELECT 1 FROM {rows}) e)")
    }

    /// Gives how many rows it deleted, and their latest expiry.
    fn delete_sql(&self, engine: Engine, from: i64, size: u64) -> String {
        let Self { table, key, expired, .. } = self;
        let (batch, expired) = if engine.capabilities().has_own_storage {
            (
                format!("({key}) IN (SELECT {key} FROM {table} WHERE {expired} LIMIT {BATCH})"),
                expired.clone(),
            )
        } else {
            let expired = format!("expires >= {from} AND {expired}");
            let rows = format!("{table} WHERE {expired} ORDER BY expires LIMIT {size}");
            // In a form that no index serves, so that the rows are fetched by their place.
            let again = format!("({expired}) IS TRUE");
            (format!("ctid = ANY (ARRAY(SELECT ctid FROM {rows}))"), again)
        };
        // Checked again, since a key may have been pruned and claimed anew meanwhile.
        format!(
            "WITH gone AS (DELETE FROM {table} WHERE {batch} AND {expired} RETURNING expires) \
             SELECT count(*)::text || ' ' || coalesce(max(expires), 0)::text FROM gone"
        )
    }
}

fn number<T: FromStr>(reply: &str) -> Result<T, Fault> {
    reply.parse().map_err(|_| Fault::odd_reply("expired rows"))
}
