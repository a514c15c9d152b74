//! An attempt of `read` or `statement`.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use pgretry_core::Phase;

use super::job::ConnJob;
use super::nesting::{self, WorkError};
use super::{Attempt, Ended, Spec, Verb, Work, run};
use crate::Driver;
use crate::drivers::Step;
use crate::fault::{Fault, What};
use crate::shared::Shared;

pub(crate) fn autocommit<'a, D: Driver>(
    shared: &'a Arc<Shared>,
    pools: &'a [D],
    spec: &'a Spec,
    job: &'a mut dyn ConnJob<D>,
) -> BoxFuture<'a, Ended> {
    Box::pin(async move { run(shared, spec, &mut Autocommit { pools, job }).await })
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
            let writes = attempt.spec.verb == Verb::Statement;
            let fault = match own_fault(error, attempt.spec.verb) {
                // SeaORM checks out inside the closure, so nothing was sent.
                Some(fault) if fault.what == What::PoolTimeout => {
                    attempt.progress.phase = Phase::Connect;
                    node.explain_wait(attempt.shared, fault).await
                }
                // Diesel hides the severity, and an error is only proof if the session outlived it.
                Some(fault)
                    if writes
                        && fault.what == What::Server
                        && !attempt.spends_connection(&fault)
                        && !attempt.answers(lease.soil()).await =>
                {
                    fault.fatal()
                }
                Some(fault) => fault,
                None if attempt.answers(lease.soil()).await => Fault::new(What::Application),
                None => Fault::new(What::Lost),
            };
            Err(attempt.release(lease, Fault { from_work: true, ..fault }).await)
        })
    }
}

fn own_fault(error: WorkError, verb: Verb) -> Option<Fault> {
    if verb == Verb::Statement && error.a_nested_call_failed {
        // That call's error says nothing of whether the statement committed.
        return Some(Fault::new(What::Application));
    }
    error.passed_on.or(error.found)
}
