//! Carrying out a session's actions.

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use pgretry_cluster::error::Fault;
use pgretry_session::{Action, ActionResult};

use super::connector::{Connector, Replacement};
use super::context::SessionContext;
use super::witness;

/// What an action has come to.
pub(super) enum Finished {
    Result(ActionResult<'static>),
    /// The driver keeps the connection, and the session hears only of its server.
    Connect(Box<Result<Replacement, Fault>>),
}

pub(super) fn start<'a>(
    action: Action,
    context: &'a SessionContext,
    connector: &'a Connector<'a>,
) -> BoxFuture<'a, Finished> {
    match action {
        Action::LookUpRoutines(names) => Box::pin(async move {
            context.login.look_up(context.report_faults().await, names).await;
            Finished::Result(ActionResult::RoutinesLookedUp)
        }),
        Action::PlanCommit(constraints) => {
            let planning = witness::plan(context, constraints);
            Box::pin(planning.map(|plan| Finished::Result(ActionResult::CommitPlanned(plan))))
        }
        Action::Settle { evidence, limit } => {
            Box::pin(witness::settle(context, evidence, limit).map(Finished::Result))
        }
        Action::TakeTurn { conflicts, max_wait } => Box::pin(async move {
            context.take_turn(conflicts, max_wait).await;
            Finished::Result(ActionResult::TurnTaken)
        }),
        Action::CheckNode => Box::pin(async move {
            let accepts_writes = connector.still_accepts_writes().await;
            Finished::Result(ActionResult::NodeChecked { accepts_writes })
        }),
        Action::CheckPostmaster => Box::pin(async move {
            let started = connector.postmaster_started().await;
            Finished::Result(ActionResult::PostmasterChecked { started })
        }),
        Action::ReadReach => Box::pin(async move {
            let reach = context.login.reach(context.report_faults().await).await;
            Finished::Result(ActionResult::ReachRead(reach))
        }),
        Action::Connect { probe } => {
            Box::pin(connector.replace(probe).map(|result| Finished::Connect(result.into())))
        }
    }
}
