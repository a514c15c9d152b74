//! The library's witnesses, in the form that a session takes.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use pgretry_cluster::database::{Chosen, DatabaseInfo, assume_role_sql, choose_witness};
use pgretry_cluster::error::within;
use pgretry_cluster::nodes::{AdminConn, NodeInfo};
use pgretry_cluster::plumbing::lock;
use pgretry_cluster::settings::Witness;
use pgretry_cluster::sql::{EQ, literal};
use pgretry_cluster::ticket::{Subject, Ticket};
use pgretry_cluster::witness::ledger::Marker;
use pgretry_cluster::witness::{Doubt, camo, xid};
use pgretry_core::{Answer, Engine, Finding, Outcome};
use pgretry_session::{CommitPlan, Event, Host, Reason, Terms};

use super::context::SessionContext;
use crate::database_login::DatabaseLogin;

/// After this many refusals the ledger is given up, and after one more, any witness.
const LEDGER_TRIES: u32 = 2;

/// What will show whether the latest commit happened.
#[derive(Clone, Default)]
pub(crate) enum Evidence {
    #[default]
    None,
    Token(Ticket),
    Xid,
    Camo {
        scope: String,
        may_degrade: bool,
    },
}

/// A witness that cannot work gives way to a weaker one, where the library would refuse the call.
pub(crate) async fn choose(context: &SessionContext, terms: Terms) -> (CommitPlan, Evidence) {
    let node = context.report_faults().await;
    let (database, nobody) = (&context.login.database, (CommitPlan::None, Evidence::None));
    let Some(info) = context.login.info(node).await else { return nobody };
    let (choices, limits) = (&database.cluster.choices, &database.cluster.limits);
    let has_xid = choices.witness == Witness::Auto && info.node.xid_problem.is_none();
    let rules_out_ledger =
        terms.read_only || terms.is_another_user || terms.refusals == LEDGER_TRIES;
    let chosen = match choose_witness(choices, &info, None) {
        _ if terms.refusals > LEDGER_TRIES => Chosen::Nobody,
        Ok(Chosen::Ledger(_)) if rules_out_ledger => {
            if has_xid {
                Chosen::Xid
            } else {
                Chosen::Nobody
            }
        }
        chosen => chosen.unwrap_or(Chosen::Nobody),
    };
    match chosen {
        Chosen::Ledger(installation) => {
            database.prune_if_due(&info);
            let marker = Marker::new(installation, &database.tables, choices, &info);
            let role = role_to_assume(&context.login, node, &info, terms);
            let statements = marker_statements(&marker, role, terms);
            (CommitPlan::Marker(statements), Evidence::Token(Ticket(Subject::Ledger(marker.token))))
        }
        // A standby gives out no id.
        Chosen::Xid if info.node.writable || !terms.read_only => {
            if choices.witness == Witness::Auto && !terms.read_only {
                context.note(Event::Unprotected(Reason::NoLedger));
            }
            (CommitPlan::Probe(xid::identity_sql(&info.node, limits.commit_timeout)), Evidence::Xid)
        }
        Chosen::Camo { scope, may_degrade } if terms.in_block => {
            let route = database.routes.to(node);
            let ready = async || camo::partner_ready(&mut AdminConn::spare(route).await?).await;
            let may_degrade = may_degrade || context.login.probe(node, ready).await != Some(true);
            let evidence = Evidence::Camo { scope: scope.to_owned(), may_degrade };
            (CommitPlan::Probe(camo::identity_sql(&scope_sql(scope, &info.node))), evidence)
        }
        _ => nobody,
    }
}

/// Stepping into the tables' role costs the server more than the marker does, so it is left out
/// where nothing can have taken the session out of that role.
fn role_to_assume<'a>(
    DatabaseLogin { database, role_switches, .. }: &DatabaseLogin,
    node: usize,
    info: &'a DatabaseInfo,
    terms: Terms,
) -> Option<&'a str> {
    info.installed.role.as_deref().filter(|_| {
        terms.may_be_in_role
            || info.installed.must_switch
            || info.node.engine != Engine::Postgres
            || database.has_met_other_role.load(Relaxed)
            || role_switches.are_possible(database, node)
    })
}

fn marker_statements(marker: &Marker<'_>, role: Option<&str>, terms: Terms) -> Vec<String> {
    let mut own = marker.statements(role.is_some());
    // LOCK only saves a wait, and needs a transaction block.
    own.retain(|sql| terms.in_block || !sql.starts_with("LOCK "));
    role.map(assume_role_sql).into_iter().chain(own).collect()
}

/// The session's commit scope. Where that is empty, the group's default applies, which may have
/// changed since it was read.
fn scope_sql(scope: &str, node: &NodeInfo) -> String {
    if node.scopes.group.as_deref() != Some(scope) {
        return camo::SESSION_SCOPE.to_owned();
    }
    format!(
        "CASE WHEN {of_session} {EQ} '' AND EXISTS (SELECT 1 FROM bdr.node_group_summary \
         WHERE default_commit_scope {EQ} {scope}) THEN {scope} ELSE {of_session} END",
        of_session = camo::SESSION_SCOPE,
        scope = literal(scope)
    )
}

/// Asks once. The ticket comes back if asking again later could help.
pub(crate) async fn settle(
    context: &SessionContext,
    evidence: Evidence,
    probed: Option<String>,
    limit: Duration,
) -> (Answer, Option<String>) {
    context.report_faults().await;
    let probed = probed.unwrap_or_default();
    let ticket = match evidence {
        Evidence::None => None,
        Evidence::Token(ticket) => Some(ticket),
        Evidence::Xid => xid::read_identity(&probed).ok().map(|id| Ticket(Subject::Xid(id))),
        Evidence::Camo { scope, may_degrade } => camo::read_identity(&probed, &scope, may_degrade)
            .ok()
            .map(|id| Ticket(Subject::Camo(id))),
    };
    let Some(doubt) = ticket.map(Doubt::Ticket) else {
        return (Answer::Final(Outcome::Unknown), None);
    };
    lock(&context.notes).ticket = doubt.ticket(false).cloned();
    let asked = within(limit, doubt.ask(&context.login.database)).await.map(Finding::answer);
    let ticket = doubt.ticket(matches!(asked, Ok(Answer::Final(_)))).cloned();
    let answer = match asked {
        Ok(answer @ Answer::Final(outcome)) => {
            context.observed().resolved(doubt.witness(), outcome);
            answer
        }
        Ok(pending) => pending,
        Err(fault) => {
            let verdict = context.state.cluster.policy.judge(fault.cause(), Engine::Postgres);
            let is_refused = Doubt::ends_with(&fault);
            context.observed().unanswered(verdict.rule().id(), &fault, is_refused);
            if is_refused { Answer::Final(Outcome::Unknown) } else { Answer::Pending }
        }
    };
    let is_settled = matches!(answer, Answer::Final(Outcome::Committed | Outcome::NotCommitted));
    lock(&context.notes).ticket = ticket.clone().filter(|_| !is_settled);
    (answer, ticket.map(|ticket| ticket.to_string()))
}
