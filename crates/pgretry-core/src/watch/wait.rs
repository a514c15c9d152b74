//! One piece of work that has had no answer.

use std::time::Duration;

use super::evidence::{Activity, Backend, BackendState, Departure, Link};
use super::survey::{Survey, WITHOUT_ALTERNATIVE};

/// How long work goes unanswered before the nodes are asked.
pub const PATIENCE: Duration = Duration::from_millis(800);

/// Covers the difference between the server's clock and ours.
const SLACK: Duration = Duration::from_millis(50);
/// A backend that has been in its state for less is taken to serve other work, which gets answers.
const LASTING: Duration = Duration::from_millis(500);
/// How long a backend must be missing where that alone is proof. Its last words may be on their way.
const CONFIRMATION: Duration = Duration::from_millis(200);

/// What the work waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaiting {
    /// A connection, or a step of pgretry's own that can simply be repeated.
    Connection,
    /// Whatever statements outside a transaction wait for, and replies that the server may hold back.
    Progress,
    /// The end of requests that have been sent in full.
    Ready,
    /// The work of a transaction, which the server began after this time and before the wait did.
    Transaction(Duration),
    /// The reply to a commit.
    Commit,
}

/// Work that waits, and how long its server has shown no sign of it.
#[derive(Clone, Copy, Debug)]
pub struct Wait {
    link: Link,
    awaiting: Awaiting,
    since: Duration,
    /// Its requests were sent no earlier than this.
    sent: Duration,
    /// When the first of the readings that lacked it was answered.
    missing_since: Option<Duration>,
}

impl Wait {
    /// Work that has had no answer `since`.
    pub fn new(link: Link, awaiting: Awaiting, since: Duration) -> Self {
        Self { link, awaiting, since, sent: since, missing_since: None }
    }

    /// For requests that were `sent` earlier, and have had a notice or a part of their reply.
    #[must_use]
    pub fn sent_at(self, sent: Duration) -> Self {
        Self { sent, ..self }
    }

    /// A wait for a connection to `node`.
    pub fn for_connection(node: usize, now: Duration) -> Self {
        Self::new(Link { node, opened: now, backend: None }, Awaiting::Connection, now)
    }

    /// The work's connection.
    pub fn link(&self) -> Link {
        self.link
    }

    /// Whether it has yet to get a connection that answers.
    pub fn is_for_connection(&self) -> bool {
        self.awaiting == Awaiting::Connection
    }

    /// Since when it has had no answer.
    pub fn since(&self) -> Duration {
        self.since
    }

    /// Why the work should stop waiting. `activity` is the latest reading at its node's address.
    pub fn judge(&mut self, survey: &Survey, activity: Option<&Activity>) -> Option<Departure> {
        let view = survey.view(self.link.node);
        let has_changed = self.link.opened < view.changed_at;
        if let Some(departure) = survey.rules_out(&self.link) {
            return Some(departure);
        } else if self.awaiting == Awaiting::Connection {
            return has_changed.then_some(Departure::Replaced);
        }
        let activity = activity.filter(|activity| activity.asked >= self.since + LASTING)?;
        let limit = survey.silence_timeout;
        let longest = limit.saturating_mul(WITHOUT_ALTERNATIVE);
        let missing = match self.link.backend {
            Some((server, pid)) if server.is_same_run(&activity.server) => {
                match activity.backends.iter().find(|backend| backend.pid == pid) {
                    None => Some((Departure::BackendGone, CONFIRMATION)),
                    Some(backend) => {
                        self.is_unheard(backend).then_some((Departure::LinkSilent, limit))
                    }
                }
            }
            // One address may spread its connections over standbys, or over several clusters.
            _ if activity.server.timeline.is_none() => None,
            Some((server, _))
                if server.system == activity.server.system && server.timeline.is_none() =>
            {
                None
            }
            Some(_) => Some((Departure::BackendGone, longest)),
            None if activity.backends.iter().any(|one| self.may_be(one, activity, has_changed)) => {
                None
            }
            None if view.is_mixed => Some((Departure::BackendGone, longest)),
            None if has_changed => Some((Departure::BackendGone, CONFIRMATION)),
            // Work outside a transaction has no backend while it pauses, or queues in a pooler.
            None if matches!(self.awaiting, Awaiting::Progress | Awaiting::Ready) => None,
            None => Some((Departure::BackendGone, limit)),
        };
        let Some((departure, must_last)) = missing else {
            self.missing_since = None;
            return None;
        };
        let since = *self.missing_since.get_or_insert(activity.answered);
        (activity.asked.saturating_sub(since) >= must_last).then_some(departure)
    }

    /// Whether the work's own backend lacks its request, or has given a reply that has not come.
    fn is_unheard(&self, backend: &Backend) -> bool {
        matches!(self.awaiting, Awaiting::Ready | Awaiting::Commit)
            && backend.state == BackendState::Idle
    }

    /// Whether this could be the work's backend, where its process id is not known.
    fn may_be(&self, backend: &Backend, activity: &Activity, has_changed: bool) -> bool {
        let began_after = |age: Duration, time: Duration| time + age <= activity.answered + SLACK;
        let began_before = |age: Duration, time: Duration| activity.asked <= time + age + SLACK;
        let is_lasting = backend.transaction_age.max(Some(backend.state_age)) >= Some(LASTING);
        match (backend.state, self.awaiting) {
            (BackendState::Hidden, _) => true,
            // The work may have ended its transaction, which must not pass for a lost one.
            (_, Awaiting::Transaction(begun)) => match backend.transaction_age {
                Some(age) if began_after(age, begun) && began_before(age, self.since) => true,
                _ => !has_changed && is_lasting && began_after(backend.state_age, begun),
            },
            (BackendState::Idle, _) => false,
            _ => is_lasting && began_after(backend.state_age, self.sent),
        }
    }
}
