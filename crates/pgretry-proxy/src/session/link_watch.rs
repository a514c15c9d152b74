//! A session's part in the watch: hearing of the cluster's changes, and reporting a server that is late.

use std::sync::Mutex;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use pgretry_cluster::nodes::Changes;
use pgretry_core::watch::{Awaiting, Link, PATIENCE, Wait};
use pgretry_session::Owed;

use super::context::SessionContext;
use super::timer::Timer;

pub(super) struct LinkWatch<'a> {
    context: &'a SessionContext,
    /// The set polls it only once it has been woken, which spares a lock that all sessions share.
    changes: FuturesUnordered<BoxFuture<'static, Changes>>,
    /// What has been owed, and since when no byte has moved.
    stall: Option<(Owed, Duration)>,
    /// No request that is still unanswered was sent before this.
    sent: Option<Duration>,
    timer: Timer,
    /// Once that has lasted too long. It ends when the connection is to be left.
    departure: Option<BoxFuture<'a, ()>>,
}

fn next(mut changes: Changes) -> BoxFuture<'static, Changes> {
    Box::pin(async move {
        changes.next().await;
        changes
    })
}

impl<'a> LinkWatch<'a> {
    pub(super) fn new(context: &'a SessionContext) -> Self {
        // The first change is for those that have come since the login.
        let changes = std::future::ready(context.state.cluster.changes()).boxed();
        let changes = FuturesUnordered::from_iter([changes]);
        Self { context, changes, stall: None, sent: None, timer: Timer::default(), departure: None }
    }

    /// Whether a writer has been found, a node left, or the policy replaced.
    pub(super) fn poll_change(&mut self, cx: &mut Context<'_>) -> bool {
        let Poll::Ready(Some(changes)) = self.changes.poll_next_unpin(cx) else { return false };
        self.changes.push(next(changes));
        true
    }

    /// A request is about to be written.
    pub(super) fn note_request(&mut self) {
        self.sent.get_or_insert_with(|| self.context.state.cluster.now());
    }

    /// The server owes nothing.
    pub(super) fn note_answered(&mut self) {
        self.sent = None;
    }

    /// Bytes have moved, or the session has another connection.
    pub(super) fn note_progress(&mut self) {
        self.stall = None;
        self.departure = None;
    }

    /// Whether to leave a connection that has owed this for too long.
    pub(super) fn poll_departure(
        &mut self,
        cx: &mut Context<'_>,
        owing: Option<(Link, Owed)>,
    ) -> bool {
        if self.stall.map(|(owed, _)| owed) != owing.map(|(_, owed)| owed) {
            self.note_progress();
        }
        let Some((link, owed)) = owing else { return false };
        let context = self.context;
        let cluster = &context.state.cluster;
        let (_, since) = *self.stall.get_or_insert_with(|| (owed, cluster.now()));
        while self.departure.is_none() && self.timer.poll_expired(cx, since + PATIENCE, context) {
            if cluster.now() >= since + PATIENCE {
                let awaiting = match owed {
                    Owed::Progress => Awaiting::Progress,
                    Owed::Ready => Awaiting::Ready,
                    Owed::Commit => Awaiting::Commit,
                };
                let sent = self.sent.unwrap_or(link.opened);
                let wait = Mutex::new(Some(Wait::new(link, awaiting, since).sent_at(sent)));
                let routes = &context.login.database.routes;
                self.departure =
                    Some(Box::pin(async move { routes.until_left(&wait).map(drop).await }));
            }
        }
        self.departure.take_if(|departure| departure.poll_unpin(cx).is_ready()).is_some()
    }
}
