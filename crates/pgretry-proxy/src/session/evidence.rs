//! The cluster's witnesses, in the form that a session takes.

use std::time::Duration;

use pgretry_cluster::database::{Chosen, CommitFacts, choose_witness};
use pgretry_cluster::nodes::AdminConn;
use pgretry_cluster::plumbing::lock;
use pgretry_cluster::settings::Witness;
use pgretry_cluster::ticket::Ticket;
use pgretry_cluster::witness::ledger::{Marker, Placement};
use pgretry_cluster::witness::{Doubt, camo, xid};
use pgretry_core::{Answer, Outcome};
use pgretry_session::{CommitPlan, Event, Host, Reason, Terms};

use super::context::SessionContext;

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

impl Evidence {
    /// `probed` is the server's reply to the plan's probe.
    fn into_ticket(self, probed: &str) -> Option<Ticket> {
        match self {
            Self::None => None,
            Self::Token(ticket) => Some(ticket),
            Self::Xid => xid::read_ticket(probed).ok(),
            Self::Camo { scope, may_degrade } => {
                camo::read_ticket(probed, &scope, may_degrade).ok()
            }
        }
    }
}

/// Plans a commit's witness. Where the library would refuse the call, the commit goes without one.
pub(crate) async fn choose(context: &SessionContext, terms: Terms) -> (CommitPlan, Evidence) {
    let node = context.report_faults().await;
    let login = &context.login;
    let Some(info) = login.info(node).await else { return (CommitPlan::None, Evidence::None) };
    let database = &login.database;
    let config = &database.cluster.config;
    let commit = CommitFacts {
        in_block: terms.in_block,
        read_only: terms.read_only,
        is_another_user: terms.is_another_user,
        refusals: terms.refusals,
        ..CommitFacts::default()
    };
    match choose_witness(config, &info, commit).unwrap_or(Chosen::Nobody) {
        Chosen::Ledger(installation) => {
            database.prune_if_due(&info);
            let marker = Marker::new(installation, &database.tables, config, &info);
            let role = database.role_for_marker(&info, || {
                terms.may_be_in_role || login.role_switches.are_possible(database, node)
            });
            let placement = if terms.in_block { Placement::InBlock } else { Placement::Autocommit };
            let statements = marker.statements_in_role(placement, role);
            (CommitPlan::Marker(statements), Evidence::Token(marker.ticket()))
        }
        Chosen::Xid => {
            if config.witness == Witness::Auto && !terms.read_only {
                context.note(Event::Unprotected(Reason::NoLedger));
            }
            let probe = xid::identity_sql(&info.node, database.cluster.limits.commit_timeout);
            (CommitPlan::Probe(probe), Evidence::Xid)
        }
        Chosen::Camo { scope, may_degrade } => {
            let route = database.routes.to(node);
            let ready = async || camo::partner_ready(&mut AdminConn::spare(route).await?).await;
            let may_degrade = may_degrade || login.probe(node, ready).await != Some(true);
            let evidence = Evidence::Camo { scope: scope.to_owned(), may_degrade };
            (CommitPlan::Probe(camo::session_identity_sql(scope, &info.node)), evidence)
        }
        Chosen::Nobody => (CommitPlan::None, Evidence::None),
    }
}

/// Asks the witness once. The ticket comes back if asking again later could help.
pub(crate) async fn settle(
    context: &SessionContext,
    evidence: Evidence,
    probed: Option<String>,
    limit: Duration,
) -> (Answer, Option<String>) {
    context.report_faults().await;
    let Some(doubt) = evidence.into_ticket(&probed.unwrap_or_default()).map(Doubt::Ticket) else {
        return (Answer::Final(Outcome::Unknown), None);
    };
    lock(&context.notes).ticket = doubt.ticket(false).cloned();
    let reply = doubt.ask(&context.login.database, limit, &context.observed()).await;
    let ticket = doubt.ticket(reply.final_outcome().is_some());
    let is_settled = reply.finding.outcome() != Outcome::Unknown;
    lock(&context.notes).ticket = ticket.filter(|_| !is_settled).cloned();
    (reply.finding.answer(), ticket.map(Ticket::to_string))
}
