//! An attempt of `read` or `statement`.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use pgretry_core::Phase;

use super::job::ConnJob;
use super::nesting::{self, WorkError};
use super::{Attempt, Ended, Run, Spec, TxJob, Verb, Work, run, transaction};
use crate::drivers::{Reach, Step};
use crate::fault::{Fault, What};
use crate::shared::Shared;
use crate::{Driver, Tx};

pub(crate) fn autocommit<'a, D: Driver>(
    shared: &'a Arc<Shared>,
    pools: &'a [D],
    spec: &'a Spec,
    job: &'a mut dyn ConnJob<D>,
) -> BoxFuture<'a, Ended> {
    Box::pin(async move {
        match D::STATEMENT_IN_TRANSACTION.filter(|_| spec.verb == Verb::Statement) {
            Some(reach) => transaction(shared, pools, spec, &mut Enclosed { job, reach }).await,
            None => run(shared, spec, &mut Autocommit { pools, job }).await,
        }
    })
}

/// A statement as the work of a transaction.
struct Enclosed<'a, D: Driver> {
    job: &'a mut dyn ConnJob<D>,
    reach: Reach<D>,
}

impl<D: Driver> TxJob<D> for Enclosed<'_, D> {
    fn run<'a>(&'a mut self, tx: &'a mut Tx<'_, D>) -> Run<'a> {
        self.job.run((self.reach)(&mut tx.open))
    }
}

struct Autocommit<'a, D: Driver> {
    pools: &'a [D],
    job: &'a mut dyn ConnJob<D>,
}

impl<D: Driver> Work for Autocommit<'_, D> {
    fn attempt<'a>(&'a mut self, mut attempt: Attempt<'a>) -> Step<'a, ()> {
        Box::pin(async move {
            let (node, _) = attempt.find_node().await?;
            let mut lease = attempt.checkout(node, self.pools, false).await?;
            attempt.enter_commit(None)?;
            let running = self.job.run(D::connection(lease.soil()));
            let Err(error) = nesting::watch(attempt.shared, running).await else {
                lease.clean = true;
                return Ok(());
            };
            let fault = match own_fault(error, attempt.spec.verb) {
                // SeaORM checks out inside the closure, so nothing was sent.
                Some(fault) if fault.what == What::PoolTimeout => {
                    attempt.progress.phase = Phase::Connect;
                    node.explain_wait(attempt.shared, fault).await
                }
                Some(fault) => fault,
                None if attempt.answers(lease.soil()).await => Fault::new(What::Application),
                None => Fault::new(What::Lost),
            };
            Err(Box::pin(attempt.release(lease, Fault { from_work: true, ..fault })).await)
        })
    }
}

fn own_fault(error: WorkError, verb: Verb) -> Option<Fault> {
    if verb == Verb::Statement && error.a_nested_call_failed {
        // That call's error says nothing of whether the statement committed.
        return Some(Fault::new(What::Application));
    }
    let fault = error.passed_on.or(error.found)?;
    // tokio-postgres may look up a column's type after the statement has committed, by a prepared
    // statement that a pooler can lose.
    let may_follow = verb == Verb::Statement && matches!(fault.sqlstate(), Some("26000" | "42P05"));
    Some(if may_follow { fault.seen_as(What::Application) } else { fault })
}
