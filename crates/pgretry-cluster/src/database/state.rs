//! One database as one role sees it. Its upkeep runs beside the calls, which wait only for the
//! first reading of a node.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use tokio::time::Instant;
use tracing::Span;

use super::expired::delete_expired;
use super::tables::Tables;
use super::{Chosen, CommitFacts, DatabaseInfo, PruneSchedule, Trust, choose_witness};
use crate::error::{FailureKind, Fault, FaultKind};
use crate::nodes::{AdminConn, Certainty, Cluster, Route, Routes, SingleFlight};
use crate::plumbing::lock;
use crate::settings::Witness;
use crate::sql::{ConnectionSource, DbConnection};
use crate::telemetry::{WitnessLog, WitnessProbe};

/// How often a first reading may be refused before the calls go on without it.
const TRIES: u32 = 3;

pub struct Database {
    pub cluster: Arc<Cluster>,
    pub routes: Arc<Routes>,
    pub tables: Tables,
    /// For each node.
    known: Vec<(Mutex<Known>, SingleFlight<Reading>)>,
    pruning: PruneSchedule,
    /// A call has named a role, or was denied something that a role could explain. Until then, no
    /// call pays for stepping into the tables' role.
    pub(crate) has_met_other_role: Arc<AtomicBool>,
    witnesses: WitnessLog,
    /// Where its upkeep is logged.
    span: Span,
}

/// With the edition at which it began.
type Reading = (Arc<DatabaseInfo>, u64);

#[derive(Default)]
struct Known {
    /// And when a newer one was last asked for.
    info: Option<(Arc<DatabaseInfo>, Instant)>,
    /// Rises when it is forgotten, so that a reading under way by then is not kept.
    edition: u64,
}

impl Database {
    /// `sources` has one for each of the cluster's nodes, in their order.
    pub fn new(
        cluster: Arc<Cluster>,
        sources: Vec<Box<dyn ConnectionSource>>,
        tables: Tables,
    ) -> Self {
        let known = sources.iter().map(|_| Default::default()).collect();
        let routes = Arc::new(Routes::new(cluster.clone(), sources));
        Self {
            cluster,
            routes,
            tables,
            known,
            pruning: PruneSchedule::default(),
            has_met_other_role: Arc::default(),
            witnesses: WitnessLog::default(),
            span: Span::none(),
        }
    }

    /// Logs the upkeep in `span`, which tells a proxy's many databases apart.
    #[must_use]
    pub fn with_span(self, span: Span) -> Self {
        Self { span, ..self }
    }

    /// What is known of the node. Only if nothing is does this wait.
    pub async fn info(self: &Arc<Self>, node: usize) -> Result<Arc<DatabaseInfo>, Fault> {
        let mut wanted = None;
        loop {
            if let Some(info) = self.known_info(node) {
                return Ok(info);
            }
            // A reading begun after we asked will do, however often others have it forgotten.
            let wanted = *wanted.get_or_insert_with(|| lock(&self.known[node].0).edition);
            let (info, edition) = Box::pin(self.refresh(node)).await?;
            if edition >= wanted {
                return Ok(info);
            }
        }
    }

    /// An old reading serves on while a new one is taken, and also if that fails.
    pub fn known_info(self: &Arc<Self>, node: usize) -> Option<Arc<DatabaseInfo>> {
        let mut known = lock(&self.known[node].0);
        let (info, asked) = known.info.as_mut()?;
        let info = info.clone();
        if asked.elapsed() > info.trusted_for() && self.allows_upkeep(node) {
            *asked = Instant::now();
            drop(known);
            drop(self.refresh(node));
        }
        Some(info)
    }

    fn allows_upkeep(&self, node: usize) -> bool {
        let route = self.routes.to(node);
        route.has_room() || route.has_pool()
    }

    /// Whether the node has no reading, or an old one that no login of pgretry's own may renew.
    pub fn wants_reading(&self, node: usize) -> bool {
        let known = lock(&self.known[node].0);
        (known.info.as_ref())
            .is_none_or(|(info, at)| at.elapsed() > info.trusted_for() && !self.allows_upkeep(node))
    }

