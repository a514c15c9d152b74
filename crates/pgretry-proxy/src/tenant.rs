//! What the sessions of one role in one database share, if they gave the same password.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use pgretry_cluster::database::{Database, DatabaseInfo};
use pgretry_cluster::error::{Fault, FaultKind};
use pgretry_cluster::nodes::{AdminConn, Turns};
use pgretry_cluster::plumbing::lock;
use tokio::time::Instant;

use super::credential::Credential;
use super::role_switches::HiddenRoleSwitches;
use super::routines::Routines;

/// How often a look at the server may meet a passing fault before the work goes on without it.
const TRIES: usize = 8;
/// How long it is then left alone.
const PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Tenant {
    pub(super) database: Arc<Database>,
    pub(super) credential: Arc<Credential>,
    pub(super) routines: Routines,
    pub(super) role_switches: HiddenRoleSwitches,
    pub(super) turns: Turns,
    /// On which node, and when.
    gave_up: Mutex<Option<(usize, Instant)>>,
}

impl Tenant {
    pub(super) fn new(database: Database, credential: Arc<Credential>) -> Self {
        Self {
            database: database.into(),
            credential,
            routines: Routines::default(),
            role_switches: HiddenRoleSwitches::default(),
            turns: Turns::default(),
            gave_up: Mutex::default(),
        }
    }

    /// What is known of the node, unless the proxy cannot have a connection of its own there.
    pub(super) async fn info(&self, node: usize) -> Option<Arc<DatabaseInfo>> {
        let info = self.persist(node, || self.database.info(node)).await;
        info.or_else(|| self.database.known_info(node))
    }

    pub(super) async fn look_up(&self, node: usize, names: Vec<String>) {
        let route = self.database.routes.to(node);
        let asking =
            async || self.routines.look_up(&mut AdminConn::spare(route).await?, &names).await;
        if self.persist(node, asking).await.is_none() {
            self.routines.assume_the_worst(&names);
        }
    }

    /// Asks until there is an answer, or a reason to expect none.
    pub(super) async fn persist<T, F>(&self, node: usize, ask: impl Fn() -> F) -> Option<T>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        if lock(&self.gave_up).is_some_and(|(on, at)| on == node && at.elapsed() < PAUSE) {
            return None;
        }
        for _ in 0..TRIES {
            match ask().await {
                Ok(answer) => return Some(answer),
                Err(fault) if fault.kind == FaultKind::TimedOut => break,
                Err(fault) if self.database.cluster.class_of(&fault).is_retried() => {}
                Err(_) => break,
            }
        }
        *lock(&self.gave_up) = Some((node, Instant::now()));
        None
    }
}
