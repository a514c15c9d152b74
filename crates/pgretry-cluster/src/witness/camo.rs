//! PGD's CAMO: the origin and its partner know what became of a commit.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use pgretry_core::{Answer, Engine, Finding, Outcome, WhyUnknown, sqlstate, witness};

use crate::error::{FailureKind, Fault, FaultKind};
use crate::nodes::{AdminConn, Cluster, NodeInfo, Route, Routes};
use crate::settings::ClusterConfig;
use crate::sql::{CLOCK, EQ, Sql, literal};
use crate::ticket::{CamoId, Subject, Ticket};

const NOT_PGD: Finding = Finding::Unknown(WhyUnknown::OtherDatabase);

const PARTNER_READY: &str =
    "SELECT (bdr.is_camo_partner_connected() AND bdr.is_camo_partner_ready())::pg_catalog.text";

const SESSION_SCOPE: &str = "pg_catalog.current_setting('bdr.commit_scope')";

/// PGD sends both ids as ParameterStatus, which pools hide. EDB does not document this reading.
/// `scope` is an expression.
fn identity_sql(scope: &str) -> String {
    format!(
        "SELECT pg_catalog.concat_ws(' ', pg_catalog.current_setting('bdr.local_node_id'), \
         pg_catalog.txid_current() OPERATOR(pg_catalog.%) 4294967296, \
         pg_catalog.floor({CLOCK})::bigint, {scope})"
    )
}

/// The ids of a transaction whose commit scope pgretry has not set, but expects to be `scope`.
pub fn session_identity_sql(scope: &str, node: &NodeInfo) -> String {
    if node.scopes.group.as_deref() != Some(scope) {
        return identity_sql(SESSION_SCOPE);
    }
    // Where the session's scope is empty, the group's default applies, which may have changed since
    // it was read.
    identity_sql(&format!(
        "CASE WHEN {SESSION_SCOPE} {EQ} '' AND EXISTS (SELECT 1 FROM bdr.node_group_summary \
         WHERE default_commit_scope {EQ} {scope}) THEN {scope} ELSE {SESSION_SCOPE} END",
        scope = literal(scope)
    ))
}

pub(super) async fn identify(
    sql: &mut dyn Sql,
    scope: &str,
    may_degrade: bool,
) -> Result<Ticket, Fault> {
    let query = identity_sql(SESSION_SCOPE);
    let reply = sql.guarded_text(&query).await.map_err(own_sql)?.unwrap_or_default();
    read_ticket(&reply, scope, may_degrade)
}

/// Reads the reply to [`session_identity_sql`].
pub fn read_ticket(reply: &str, scope: &str, may_degrade: bool) -> Result<Ticket, Fault> {
    let mut words = reply.splitn(4, ' ');
    let mut parse = || {
        let node = words.next()?.parse().ok()?;
        let xid = words.next()?.parse().ok()?;
        Some((CamoId { node, xid, sent: words.next()?.parse().ok()?, may_degrade }, words.next()?))
    };
    match parse() {
        Some((id, found)) if found == scope => Ok(Ticket(Subject::Camo(id))),
        Some(_) => Err(Fault::setup(
            "the closure changed bdr.commit_scope; name the scope in the call's options instead",
        )),
        None => Err(Fault::odd_reply("the node's and the transaction's ids")),
    }
}

pub async fn partner_ready(conn: &mut AdminConn) -> Result<bool, Fault> {
    Ok(conn.qualified_text(PARTNER_READY).await.map_err(own_sql)?.as_deref() == Some("true"))
}

/// Asked outside the transaction, where it would take the snapshot.
pub(super) async fn check_partner(
    config: &ClusterConfig,
    route: &Arc<Route>,
) -> Result<bool, Fault> {
    let ready = partner_ready(&mut AdminConn::pooled(route).await?).await?;
    if ready || config.allow_degraded_camo {
        return Ok(ready);
    }
    Err(Fault::refused(
        FailureKind::PartnerNotReady,
        "the CAMO partner is not connected or not ready, so a commit in doubt could not be settled",
    ))
}

/// Asks every node, since nothing says beforehand which is the origin and which its partner.
pub(super) async fn ask_pair(
    cluster: &Cluster,
    routes: &Routes,
    id: &CamoId,
) -> Result<Finding, Fault> {
    let mut asking: FuturesUnordered<_> =
        routes.all().iter().map(|route| ask(&cluster.config, route, id)).collect();
    let mut so_far = Ok(NOT_PGD);
    while let Some(reply) = asking.next().await {
        let is_open = !so_far.as_ref().is_ok_and(|found| found.answer() != Answer::Pending);
        match reply.as_ref().map(|finding| finding.answer()) {
            Ok(Answer::Final(Outcome::Unknown)) if is_open || matches!(reply, Ok(NOT_PGD)) => {}
            Ok(Answer::Final(Outcome::Committed | Outcome::NotCommitted)) => return reply,
            // A node that refuses must not end the asking while another may still answer.
            Err(fault) if is_open && !cluster.class_of(fault).is_retried() => {}
            _ => so_far = reply,
        }
    }
    so_far
}

async fn ask(config: &ClusterConfig, route: &Arc<Route>, id: &CamoId) -> Result<Finding, Fault> {
    let mut conn = AdminConn::separate(route).await?;
    if NodeInfo::read(&mut conn, config.engine, None).await?.engine != Engine::Pgd {
        return Ok(NOT_PGD);
    }
    // In autocommit, since the partner's "aborted" is a decision, which must not be rolled back.
    let sql = format!(
        "SELECT bdr.logical_transaction_status('{node}'::pg_catalog.oid, '{xid}'::pg_catalog.oid) \
         OPERATOR(pg_catalog.||) pg_catalog.concat(',', pg_catalog.floor({CLOCK})::bigint)",
        node = id.node,
        xid = id.xid
    );
    let reply = match conn.qualified_text(&sql).await {
        Ok(Some(reply)) => reply,
        Ok(None) => return Ok(Finding::Unknown(WhyUnknown::Unproven)),
        // The status call's errors are undocumented, so it is repeated.
        Err(fault)
            if fault.kind == FaultKind::Server
                && !fault.has_code(sqlstate::INSUFFICIENT_PRIVILEGE) =>
        {
            return Ok(Finding::Unknown(WhyUnknown::Unreachable));
        }
        Err(fault) => return Err(own_sql(fault)),
    };
    let parsed = reply.rsplit_once(',').and_then(|(s, now)| Some((s, now.parse::<u64>().ok()?)));
    let (status, now) = parsed.ok_or_else(|| Fault::odd_reply("a transaction's status"))?;
    let age = Duration::from_secs(now.saturating_sub(id.sent));
    Ok(witness::camo(status, id.may_degrade, age))
}

fn own_sql(fault: Fault) -> Fault {
    let remedy = "PGD's CAMO functions could not be called; the role must be in bdr_application";
    if fault.sqlstate().is_some_and(sqlstate::is_about_access) {
        fault.in_own_sql(remedy)
    } else {
        fault
    }
}