    /// Takes the reading on a client's new connection, whose settings must be the login's own. The
    /// connection is dropped afterwards, and is of no use after an error.
    pub async fn read_on_lent(
        &self,
        node: usize,
        conn: Box<dyn DbConnection>,
    ) -> Result<(), Fault> {
        let edition = lock(&self.known[node].0).edition;
        let asked = self.cluster.now();
        let info = self.read_info(&mut AdminConn::lent(self.routes.to(node), conn)).await?;
        self.keep(node, info, asked, edition);
        Ok(())
    }

    fn latest_info(&self, node: usize) -> Option<Arc<DatabaseInfo>> {
        lock(&self.known[node].0).info.as_ref().map(|(info, _)| info.clone())
    }

    pub fn forget_info(&self, node: usize) {
        let mut known = lock(&self.known[node].0);
        *known = Known { info: None, edition: known.edition + 1 };
    }

    /// A reading that is neither kept nor logged.
    pub async fn read_info(&self, conn: &mut AdminConn) -> Result<DatabaseInfo, Fault> {
        self.read_on(conn, None).await
    }

    async fn read_on(
        &self,
        conn: &mut AdminConn,
        old: Option<&DatabaseInfo>,
    ) -> Result<DatabaseInfo, Fault> {
        DatabaseInfo::read(conn, &self.tables, self.cluster.config.engine, old).await
    }

    /// Starts a reading in the background.
    pub fn refresh(
        self: &Arc<Self>,
        node: usize,
    ) -> impl Future<Output = Result<Reading, Fault>> + use<> {
        let database = self.clone();
        self.known[node].1.join(async move { database.read_and_keep(node).await })
    }

    async fn read_and_keep(&self, node: usize) -> Result<Reading, Fault> {
        let route = self.routes.to(node);
        let edition = lock(&self.known[node].0).edition;
        let asked = self.cluster.now();
        let reading = async {
            match self.latest_info(node).filter(|info| info.problem.is_none()) {
                Some(old) => {
                    let conn = if route.has_room() {
                        AdminConn::spare(route).await
                    } else {
                        AdminConn::pooled(route).await
                    };
                    self.read_on(&mut conn?, Some(&old)).await
                }
                None => self.read_first(route).await,
            }
        };
        let info = self.routes.view.unless_changed(node, reading).await?;
        Ok((self.keep(node, info, asked, edition), edition))
    }

    fn keep(
        &self,
        node: usize,
        info: DatabaseInfo,
        asked: Duration,
        edition: u64,
    ) -> Arc<DatabaseInfo> {
        let route = self.routes.to(node);
        if let Some(look) = &info.look {
            route.note_look(look, asked);
        }
        self.report_witness(node, &info);
        *lock(&route.engine) = Some(info.node.engine);
        let info = Arc::new(info);
        let mut known = lock(&self.known[node].0);
        if known.edition == edition {
            known.info = Some((info.clone(), Instant::now()));
        }
        info
    }

    fn report_witness(&self, node: usize, info: &DatabaseInfo) {
        let cluster = &self.cluster;
        let (engine, can) = (info.node.engine, info.node.can());
        let choice =
            choose_witness(&cluster.config, info, CommitFacts::default()).map(Chosen::witness);
        let probe = WitnessProbe {
            node,
            address: cluster.address(node),
            engine,
            choice: info.problem.clone().map_or(choice, Err),
            expects_ledger: cluster.config.witness == Witness::Auto
                && !can.has_commit_scopes
                && can.commits_rows_together
                && (info.installed.complete || info.installed.distrust.is_some()),
            obstacle: match &info.installed.ledger {
                _ if !can.commits_rows_together => "a worker commits apart from the coordinator",
                _ if can.has_commit_scopes => "the commit scope is not known to be a CAMO scope",
                Ok(_) => "another session has locked the ledger",
                Err(why) => why,
            },
        };
        let _entered = self.span.enter();
        self.witnesses.note(&cluster.telemetry, probe, cluster.now());
    }

