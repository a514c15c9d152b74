//! Installing and pruning on request, as calls with retries of their own.

use std::sync::Arc;

use pgretry_cluster::database::{
    Database, Installer, check_role_name, grant, grants_for, refuse_unreadable,
};
use pgretry_cluster::error::Fault;
use pgretry_cluster::nodes::{AdminConn, Certainty};
use pgretry_cluster::settings::Spec;
use pgretry_cluster::sql::StepFuture;

use super::{Attempt, Work, refuse, run};
use crate::error::Failure;

/// `roles` are granted the use of the tables.
pub(crate) async fn install(
    database: &Arc<Database>,
    spec: Spec,
    roles: Vec<String>,
) -> Result<(), Failure> {
    if let Err(why) = roles.iter().try_for_each(|role| check_role_name(role)) {
        return Err(Failure::new(refuse(&database.cluster.telemetry, &spec, Fault::setup(why))));
    }
    let ended = run(database, &spec, &mut Install { roles }).await;
    for route in database.routes.all() {
        database.forget_info(route.node);
    }
    ended.map_err(Failure::new)?;
    // So that the first call need not wait for it. If this fails, that call tries again.
    if let Ok(route) = database.routes.to_writer(Certainty::Likely).await {
        drop(database.info(route.node).await);
    }
    Ok(())
}

struct Install {
    roles: Vec<String>,
}

impl Work for Install {
    fn attempt<'a>(&'a mut self, mut attempt: Attempt<'a>) -> StepFuture<'a, ()> {
        Box::pin(async move {
            let mut conn = AdminConn::pooled(attempt.find_route().await?).await?;
            // Not the kept reading, which would log a choice of witness that is about to change.
            let info = attempt.database.read_info(&mut conn).await?;
            attempt.note_engine(&info);
            let tables = &attempt.database.tables;
            let phase = &mut attempt.progress.phase;
            refuse_unreadable(&mut conn, tables, &info).await?;
            // A mistyped role must stop it before anything is made.
            grants_for(&mut conn, tables, info.node.engine, &self.roles).await?;
            let installer = Installer {
                tables,
                info: &info,
                allow_publication: attempt.cluster.config.allow_publication,
                attempt: attempt.terms.number,
            };
            installer.run(&mut conn, phase).await?;
            grant(&mut conn, tables, info.node.engine, &self.roles, phase).await
        })
    }
}

pub(crate) async fn prune(database: &Arc<Database>, spec: Spec) -> Result<u64, Failure> {
    let mut prune = Prune { deleted: 0 };
    run(database, &spec, &mut prune).await.map_err(Failure::new)?;
    Ok(prune.deleted)
}

struct Prune {
    deleted: u64,
}

impl Work for Prune {
    fn attempt<'a>(&'a mut self, mut attempt: Attempt<'a>) -> StepFuture<'a, ()> {
        Box::pin(async move {
            let (_, info) = attempt.find_route_and_info().await?;
            if let (Err(why), Err(_)) = (&info.installed.ledger, &info.installed.keys) {
                return Err(info.installed.refuse(why));
            }
            attempt.database.prune(&mut self.deleted).await
        })
    }
}
