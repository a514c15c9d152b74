//! Getting one session a connection to the node that accepts writes.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use pgretry_cluster::error::{Fault, FaultKind, within};
use pgretry_cluster::nodes::{AdminConn, Certainty, accepts_writes, activity};
use pgretry_cluster::plumbing::lock;
use pgretry_cluster::sql::Sql;
use pgretry_core::{AttemptFailure, BreakerState, Call, Effect, Engine, Plan, Step, sqlstate};
use pgretry_session::{ReplyTag, ServerInfo, Startup};
use pgretry_sql::Reach;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::context::SessionContext;
use crate::upstream::{Upstream, describe};

const STARTED: &str = "SELECT date_part('epoch', pg_postmaster_start_time())::numeric(20, 3)::text";
const IS_STANDBY: &str = "SELECT pg_is_in_recovery()::text";

/// How long a first login waits for a server to have room. It outlasts an idle connection of the
/// proxy's own, which may hold the last slot.
const WAIT_FOR_ROOM: Duration = Duration::from_secs(3);
/// How long after an outage a server may be full of lost backends, and of clients that return at once.
const OUTAGE_WAKE: Duration = Duration::from_secs(15);

pub(crate) struct Connector<'a> {
    context: &'a SessionContext,
    startup: Startup,
    /// An earlier connection could write, so one that cannot is to a node that has been demoted.
    could_write: AtomicBool,
}

pub(crate) type Connected = (Upstream, ServerInfo);

/// A connection in the place of a lost one.
pub(super) struct Replacement {
    pub(super) upstream: Upstream,
    pub(super) server: ServerInfo,
    /// `None` if its catalog could not be read.
    pub(super) reach: Option<Arc<Reach>>,
}

impl<'a> Connector<'a> {
    pub(crate) fn new(
        context: &'a SessionContext,
        mut startup: Startup,
        could_write: bool,
    ) -> Self {
        if let Some(scope) = &context.state.cluster.config.commit_scope {
            startup = startup.with("bdr.commit_scope", scope.as_bytes());
        }
        Self { context, startup, could_write: could_write.into() }
    }

    pub(crate) fn could_write(&self) -> bool {
        self.could_write.load(Relaxed)
    }

    /// The session's first login, which waits out an outage as a call does.
    pub(crate) async fn log_in(&self) -> Result<Connected, Fault> {
        let result = self.try_logins().await;
        if let Some(fault) = result.as_ref().err().filter(|fault| is_full(fault)) {
            let error = describe(fault);
            warn!(target: "pgretry", parent: self.context.span(), error, "the server has no room for a login");
        }
        result
    }

    async fn try_logins(&self) -> Result<Connected, Fault> {
        let cluster = &self.context.state.cluster;
        let credential = &self.context.login.credential;
        let plan = Plan::new(Effect::ReadOnly);
        let began = cluster.now();
        let mut call = Call::new(&cluster.policy, plan, began, fastrand::u64(..));
        cluster.with_breaker(|now, breaker| call.start_unasked(now, breaker));
        let mut result = match cluster.breaker_state() {
            BreakerState::Closed => {
                credential.unless_refused(self.connect(Certainty::Likely)).await
            }
            _ => Err(self.naming_nodes(Fault::new(FaultKind::Queued))),
        };
        while let Err(fault) = &result {
            let failure = AttemptFailure::of_shared_login(&cluster.policy, fault.cause());
            cluster.with_breaker(|now, breaker| call.failed(failure, now, breaker));
            if is_full(fault) && cluster.now() >= self.room_expected_by(began) {
                return result;
            }
            let attempt = loop {
                match cluster.with_breaker(|now, breaker| call.next(now, breaker)) {
                    Step::Attempt(attempt) => break attempt,
                    Step::Sleep(pause) => sleep(pause).await,
                    Step::Resolve { .. } | Step::Finish(_) => return result,
                }
            };
            result = credential.unless_refused(self.reconnect(attempt.probe)).await;
        }
        cluster.with_breaker(|now, breaker| call.committed(now, breaker));
        result
    }

    /// Until when a login that `began` then goes on after 53300.
    fn room_expected_by(&self, began: Duration) -> Duration {
        let after_outage = lock(&self.context.state.latest_outage).map(|at| at + OUTAGE_WAKE);
        after_outage.unwrap_or_default().max(began + WAIT_FOR_ROOM)
    }

    /// Replaces a lost connection, and reads on the new one what names can reach.
    pub(super) async fn replace(&self, is_probe: bool) -> Result<Replacement, Fault> {
        let since = Instant::now();
        let (mut upstream, server) = self.reconnect(is_probe).await?;
        let conn = async { Ok(&mut upstream as &mut dyn Sql) };
        let reach =
            self.unless_refused(self.context.login.read_reach(server.node, since, conn).await)?;
        Ok(Replacement { upstream, server, reach })
    }

    async fn reconnect(&self, is_probe: bool) -> Result<Connected, Fault> {
        self.context.report_faults().await;
        self.connect(if is_probe { Certainty::Fresh } else { Certainty::Checked }).await
    }

    async fn connect(&self, certainty: Certainty) -> Result<Connected, Fault> {
        let state = &self.context.state;
        self.context.login.credential.allow_another_try();
        self.connect_to_writer(certainty).await.map_err(|fault| {
            if !is_full(&fault) && state.cluster.class_of(&fault).is_retried() {
                *lock(&state.latest_outage) = Some(state.cluster.now());
            }
            self.naming_nodes(fault)
        })
    }

