//! Idempotency keys: the work runs once for a key, and later calls get its result.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use pgretry_cluster::database::{Database, DatabaseInfo};
use pgretry_cluster::error::{Details, FailureKind, Fault, FaultKind};
use pgretry_cluster::nodes::{AdminConn, Route};
use pgretry_cluster::settings::Spec;
use pgretry_cluster::sql::StepFuture;
use pgretry_cluster::witness::{AttemptWitness, Claim, Claimed};
use pgretry_core::watch::Awaiting;
use pgretry_core::{Outcome, Phase, sqlstate};

use super::{Attempt, Driver, Ended, Replay, TxJob, Work, attempt_transaction, run};

pub(crate) fn keyed<'a, D: Driver, J: TxJob<D> + Replay>(
    database: &'a Arc<Database>,
    pools: &'a [D],
    spec: &'a Spec,
    claim: Claim,
    job: &'a mut J,
) -> BoxFuture<'a, Ended> {
    Box::pin(async move {
        let mut keyed = KeyedWork { pools, claim, job, unreadable: false, denied: false };
        let mut ended = run(database, spec, &mut keyed).await;
        if let Some(json) = keyed.claim.found.get().filter(|_| ended.is_ok()) {
            let replayed = keyed.job.replay(json, true);
            ended = replayed.map_err(|fault| Box::new(Details::of(fault, Outcome::Committed)));
        }
        if keyed.unreadable
            && let Err(details) = &mut ended
        {
            details.outcome = Outcome::Committed;
        }
        ended
    })
}

struct KeyedWork<'a, D, J> {
    pools: &'a [D],
    claim: Claim,
    job: &'a mut J,
    /// The key has committed, but its result is of no use to this caller.
    unreadable: bool,
    /// An earlier attempt was denied the key's table, so a fresh reading has not helped.
    denied: bool,
}

impl<D: Driver, J: TxJob<D> + Replay> Work for KeyedWork<'_, D, J> {
    fn attempt<'a>(&'a mut self, mut attempt: Attempt<'a>) -> StepFuture<'a, ()> {
        Box::pin(async move {
            let database = attempt.database;
            let scope = attempt.spec.settings.commit_scope.as_deref();
            // Until the key is held the work has not started, so going round spends no attempt.
            loop {
                let (route, info) = attempt.find_route_and_info().await?;
                let witness = AttemptWitness::key(database, &info, &self.claim, scope)?;
                match attempt_transaction(
                    &mut attempt,
                    route,
                    &info,
                    self.pools,
                    self.job,
                    &witness,
                )
                .await
                {
                    Ok(Claimed::Yes) => return Ok(()),
                    Ok(Claimed::No(conflict)) => {
                        return self.replay(&mut attempt, route, &info, conflict).await;
                    }
                    Err(fault) if !self.denied && may_have_changed(&fault) => {
                        self.denied = true;
                        if attempt.progress.held_key {
                            return Err(fault.seen_as(FaultKind::LedgerChanged));
                        }
                        database.forget_info(route.node);
                    }
                    Err(fault) => return Err(fault),
                }
                attempt.progress.phase = Phase::Connect;
            }
        })
    }
}

impl<D: Driver, J: TxJob<D> + Replay> KeyedWork<'_, D, J> {
    async fn replay(
        &mut self,
        attempt: &mut Attempt<'_>,
        route: &Arc<Route>,
        info: &DatabaseInfo,
        conflict: Option<Fault>,
    ) -> Result<(), Fault> {
        attempt.awaits(Awaiting::Connection, attempt.cluster.now());
        let mut conn = AdminConn::pooled(route).await?;
        conn.role.clone_from(&info.installed.role);
        let Some(stored) =
            self.claim.read(&mut conn, &attempt.database.tables, info.node.engine).await?
        else {
            // Without a conflict, it was pruned since the claim. The next attempt claims it again.
            return Err(conflict.unwrap_or(Fault::new(FaultKind::Queued)));
        };
        if stored.mismatch {
            // The key is another request's, so this one has not committed.
            attempt.progress.held_key = true;
            let why = "the idempotency key was already used with another fingerprint";
            return Err(Fault::refused(FailureKind::KeyMismatch, why));
        }
        let Some(json) = stored.result else {
            let why =
                "an earlier call with this key ended its transaction itself, and left no result";
            return Err(Fault::refused(FailureKind::TransactionEnded, why));
        };
        self.job.replay(&json, !stored.ours).inspect_err(|_| self.unreadable = true)
    }
}

/// Since the node was read, the login may have been given its first role, or the schema
/// may have been made anew. An error of the closure's own carries no blame.
fn may_have_changed(fault: &Fault) -> bool {
    matches!(fault.blame, Some((FailureKind::Setup, _)))
        && (fault.has_code(sqlstate::INSUFFICIENT_PRIVILEGE)
            || fault.kind == FaultKind::LedgerChanged)
}
