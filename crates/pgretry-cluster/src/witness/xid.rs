//! The xid witness: the transaction's id, and enough to tell whether the id was reused.

use std::time::Duration;

use pgretry_core::witness::{self, Lineage};
use pgretry_core::{Finding, WhyUnknown, sqlstate};

use crate::error::Fault;
use crate::nodes::{AdminConn, NodeInfo};
use crate::settings::ClusterConfig;
use crate::sql::{CLOCK, Durability, Sql};
use crate::ticket::{ServerEpoch, Subject, Ticket, Xid};

/// The system identifier, then the epoch: the start time changes on a restart or a promotion, and
/// the replay position when the postmaster outlives a crash. All are whole numbers, so that no
/// session setting changes how they print.
const SERVER: &str = "pg_catalog.concat_ws(' ', (pg_catalog.pg_control_system()).system_identifier, \
    (pg_catalog.date_part('epoch', pg_catalog.pg_postmaster_start_time()) \
    OPERATOR(pg_catalog.*) 1000000)::bigint, \
    coalesce(pg_catalog.pg_last_wal_replay_lsn() OPERATOR(pg_catalog.-) '0/0', 0))";

/// Also limits how long the backend waits for COMMIT, since it is in progress until it ends.
pub fn identity_sql(node: &NodeInfo, limit: Duration) -> String {
    let limit_idle = node.limit_idle_sql(limit);
    let durability = Durability::current_sql();
    format!(
        "SELECT pg_catalog.concat_ws(' ', pg_catalog.pg_current_xact_id(), {SERVER}, {durability}, \
         ({CLOCK} OPERATOR(pg_catalog.*) 1000000)::bigint, {limit_idle})"
    )
}

pub(super) async fn identify(
    sql: &mut dyn Sql,
    node: &NodeInfo,
    limit: Duration,
) -> Result<Ticket, Fault> {
    let query = identity_sql(node, limit);
    let reply = sql.guarded_text(&query).await.map_err(|fault| match fault.sqlstate() {
        Some(sqlstate::INSUFFICIENT_PRIVILEGE | sqlstate::UNDEFINED_FUNCTION) => fault.in_own_sql(
            "the transaction's id could not be read; install the ledger, or see `pgretry doctor`",
        ),
        _ => fault,
    })?;
    read_ticket(&reply.unwrap_or_default())
}

/// Reads the reply to [`identity_sql`].
pub fn read_ticket(reply: &str) -> Result<Ticket, Fault> {
    let parsed = reply.split_once(' ').and_then(|(xid, server)| {
        let durability = server.split(' ').nth(3).and_then(Durability::parse).unwrap_or_default();
        Some(Xid { xid: xid.parse().ok()?, server: parse_epoch(server)?, durability })
    });
    let id = parsed.ok_or_else(|| Fault::odd_reply("the transaction's id"))?;
    Ok(Ticket(Subject::Xid(id)))
}

/// Whether a server that has been through a recovery has the commit that got this `reply` to
/// [`identity_sql`]. It gives an id out again unless it has replayed the transaction's start, which
/// a later commit or a checkpoint shows.
pub(super) fn is_kept_sql(reply: &str) -> Option<String> {
    let mut words = reply.split(' ');
    let xid: u64 = words.next()?.parse().ok()?;
    let system: i64 = words.next()?.parse().ok()?;
    let time: i64 = words.nth(3)?.parse().ok()?;
    Some(format!(
        "SELECT (CASE WHEN (pg_control_system()).system_identifier <> {system} \
         OR '{xid}'::xid8 >= pg_snapshot_xmax(pg_current_snapshot()) \
         OR pg_xact_status('{xid}'::xid8) <> 'committed' THEN false \
         ELSE coalesce(date_part('epoch', pg_last_xact_replay_timestamp()) * 1000000 >= {time} - 1, \
         (SELECT split_part(next_xid, ':', 1)::numeric * 4294967296 + split_part(next_xid, ':', 2)::numeric \
         > {xid} FROM pg_control_checkpoint())) END)::text"
    ))
}

pub(super) async fn status(
    conn: &mut AdminConn,
    config: &ClusterConfig,
    id: &Xid,
) -> Result<Finding, Fault> {
    // A ticket can be brought to any engine.
    let node = NodeInfo::read(conn, config.engine, None).await?;
    if node.xid_problem.is_some() {
        return Ok(Finding::Unknown(match node.can() {
            can if can.is_postgres_server => WhyUnknown::Refused,
            _ => WhyUnknown::OtherDatabase,
        }));
    }
    // The message makes our COMMIT wait for a synchronous standby, which an id alone does not.
    let sql = format!(
        "SELECT coalesce(CASE WHEN $1::xid8 < pg_current_xact_id() \
         THEN pg_xact_status($1::xid8) ELSE 'aborted' END, '') || ',' || {SERVER} || ' ' || \
         pg_logical_emit_message(true, 'pgretry', '')::text"
    );
    // The role that was just found able to ask.
    conn.role = None;
    conn.begin().await?;
    let reply = conn.text(&sql, &[&id.xid.to_string()]).await?.unwrap_or_default();
    let parsed = reply.split_once(',').and_then(|(s, rest)| Some((s, parse_epoch(rest)?)));
    let (status, server) = parsed.ok_or_else(|| Fault::odd_reply("a transaction's status"))?;
    // Only a commit leaves something that a standby could lack.
    let durability = if status == "committed" { id.durability } else { Durability::Local };
    conn.commit_with(&format!("SELECT {}", Durability::raise_sql(&durability.to_sql()))).await?;
    let lineage = if server.system != id.server.system {
        Lineage::Foreign
    } else if server == id.server {
        Lineage::Unbroken
    } else {
        Lineage::Interrupted
    };
    Ok(witness::xid(Some(status).filter(|status| !status.is_empty()), lineage))
}

fn parse_epoch(text: &str) -> Option<ServerEpoch> {
    let mut words = text.split(' ');
    Some(ServerEpoch {
        system: words.next()?.parse().ok()?,
        started: words.next()?.parse().ok()?,
        replayed: words.next()?.parse().ok()?,
    })
}
