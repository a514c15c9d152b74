//! The cluster's witnesses, in the form that a session takes.

use std::time::Duration;

use pgretry_cluster::database::{Chosen, CommitFacts, choose_witness};
use pgretry_cluster::nodes::AdminConn;
use pgretry_cluster::settings::Witness;
use pgretry_cluster::ticket::Ticket;
use pgretry_cluster::witness::ledger::{Marker, Placement};
use pgretry_cluster::witness::{Doubt, camo, xid};
use pgretry_core::{Answer, Outcome};
use pgretry_session::{
    ActionResult, CommitConstraints, CommitEvidence, Reason, SessionEnv, SessionEvent, WitnessPlan,
};

use super::context::SessionContext;

/// What is inside a [`CommitEvidence`].
enum TicketSource {
    Marker(Ticket),
    Xid,
    Camo { scope: String, may_degrade: bool },
}

/// `None` if the probe's value cannot be read.
pub(crate) fn ticket_of(evidence: &CommitEvidence) -> Option<Ticket> {
    match evidence.witness()? {
        TicketSource::Marker(ticket) => Some(ticket.clone()),
        TicketSource::Xid => xid::read_ticket(evidence.probed()?).ok(),
        TicketSource::Camo { scope, may_degrade } => {
            camo::read_ticket(evidence.probed()?, scope, *may_degrade).ok()
        }
    }
}

/// Plans a commit's witness. Where the library would refuse the call, the commit goes without one.
pub(super) async fn plan(context: &SessionContext, constraints: CommitConstraints) -> WitnessPlan {
    let node = context.report_faults().await;
    let login = &context.login;
    let Some(info) = login.info(node).await else { return WitnessPlan::None };
    let database = &login.database;
    let config = &database.cluster.config;
    let commit = CommitFacts {
        in_block: constraints.in_block,
        read_only: constraints.read_only,
        is_another_user: constraints.is_another_user,
        refusals: constraints.refusals,
        ..CommitFacts::default()
    };
    match choose_witness(config, &info, commit).unwrap_or(Chosen::Nobody) {
        Chosen::Ledger(installation) => {
            database.prune_if_due(&info);
            let marker = Marker::new(installation, &database.tables, config, &info);
            let role = database.role_for_marker(&info, || {
                constraints.may_be_in_role || login.role_switches.are_possible(database, node)
            });
            let placement =
                if constraints.in_block { Placement::InBlock } else { Placement::Autocommit };
            let statements = marker.statements_in_role(placement, role);
            let source = TicketSource::Marker(marker.ticket());
            WitnessPlan::Marker(statements, CommitEvidence::new(source))
        }
        Chosen::Xid => {
            if config.witness == Witness::Auto && !constraints.read_only {
                context.observe(SessionEvent::Unprotected(Reason::NoLedger));
            }
            let probe = xid::identity_sql(&info.node, database.cluster.limits.commit_timeout);
            WitnessPlan::Probe(probe, CommitEvidence::new(TicketSource::Xid))
        }
        Chosen::Camo { scope, may_degrade } => {
            let route = database.routes.to(node);
            let ready = async || camo::partner_ready(&mut AdminConn::spare(route).await?).await;
            let may_degrade = may_degrade || login.probe(node, ready).await != Some(true);
            let source = TicketSource::Camo { scope: scope.to_owned(), may_degrade };
            WitnessPlan::Probe(
                camo::session_identity_sql(scope, &info.node),
                CommitEvidence::new(source),
            )
        }
        Chosen::Nobody => WitnessPlan::None,
    }
}

/// Asks the witness once. The ticket comes back if asking again later could help.
pub(super) async fn settle(
    context: &SessionContext,
    evidence: CommitEvidence,
    limit: Duration,
) -> ActionResult<'static> {
    context.report_faults().await;
    let Some(doubt) = ticket_of(&evidence).map(Doubt::Ticket) else {
        return ActionResult::Settled { answer: Answer::Final(Outcome::Unknown), ticket: None };
    };
    let reply = doubt.ask(&context.login.database, limit, &context.observed()).await;
    let ticket = doubt.ticket(reply.final_outcome().is_some()).map(Ticket::to_string);
    ActionResult::Settled { answer: reply.finding.answer(), ticket }
}
