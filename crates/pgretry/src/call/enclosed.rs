//! A `read` or `statement` as the work of a transaction.

use std::error::Error as StdError;
use std::sync::Arc;

use pgretry_cluster::database::Database;
use pgretry_cluster::error::{Fault, FaultKind};
use pgretry_cluster::settings::Spec;
use pgretry_cluster::sql::{Begin, ConnectionSource, DbConnection, Prelude, Sql, StepFuture};

use super::{ConnJob, Driver, Ended, Reach, Run, Sealed, Tx, TxJob, refuse, transaction};

pub(super) async fn in_transaction<D: Driver>(
    database: &Arc<Database>,
    pools: &[D],
    spec: &Spec,
    job: &mut dyn ConnJob<D>,
) -> Ended {
    if let Some(reach) = D::CONNECTION_IN_TRANSACTION {
        return transaction(database, pools, spec, &mut Enclosed { job, reach }).await;
    }
    if !D::LENDS_CONNECTIONS {
        let why = format!(
            "with SeaORM, `{}` has no connection of its own to hold `set_local` or `role`; \
             use `transaction`",
            spec.verb.as_str()
        );
        return Err(refuse(&database.cluster.telemetry, spec, Fault::setup(why)));
    }
    let pools = Vec::from_iter(pools.iter().cloned().map(ByText));
    transaction(database, &pools, spec, &mut OnConnection(job)).await
}

struct Enclosed<'a, D: Driver> {
    job: &'a mut dyn ConnJob<D>,
    reach: Reach<D>,
}

impl<D: Driver> TxJob<D> for Enclosed<'_, D> {
    fn run<'a>(&'a mut self, tx: &'a mut Tx<'_, D>) -> Run<'a> {
        self.job.run((self.reach)(&mut tx.open))
    }
}

struct OnConnection<'a, D>(&'a mut dyn ConnJob<D>);

impl<D: Driver> TxJob<ByText<D>> for OnConnection<'_, D> {
    fn run<'a>(&'a mut self, tx: &'a mut Tx<'_, ByText<D>>) -> Run<'a> {
        self.0.run(D::connection(tx.open))
    }
}

/// Sends BEGIN and COMMIT as text, for a driver whose own transaction hides the connection.
#[derive(Clone)]
struct ByText<D>(D);

impl<D> Sealed for ByText<D> {}

impl<D: Driver> Driver for ByText<D> {
    type Error = D::Error;
    type Connection = D::Connection;
    type Transaction<'c> = D::Pooled;
    type Pooled = D::Pooled;
    type Open<'c> = &'c mut D::Pooled;

    const CANCELS: bool = D::CANCELS;

    fn source(&self) -> Box<dyn ConnectionSource> {
        self.0.source()
    }

    fn checkout(&self, _: bool) -> StepFuture<'_, Box<D::Pooled>> {
        self.0.checkout(false)
    }

    fn connection(pooled: &mut D::Pooled) -> &mut D::Connection {
        D::connection(pooled)
    }

    fn begin<'c>(pooled: &'c mut D::Pooled, begin: Begin) -> StepFuture<'c, Self::Open<'c>> {
        Box::pin(async move { pooled.sql().batch(&begin.sql()).await.map(|()| pooled) })
    }

    fn handle<'a, 'c>(open: &'a Self::Open<'c>) -> &'a Self::Transaction<'c> {
        open
    }

    fn handle_mut<'a, 'c>(open: &'a mut Self::Open<'c>) -> &'a mut Self::Transaction<'c> {
        open
    }

    fn sql<'a>(open: &'a mut Self::Open<'_>) -> &'a mut dyn Sql {
        open.sql()
    }

    fn commit<'c>(open: Self::Open<'c>, prelude: Option<Prelude>) -> StepFuture<'c, ()> {
        Box::pin(commit_by_text(open.sql(), prelude))
    }

    fn rollback<'c>(open: Self::Open<'c>) -> StepFuture<'c, ()> {
        open.sql().batch("ROLLBACK")
    }

    fn recognise(error: &(dyn StdError + 'static)) -> Option<Fault> {
        D::recognise(error)
    }
}

/// [`Driver::commit`], for a driver that need not be told.
pub(crate) async fn commit_by_text(
    sql: &mut dyn Sql,
    prelude: Option<Prelude>,
) -> Result<(), Fault> {
    let result = Prelude::commit(prelude, sql).await;
    roll_back_after_error(sql, result).await
}

pub(crate) async fn roll_back_after_error(
    sql: &mut dyn Sql,
    result: Result<(), Fault>,
) -> Result<(), Fault> {
    if result.as_ref().is_err_and(|fault| fault.kind == FaultKind::Server) {
        // If this fails too, so does the ping that follows.
        let _ = sql.batch("ROLLBACK").await;
    }
    result
}