    /// Has [`describe`] give each node's address, and what is wrong with it. A server's own error
    /// reaches the client as it is.
    fn naming_nodes(&self, fault: Fault) -> Fault {
        if fault.server.is_some() {
            return fault;
        }
        let nodes = self.context.state.cluster.outages.iter().map(|node| {
            let why = node.latest_error().unwrap_or_else(|| describe(&fault));
            format!("{}: {why}", node.address.as_deref().unwrap_or_default())
        });
        let nodes = nodes.collect::<Vec<_>>().join("; ");
        fault.because(io::Error::other(nodes))
    }

    async fn connect_to_writer(&self, certainty: Certainty) -> Result<Connected, Fault> {
        let database = &self.context.login.database;
        let node = match database.routes.to_writer(certainty).await {
            Ok(route) => route.node,
            Err(fault)
                if fault.kind == FaultKind::NodeReadOnly && !self.could_write.load(Relaxed) =>
            {
                self.find_primary().await.ok_or(fault)?
            }
            Err(fault) => return Err(fault),
        };
        let limit = database.cluster.limits.checkout_timeout;
        let mut connected = within(limit, self.connect_to(node)).await;
        database.routes.to(node).report_login(connected.as_ref().err());
        if let Ok((upstream, server)) = &mut connected
            && let Err(fault) = self.identify(upstream, server).await
        {
            connected = Err(fault);
        }
        if let Err(fault) = &connected {
            database.note_fault(node, fault).await;
        }
        connected
    }

    /// Finds the server's engine, and then its latest crash, which only some engines can be asked for.
    async fn identify(
        &self,
        upstream: &mut Upstream,
        server: &mut ServerInfo,
    ) -> Result<(), Fault> {
        if self.startup.is_replication() {
            return Ok(());
        }
        let login = &self.context.login;
        let cluster = &self.context.state.cluster;
        let info = login.info(server.node).await.filter(|info| info.problem.is_none());
        let engine = info.map(|info| info.node.engine).or(cluster.config.engine);
        server.engine = Engine::or_most_doubtful(engine);
        let last_seen = *lock(&login.database.routes.to(server.node).engine);
        if last_seen.is_some_and(|engine| !engine.is_distributed()) {
            let asking = within(cluster.limits.step_timeout, activity::latest_recovery(upstream));
            let answer = self.unless_refused(asking.await)?;
            server.tells_of_crashes = answer.is_some();
            server.recovery = answer.flatten();
        }
        Ok(())
    }

    /// For a role that is read-only everywhere.
    async fn find_primary(&self) -> Option<usize> {
        for route in self.context.login.database.routes.all() {
            let standby = async { AdminConn::separate(route).await?.text(IS_STANDBY, &[]).await };
            if standby.await.is_ok_and(|answer| answer.as_deref() == Some("false")) {
                return Some(route.node);
            }
        }
        None
    }

    async fn connect_to(&self, node: usize) -> Result<Connected, Fault> {
        let state = &self.context.state;
        let mut upstream =
            state.endpoints[node].log_in(&self.startup, &self.context.login.credential).await?;
        if self.startup.is_replication() {
            return Ok((upstream, ServerInfo { node, ..ServerInfo::default() }));
        }
        let writes = self.unless_refused(accepts_writes(&mut upstream).await)?;
        if writes != Some(false) {
            self.could_write.store(true, Relaxed);
        } else if self.could_write.load(Relaxed) {
            return Err(Fault::new(FaultKind::NodeReadOnly));
        } else if state.endpoints.len() > 1 {
            // The session may be read-only by its own wish, but it must not be left on a standby.
            if upstream.secure_text(IS_STANDBY).await?.as_deref() == Some("true") {
                return Err(Fault::new(FaultKind::NodeReadOnly));
            }
        }
        let started = self.unless_refused(upstream.secure_text(STARTED).await)?.flatten();
        let parameters = upstream
            .startup_messages
            .iter()
            .filter(|frame| frame.is(ReplyTag::ParameterStatus))
            .cloned();
        let parameters = parameters.collect();
        let accepts_writes = writes == Some(true);
        Ok((
            upstream,
            ServerInfo { node, accepts_writes, started, parameters, ..ServerInfo::default() },
        ))
    }

    /// A question that the server will not answer must not cost the client its connection.
    fn unless_refused<T>(&self, answer: Result<T, Fault>) -> Result<Option<T>, Fault> {
        let cluster = &self.context.state.cluster;
        match answer {
            Err(fault) if !cluster.judge(&fault).spends_connection() => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// Of the session's node, if that takes a login.
    pub(crate) async fn postmaster_started(&self) -> Option<String> {
        let route = self.context.login.database.routes.to(self.context.node());
        AdminConn::spare(route).await.ok()?.text(STARTED, &[]).await.ok()?
    }

    /// Whether a refused write is the client's own doing, and not that of a node that was demoted.
    pub(crate) async fn still_accepts_writes(&self) -> bool {
        let route = self.context.login.database.routes.to(self.context.report_faults().await);
        let asked = async { accepts_writes(&mut AdminConn::spare(route).await?).await };
        !self.could_write.load(Relaxed) || asked.await.unwrap_or(true)
    }
}

fn is_full(fault: &Fault) -> bool {
    fault.has_code(sqlstate::TOO_MANY_CONNECTIONS)
}
