//! An error from CALL, DO or CREATE INDEX CONCURRENTLY may follow a commit inside the statement.
//!
//! pgretry does not see the closure's SQL, so after an error it finds out what was sent.

use std::sync::Arc;

use pgretry_cluster::error::{FailureKind, Fault, FaultKind, within};
use pgretry_cluster::nodes::{AdminConn, Lease, Route, activity};
use pgretry_cluster::sql::DbConnection;
use pgretry_core::sqlstate::{
    DUPLICATE_PREPARED_STATEMENT, READ_ONLY_SQL_TRANSACTION, SYNTAX_ERROR,
};
use pgretry_core::{AtCommit, Engine, ServerError};
use pgretry_sql::commits_inside_on;

use super::{Attempt, Driver};

/// Gives `fault` back as it is only if it still proves that nothing was committed.
pub(super) async fn rule_out<D: Driver>(
    fault: Fault,
    attempt: &Attempt<'_>,
    route: &Arc<Route>,
    lease: &mut Lease<D::Pooled>,
) -> Fault {
    let engine = attempt.progress.engine.unwrap_or_default();
    let verdict = attempt.cluster.policy.judge(fault.cause(), engine);
    let Some(error) = fault.server.as_deref().filter(|_| fault.kind == FaultKind::Server) else {
        return fault;
    };
    let unrun = [READ_ONLY_SQL_TRANSACTION, SYNTAX_ERROR, DUPLICATE_PREPARED_STATEMENT];
    let refused_unrun = error.context().is_none()
        && (verdict.is_stale_statement() || unrun.contains(&error.sqlstate()));
    if refused_unrun || verdict.spends_connection() && verdict.at_commit() != AtCommit::RolledBack {
        return fault;
    }
    let doubted = match &attempt.spec.settings.sql {
        Some(sql) => Ok(commits_inside_on(sql.as_bytes(), engine)),
        None => ask_the_server::<D>(error, engine, attempt, route, lease).await,
    };
    let why = match doubted {
        Ok(false) => return fault,
        Ok(true) => "the statement can commit a part of its work before it fails, and may have",
        Err(_) => {
            "pgretry could not learn from pg_stat_activity whether the statement commits inside \
             itself; give its text to the option `sql`"
        }
    };
    fault.seen_as(FaultKind::Application).blaming(FailureKind::InDoubt, why)
}

async fn ask_the_server<D: Driver>(
    error: &ServerError,
    engine: Engine,
    attempt: &Attempt<'_>,
    route: &Arc<Route>,
    lease: &mut Lease<D::Pooled>,
) -> Result<bool, Fault> {
    // CONTEXT ends with the outermost routine. It tells also where a pooler has moved on.
    let outermost = error.context().and_then(|context| context.lines().last()).unwrap_or_default();
    if outermost.contains("inline_code_block") || outermost.contains("anonymous code block") {
        return Ok(true);
    }
    let limit = attempt.cluster.limits.step_timeout;
    let since = lease.since;
    let ask = |mut conn: AdminConn| async move {
        activity::since(&mut conn, since, limit, outermost).await
    };
    let recent = match ask(AdminConn::spare(route).await?).await {
        // The connection may have broken while it was kept.
        Err(fault) if fault.kind != FaultKind::TimedOut => {
            ask(AdminConn::spare(route).await?).await?
        }
        recent => recent?,
    };
    if recent.procedures.iter().any(|name| names_routine(outermost, name)) {
        return Ok(true);
    }
    let suspects: Vec<_> =
        recent.backends.iter().filter(|b| commits_inside_on(b.sql.as_bytes(), engine)).collect();
    if !suspects.is_empty() && D::LENDS_CONNECTIONS {
        // Not before, since it replaces the connection's latest statement.
        let query = "SELECT pg_catalog.pg_backend_pid()::pg_catalog.text";
        let asked = lease.mark_dirty().sql().text(query, &[]);
        let pid = within(limit, asked).await?;
        if let Some(ours) = recent.backends.iter().find(|b| Some(&b.pid) == pid.as_ref()) {
            return Ok(commits_inside_on(ours.sql.as_bytes(), engine));
        }
    }
    Ok(suspects.iter().any(|backend| backend.same_application))
}

/// PL/pgSQL writes `schema.name(arguments)`, and other languages put the name in quotes.
fn names_routine(frame: &str, name: &str) -> bool {
    frame.match_indices(name).any(|(at, _)| {
        let before = &frame[..at];
        let after = &frame[at + name.len()..];
        (before.ends_with([' ', '.']) && after.starts_with('('))
            || (before.ends_with('"') && after.starts_with('"') && frame.starts_with("PL/"))
    })
}