    /// The server's clock, if any node's has been read.
    pub(crate) fn server_time(&self) -> Option<SystemTime> {
        let mut known = (0..self.known.len()).filter_map(|node| self.latest_info(node));
        let seconds = known.find(|info| info.problem.is_none())?.server_time();
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds))
    }

    /// On a pooled connection, since the pool's hooks may give it its role and settings. It fails
    /// only where the call's own connection would.
    async fn read_first(&self, route: &Arc<Route>) -> Result<DatabaseInfo, Fault> {
        let mut tries = 1;
        loop {
            let fault = match self.read_info(&mut AdminConn::pooled(route).await?).await {
                Ok(info) => return Ok(info),
                Err(fault) => fault,
            };
            let refused = matches!(fault.kind, FaultKind::Server | FaultKind::Refused)
                && !self.cluster.judge(&fault).spends_connection();
            if !refused {
                return Err(fault);
            } else if tries == TRIES {
                return Ok(DatabaseInfo::blind(self.cluster.config.engine, &fault));
            }
            tries += 1;
        }
    }

    /// The role that may use the tables, if it is known that a session can be in another.
    pub(crate) fn tables_role(&self, node: usize) -> Option<String> {
        self.latest_info(node)?.installed.role.clone()
    }

    /// Notes that a session may be in another role than the tables'. This is never taken back.
    pub fn note_other_role(&self) {
        self.has_met_other_role.store(true, Relaxed);
    }

    /// The role that a marker must step into. That costs the server more than the marker does, so
    /// it is left out where nothing is known to take a session out of the tables' role. On the other
    /// engines a refused marker costs more, so there it is left out only to keep a pooler working.
    /// `may_be_in_other_role` adds what the front end knows, and is asked last.
    pub fn role_for_marker<'a>(
        &self,
        info: &'a DatabaseInfo,
        may_be_in_other_role: impl FnOnce() -> bool,
    ) -> Option<&'a str> {
        let role = info.installed.role.as_deref()?;
        let can = info.node.can();
        let must_switch = !(can.is_postgres_server || can.pooler_pins_on_role)
            || info.installed.must_switch
            || self.has_met_other_role.load(Relaxed)
            || may_be_in_other_role();
        must_switch.then_some(role)
    }

    /// Draws the consequences of a failed attempt or question.
    pub async fn note_fault(&self, node: usize, fault: &Fault) {
        // A primary's reading holds for its successor, which the same address may lead to already.
        let is_of_no_writer = || self.latest_info(node).is_some_and(|info| !info.node.writable);
        if matches!(fault.blame, Some((FailureKind::Setup, _)))
            || fault.kind == FaultKind::TokenExpired
            || (fault.kind == FaultKind::NodeReadOnly && is_of_no_writer())
        {
            self.forget_info(node);
        } else if fault.kind == FaultKind::LedgerChanged
            && let Some(info) = self.latest_info(node)
        {
            // The lock that has turned a marker away may be gone before the next reading.
            self.report_witness(node, &info);
        }
        self.routes.note_fault(node, fault).await;
    }

    /// Starts pruning in the background, if rows may have expired.
    pub fn prune_if_due(self: &Arc<Self>, info: &DatabaseInfo) {
        self.pruning.start_if_due(info, || {
            let database = self.clone();
            async move {
                if database.allows_upkeep(database.routes.view.writer_node())
                    && let Err(fault) = database.prune(&mut 0).await
                {
                    let _entered = database.span.enter();
                    database.cluster.telemetry.could_not_prune(&fault);
                }
            }
        });
    }

    pub async fn prune(self: &Arc<Self>, deleted: &mut u64) -> Result<(), Fault> {
        let route = self.routes.to_writer(Certainty::Checked).await?;
        let info = self.info(route.node).await?;
        let mut conn = if route.has_room() {
            AdminConn::separate(route).await
        } else {
            AdminConn::pooled(route).await
        }?;
        if !Trust::require(&mut conn, &self.tables).await? {
            return Err(Fault::setup(self.tables.remedy("pruning failed")));
        }
        delete_expired(&mut conn, &self.tables, &info.installed, info.node.engine, deleted).await
    }
}
