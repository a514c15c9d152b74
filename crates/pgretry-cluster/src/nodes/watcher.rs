//! The watch's looks at one node, a few times a second.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::{Either, select, select_all};
use pgretry_core::watch::{Activity, BackendState};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::activity;
use super::route::Route;
use crate::error::{Fault, FaultKind, within};
use crate::plumbing::{first_of, lock};
use crate::sql::DbConnection;
use crate::telemetry::connect_error;

pub(super) const LOOK_EVERY: Duration = Duration::from_millis(250);
/// How often a look that is still unanswered is reported.
const REPORT_EVERY: Duration = Duration::from_millis(100);
/// A report that comes this late shows that this process was paused or starved.
const LATE: Duration = Duration::from_millis(500);
/// An address may come to lead elsewhere while a look hangs, so new ones start beside it this often.
const RETRY_EVERY: Duration = Duration::from_millis(400);
/// How many of those there are at once.
const RETRIES: u32 = 2;
/// How long a connection is kept whose address is likely to lead elsewhere soon.
const BRIEFLY: Duration = Duration::from_secs(1);

/// A connection for the next look, and when it logged in.
type Kept = (Box<dyn DbConnection>, Instant);

pub(super) struct NodeWatcher<'a> {
    pub(super) route: &'a Arc<Route>,
    /// The cluster has no other address.
    pub(super) is_alone: bool,
    /// Whether any work is unanswered, and so needs to know of the backends.
    pub(super) has_waits: &'a (dyn Fn() -> bool + Sync),
}

impl NodeWatcher<'_> {
    /// Runs until it is dropped.
    pub(super) async fn run(self) {
        let mut kept = None;
        loop {
            let next = Instant::now() + LOOK_EVERY;
            if !self.route.has_room() {
                kept = None;
            }
            if kept.is_some() || self.route.may_be_watched() {
                kept = self.look_persistently(kept).await;
            }
            sleep_until(next).await;
        }
    }

    async fn look_persistently(&self, kept: Option<Kept>) -> Option<Kept> {
        let Route { cluster, node, .. } = &**self.route;
        let asked = cluster.now();
        let had_connection = kept.is_some();
        let has_asked = AtomicBool::new(had_connection);
        let limit = cluster.limits.step_timeout;
        let first = pin!(within(limit, self.look(kept, &has_asked)));
        let retries = select_all((1..=RETRIES).map(|lane| Box::pin(self.retry(lane, &has_asked))));
        let mut reported = Instant::now();
        // How long the node has had to answer, while this process could have heard it.
        let mut waited = Duration::ZERO;
        let reporting = async {
            loop {
                sleep(REPORT_EVERY).await;
                let gap = std::mem::replace(&mut reported, Instant::now()).elapsed();
                if gap >= LATE {
                    cluster.report_to_all(|survey, _| survey.was_not_asked(*node));
                } else if has_asked.load(Relaxed) {
                    waited += gap;
                    cluster.note_unanswered(*node);
                }
            }
        };
        let looking = async {
            match select(first, retries).await {
                Either::Left((result, _)) => result,
                Either::Right(((kept, ..), _)) => Ok(kept),
            }
        };
        let fault = match first_of(looking, reporting).await {
            Ok(kept) => return kept,
            Err(fault) => fault,
        };
        // Its time may have gone on delays of our own.
        if cluster.now() >= asked.saturating_add(limit) && waited + REPORT_EVERY < limit / 2 {
            return None;
        }
        if is_silence(&fault) && has_asked.load(Relaxed) {
            cluster.note_unanswered(*node);
        }
        // One connection may break while its node is well.
        if !had_connection || fault.kind == FaultKind::TimedOut {
            self.route.note_failed_look(&fault, asked);
        }
        None
    }

    async fn retry(&self, lane: u32, has_asked: &AtomicBool) -> Option<Kept> {
        let Route { cluster, node, .. } = &**self.route;
        // On a server that is only slow, these logins could take the last slots.
        let is_harmless = self.route.has_room() || self.route.view.survey().is_missed(*node);
        if !is_harmless || !self.route.source.can_abandon_login() {
            return pending().await;
        }
        let mut next = Instant::now() + RETRY_EVERY * lane;
        loop {
            sleep_until(next).await;
            next = Instant::now() + RETRY_EVERY * RETRIES;
            if !self.route.may_be_watched() {
                continue;
            }
            match timeout(RETRY_EVERY * RETRIES, self.look(None, has_asked)).await {
                Ok(Ok(kept)) => return kept,
                Ok(Err(fault)) if self.route.is_refusal(&fault) => {
                    self.route.note_failed_look(&fault, cluster.now());
                }
                _ => {}
            }
        }
    }

    async fn look(
        &self,
        kept: Option<Kept>,
        has_asked: &AtomicBool,
    ) -> Result<Option<Kept>, Fault> {
        let route = self.route;
        let Route { cluster, node, .. } = &**route;
        let asked = cluster.now();
        let (mut conn, logged_in) = match kept {
            Some(kept) => kept,
            None => (route.source.direct_noting(has_asked).await?, Instant::now()),
        };
        // A pooler lets us in, and then has us queue with the work that is only waiting its turn.
        cluster.note_heard(*node);
        let look = route.examine(conn.sql(), true).await?;
        route.note_own_look(&look, asked);
        let mut is_in_flux = self.route.view.survey().is_mixed(*node);
        if let Some(server) = look.sighting.identity
            && (self.has_waits)()
            && route.shows_activity()
        {
            let asked = cluster.now();
            let backends = activity::backends(conn.sql()).await?;
            is_in_flux |= self.is_alone
                && backends.iter().any(|backend| {
                    backend.state == BackendState::AwaitingStandby && backend.state_age >= BRIEFLY
                });
            let activity = Activity { server, asked, answered: cluster.now(), backends };
            *lock(&route.activity) = Some(Arc::new(activity));
        }
        // Only a new login shows where a lone address leads now.
        let is_useful = !self.is_alone || self.route.view.survey().is_primary(*node);
        let is_due = is_in_flux && logged_in.elapsed() >= BRIEFLY;
        Ok((is_useful && !is_due && route.has_room()).then_some((conn, logged_in)))
    }
}

/// A connection that is refused or closed at once comes from a host that lives, and that would have
/// closed the work's connections too. Not every driver keeps the I/O error, so this reads its text.
fn is_silence(fault: &Fault) -> bool {
    let text = connect_error(fault).to_lowercase();
    let words = ["no route to host", "unreachable", "timed out", "host is down"];
    fault.kind == FaultKind::TimedOut
        || (fault.server.is_none() && words.iter().any(|words| text.contains(words)))
}
