//! What has been seen of each node, and which connections that rules out.

use std::time::Duration;

use super::evidence::{Departure, Identity, Link, Sighting};
use super::rival::{Incumbent, Rival};
use crate::policy::Policy;

/// Reports that are further apart prove nothing of the time between them.
pub(super) const LONGEST_GAP: Duration = Duration::from_secs(2);
/// How many times longer silence is borne where there is nowhere else to go.
pub(super) const WITHOUT_ALTERNATIVE: u32 = 3;
/// Two addresses may lead to one server, so a node has this long to show the new timeline too.
const ALIAS_GRACE: Duration = Duration::from_millis(200);
/// A primary that leaves looks unanswered for this long may have stopped.
const LAPSE: Duration = Duration::from_secs(2);
/// How long the search for a writer waits for a node that could show a later timeline.
const TIMELINE_GRACE: Duration = Duration::from_millis(500);
/// How long it waits for a preferred node, where there are no timelines.
const PREFERENCE_GRACE: Duration = Duration::from_secs(1);

/// What the looks at a cluster's nodes have shown. Each report names the time at which its look was
/// `asked`, so that a late answer cannot undo a newer one.
#[derive(Debug)]
pub struct Survey {
    nodes: Vec<NodeView>,
    pub(super) silence_timeout: Duration,
    window: Duration,
    /// Since when an outdated primary has been the only one.
    refusing_since: Option<Duration>,
    has_failed_over: bool,
    findings: Findings,
}

#[derive(Clone, Debug, Default)]
pub(super) struct NodeView {
    /// The latest primary at this address that was not outdated.
    primary: Option<Identity>,
    /// When that run was first seen as one.
    primary_since: Duration,
    accepted_writes: bool,
    /// The system identifier of the latest standby at this address.
    standby_of: Option<i64>,
    rival: Option<Rival>,
    /// A reload has taken it off the list.
    is_removed: bool,
    /// The first and the latest time at which looks were unanswered. A pooler may answer meanwhile.
    lapse: Option<(Duration, Duration)>,
    /// When the latest look that found a primary in good standing was asked.
    served: Option<Duration>,
    /// What the looks since then have found.
    miss: Option<Miss>,
    /// The first and the latest time at which it was known to answer nobody.
    silence: Option<(Duration, Duration)>,
    /// Its primary has been succeeded elsewhere.
    is_left: bool,
    /// Connections that were open before this lead to a server that has been replaced.
    replaced_before: Duration,
    silenced_before: Duration,
    /// Connections that were open before this may lead to one.
    pub(super) changed_at: Duration,
    /// The address may lead to several primaries at once.
    pub(super) is_mixed: bool,
}

impl NodeView {
    fn has_lapsed(&self) -> bool {
        self.lapse.is_some_and(|(since, at)| since + LAPSE <= at)
    }
}

#[derive(Clone, Copy, Debug)]
struct Miss {
    kind: MissKind,
    first: Duration,
    latest: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum MissKind {
    Unreachable,
    /// It would not let the look in.
    Closed,
    Standby,
    Outdated,
    Rival,
}

/// What the reports have led to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Findings {
    /// A primary is new or back, so whoever waits for one should try.
    pub has_writer: bool,
    /// This node has a later timeline than any before, so the work goes there.
    pub promoted: Option<usize>,
    /// The work leaves these nodes.
    pub left: Vec<(usize, Departure)>,
    /// This node has turned out to be a primary on an earlier timeline.
    pub outdated: Option<usize>,
    /// This node has turned out to be a second primary, beside one that still answers.
    pub rival: Option<usize>,
    /// This one is used all the same, since no better one has been seen for a retry window.
    pub readmitted: Option<usize>,
}

/// Reports.
impl Survey {
    /// Nothing has been seen of these `nodes` yet.
    pub fn new(nodes: usize, policy: &Policy) -> Self {
        Self {
            nodes: vec![NodeView::default(); nodes],
            silence_timeout: policy.settings.silence_timeout,
            window: policy.settings.retry_window,
            refusing_since: None,
            has_failed_over: false,
            findings: Findings::default(),
        }
    }

    /// Takes another policy's settings.
    pub fn use_policy(&mut self, policy: &Policy) {
        self.silence_timeout = policy.settings.silence_timeout;
        self.window = policy.settings.retry_window;
    }

    /// The node's place is another server's from now on.
    pub fn forget(&mut self, node: usize) {
        self.nodes[node] = NodeView::default();
    }

    /// Only these nodes can succeed another from now on.
    pub fn use_members(&mut self, members: &[usize], now: Duration) {
        for node in 0..self.nodes.len() {
            let view = &mut self.nodes[node];
            let is_removed = !members.contains(&node);
            view.rival.take_if(|rival| is_removed || !members.contains(&rival.against));
            match (std::mem::replace(&mut view.is_removed, is_removed), is_removed) {
                (false, true) => self.note_miss(node, MissKind::Unreachable, now),
                (true, false) => (view.primary, view.standby_of) = (None, None),
                _ => {}
            }
        }
        self.leave_the_succeeded(now);
    }

    /// What has been found since this was last called.
    pub fn take_findings(&mut self) -> Findings {
        std::mem::take(&mut self.findings)
    }

    /// A node has answered a look.
    pub fn saw(&mut self, node: usize, sighting: &Sighting, asked: Duration, now: Duration) {
        self.heard(node);
        if sighting.is_standby {
            let view = &mut self.nodes[node];
            view.standby_of = sighting.identity.map(|identity| identity.system);
            view.rival.take_if(|rival| rival.met <= asked);
            self.note_miss(node, MissKind::Standby, asked);
        } else if self.note_rival(node, sighting, asked, now) {
            self.note_miss(node, MissKind::Rival, asked);
        } else if self.is_outdated(sighting) && !self.readmits(node, sighting, now) {
            self.note_miss(node, MissKind::Outdated, asked);
        } else if self.nodes[node].served.is_none_or(|served| served <= asked) {
            self.note_primary(node, sighting, asked, now);
        }
        self.nodes[node].lapse = None;
        self.leave_the_succeeded(now);
    }

    /// A node has refused a look's login, as only a living one can.
    pub fn was_refused(&mut self, node: usize) {
        self.was_not_asked(node);
        if let Some(miss) = &mut self.nodes[node].miss
            && miss.kind == MissKind::Unreachable
        {
            miss.kind = MissKind::Closed;
            self.findings.has_writer = true;
        }
    }

    /// A look has failed.
    pub fn missed(&mut self, node: usize, asked: Duration, now: Duration) {
        self.note_miss(node, MissKind::Unreachable, asked);
        self.leave_the_succeeded(now);
    }

    /// Somebody has had an answer from the node.
    pub fn heard(&mut self, node: usize) {
        self.nodes[node].silence = None;
    }

    /// The wait so far shows nothing of the node, as when this process was paused.
    pub fn was_not_asked(&mut self, node: usize) {
        self.heard(node);
        self.nodes[node].lapse = None;
    }

    /// A look has had no sign of life so far.
    pub fn is_unanswered(&mut self, node: usize, now: Duration) {
        let is_recent = |at: Duration| now.saturating_sub(at) <= LONGEST_GAP;
        let has_alternative = (self.nodes.iter().enumerate()).any(|(other, view)| {
            other != node && view.miss.is_none() && view.served.is_some_and(is_recent)
        });
        let factor = if has_alternative { 1 } else { WITHOUT_ALTERNATIVE };
        let view = &mut self.nodes[node];
        let since = view.silence.filter(|(_, at)| is_recent(*at)).map_or(now, |(since, _)| since);
        view.silence = Some((since, now));
        let lapse = view.lapse.filter(|(_, at)| is_recent(*at));
        view.lapse = Some((lapse.map_or(now, |(since, _)| since), now));
        if now.saturating_sub(since) >= self.silence_timeout.saturating_mul(factor) {
            view.silence = None;
            (view.silenced_before, view.changed_at) = (now, now);
            self.findings.left.push((node, Departure::NodeSilent));
        }
        self.leave_the_succeeded(now);
    }

    /// New work goes to another node, so nothing need wait for a login to this one.
    pub fn moved_from(&mut self, node: usize, now: Duration) {
        self.nodes[node].changed_at = now;
    }

    fn note_miss(&mut self, node: usize, kind: MissKind, asked: Duration) {
        let view = &mut self.nodes[node];
        if view.served.is_some_and(|served| asked < served) {
            return;
        }
        if kind == MissKind::Outdated && view.miss.is_none_or(|miss| miss.kind != kind) {
            self.findings.outdated = Some(node);
        }
        let (first, latest) = view.miss.map_or((asked, asked), |miss| (miss.first, miss.latest));
        view.miss = Some(Miss { kind, first, latest: latest.max(asked) });
    }

    /// Returns whether this primary is a rival.
    fn note_rival(&mut self, node: usize, seen: &Sighting, asked: Duration, now: Duration) -> bool {
        let Some(identity) = seen.identity else { return false };
        let view = &self.nodes[node];
        let is_incumbent = |(other, view): (usize, &NodeView)| {
            other != node
                && self.is_primary(other)
                && view.primary_since < asked
                && view.primary.is_some_and(|old| identity.succeeds(&old))
        };
        let known = view.rival.filter(|rival| rival.identity.system == identity.system);
        let rival = known.or_else(|| {
            let systems = [view.standby_of, view.primary.map(|primary| primary.system)];
            Some(Rival {
                identity,
                against: self.nodes.iter().enumerate().position(is_incumbent)?,
                met: now,
                accepts_writes: false,
                is_familiar: systems.contains(&Some(identity.system)),
                is_confirmed: false,
            })
        });
        let rival = rival.map(|rival| Rival {
            identity,
            accepts_writes: rival.accepts_writes || seen.accepts_writes,
            ..rival
        });
        let mut rival = rival.filter(|rival| !self.has_won(node, rival));
        // The cluster's own primary may be lost for good.
        if rival.is_some()
            && !(0..self.nodes.len()).any(|other| self.is_primary(other))
            && now.saturating_sub(*self.refusing_since.get_or_insert(now)) >= self.window
        {
            rival = None;
        }
        self.nodes[node].rival = rival;
        rival.is_some()
    }

    fn has_won(&self, node: usize, rival: &Rival) -> bool {
        let view = &self.nodes[rival.against];
        let could_succeed = |(third, view): (usize, &NodeView)| {
            ![node, rival.against].contains(&third)
                && !view.is_removed
                && view.standby_of == Some(rival.identity.system)
        };
        rival.succeeds(Incumbent {
            accepted_writes: view.accepted_writes,
            has_stopped: view.miss.is_some() || view.has_lapsed() || view.primary_since > rival.met,
            has_yielded: self.miss(rival.against) == Some(MissKind::Standby)
                && !self.nodes.iter().enumerate().any(could_succeed),
        })
    }

    fn admit_rivals(&mut self, now: Duration) {
        for node in 0..self.nodes.len() {
            let view = &self.nodes[node];
            if let Some(rival) = view.rival.filter(|rival| self.has_won(node, rival))
                && let Some(miss) = view.miss.filter(|miss| miss.kind == MissKind::Rival)
            {
                let Rival { identity, accepts_writes, .. } = rival;
                let seen = Sighting { is_standby: false, accepts_writes, identity: Some(identity) };
                self.nodes[node].rival = None;
                self.note_primary(node, &seen, miss.latest, now);
            }
        }
    }

    fn confirm_rivals(&mut self, incumbent: usize, asked: Duration) {
        let since = self.nodes[incumbent].primary_since;
        for (node, view) in self.nodes.iter_mut().enumerate() {
            if let Some(rival) = &mut view.rival
                && rival.against == incumbent
                && (since..=asked).contains(&rival.met)
                && !std::mem::replace(&mut rival.is_confirmed, true)
            {
                self.findings.rival = Some(node);
            }
        }
    }

    fn note_primary(&mut self, node: usize, seen: &Sighting, asked: Duration, now: Duration) {
        let identity = seen.identity;
        let is_promoted = identity.is_some_and(|new| {
            self.nodes.iter().any(|view| view.primary.is_some_and(|old| new.succeeds(&old)))
                && self.primaries().all(|old| old.system != new.system || new.succeeds(&old))
        });
        self.has_failed_over |= is_promoted;
        self.findings.promoted = self.findings.promoted.or(is_promoted.then_some(node));
        self.refusing_since = None;
        let view = &mut self.nodes[node];
        let miss = view.miss.take();
        self.findings.has_writer |= is_promoted || miss.is_some();
        let has_stopped = miss.is_some() || view.has_lapsed();
        match view.primary.zip(identity) {
            Some((old, new)) if old.system != new.system => view.is_mixed = true,
            // Copies of one image differ only in when they started.
            Some((old, new))
                if old.timeline == new.timeline
                    && (new.started < old.started || (new != old && !has_stopped)) =>
            {
                view.is_mixed = true;
            }
            Some((old, new)) if !old.is_same_run(&new) => {
                // Later connections may lead to the new server already.
                let lapse = view.lapse.filter(|_| view.has_lapsed()).map(|(since, _)| since);
                let sure = miss.map(|miss| miss.latest).or(lapse).unwrap_or_default();
                view.replaced_before = view.replaced_before.max(sure);
                view.changed_at = now;
                self.findings.has_writer = true;
                self.findings.left.push((node, Departure::Replaced));
            }
            _ => {}
        }
        if identity.is_some_and(|new| view.primary != Some(new)) {
            view.primary_since = now;
        }
        view.primary = identity.or(view.primary);
        view.accepted_writes = seen.accepts_writes;
        view.served = Some(asked);
        view.is_left = false;
        self.confirm_rivals(node, asked);
    }

    /// A restore can put a cluster on an earlier timeline for good.
    fn readmits(&mut self, node: usize, sighting: &Sighting, now: Duration) -> bool {
        let is_better = |view: &NodeView| {
            view.primary.zip(sighting.identity).is_some_and(|(known, seen)| known.succeeds(&seen))
        };
        if self.nodes.iter().any(|view| is_better(view) && view.miss.is_none()) {
            return false;
        }
        if now.saturating_sub(*self.refusing_since.get_or_insert(now)) < self.window {
            return false;
        }
        for view in self.nodes.iter_mut().filter(|view| is_better(view)) {
            view.primary = None;
        }
        self.findings.readmitted = Some(node);
        true
    }

    fn leave_the_succeeded(&mut self, now: Duration) {
        self.admit_rivals(now);
        for node in 0..self.nodes.len() {
            let is_succeeded = self.nodes[node].primary.is_some_and(|old| self.is_succeeded(&old));
            let view = &mut self.nodes[node];
            let is_silent = view.silence.is_some_and(|(since, at)| since + ALIAS_GRACE <= at);
            if is_succeeded && !view.is_left && (view.miss.is_some() || is_silent) {
                view.is_left = true;
                (view.replaced_before, view.changed_at) = (now, now);
                self.findings.left.push((node, Departure::Replaced));
            }
        }
    }
}

/// Questions.
impl Survey {
    /// Why a connection must not be used or waited for, whatever it is doing.
    pub fn rules_out(&self, link: &Link) -> Option<Departure> {
        let view = &self.nodes[link.node];
        if link.opened < view.silenced_before {
            return Some(Departure::NodeSilent);
        }
        // A standby may have been promoted under its connections.
        let server = link.backend.map(|(server, _)| {
            view.primary.filter(|primary| primary.is_same_run(&server)).unwrap_or(server)
        });
        let is_replaced = match server.filter(|server| server.timeline.is_some()) {
            Some(server) => {
                let is_restarted = view.primary.is_some_and(|primary| {
                    primary.system == server.system && !primary.is_same_run(&server)
                });
                self.is_succeeded(&server) || (is_restarted && link.opened < view.replaced_before)
            }
            None => view.is_left || link.opened < view.replaced_before,
        };
        is_replaced.then_some(Departure::Replaced)
    }

    /// Whether this is a primary that a later one has succeeded, or a rival. It must get no work.
    pub fn is_outdated(&self, sighting: &Sighting) -> bool {
        sighting.identity.is_some_and(|identity| {
            self.is_succeeded(&identity)
                || self
                    .nodes
                    .iter()
                    .any(|view| view.rival.is_some_and(|it| it.identity == identity))
        })
    }

    /// Whether the latest look at the node found such a primary.
    pub fn leads_to_outdated(&self, node: usize) -> bool {
        self.miss(node) == Some(MissKind::Outdated)
    }

    /// Whether a primary with a timeline has been seen at the node's address.
    pub fn has_timeline(&self, node: usize) -> bool {
        self.nodes[node].primary.is_some()
    }

    /// Whether a promotion has been seen, so that an old primary may come back.
    pub fn has_failed_over(&self) -> bool {
        self.has_failed_over
    }

    /// Connections and logins that began before this may lead to a server that is no longer used.
    pub fn changed_at(&self, node: usize) -> Duration {
        self.nodes[node].changed_at
    }

    /// Whether the latest look at the node found a primary in good standing.
    pub fn is_primary(&self, node: usize) -> bool {
        let view = &self.nodes[node];
        view.served.is_some()
            && view.miss.is_none()
            && !view.primary.is_some_and(|primary| self.is_succeeded(&primary))
    }

    /// The same, by a look that was asked no earlier than `time`.
    pub fn was_primary_since(&self, node: usize, time: Duration) -> bool {
        self.is_primary(node) && self.nodes[node].served >= Some(time)
    }

    /// Whether the latest look at the node found none.
    pub fn is_missed(&self, node: usize) -> bool {
        self.miss(node).is_some()
    }

    /// Whether the node is neither a primary in good standing, nor a standby by intent.
    pub fn is_in_doubt(&self, node: usize, now: Duration) -> bool {
        let is_standby = self.miss(node) == Some(MissKind::Standby);
        if is_standby { self.expects_primary(node, now) } else { !self.is_primary(node) }
    }

    /// Whether the node's address may lead to several primaries at once, as a load balancer's may.
    pub fn is_mixed(&self, node: usize) -> bool {
        self.nodes[node].is_mixed
    }

    /// Whether an address that leads to a standby is likely to lead to a primary soon, because it did
    /// less than a retry window ago. If not, the standby is taken to be what the user meant.
    pub fn expects_primary(&self, node: usize, now: Duration) -> bool {
        let view = &self.nodes[node];
        view.served.is_some()
            && view.miss.is_none_or(|miss| now.saturating_sub(miss.first) < self.window)
    }

    /// How long a search that has found `found` waits for a node that has yet to answer.
    pub fn grace_for(&self, node: usize, is_preferred: bool, found: &Sighting) -> Duration {
        let view = &self.nodes[node];
        let is_silent = view.silence.is_some_and(|(since, at)| since + PREFERENCE_GRACE <= at);
        // A preferred node may be back, and then all processes must choose it.
        let is_passed_over =
            found.identity.is_some() && self.miss(node) == Some(MissKind::Unreachable);
        if is_silent || view.is_left || is_passed_over {
            Duration::ZERO
        } else if !found.accepts_writes {
            PREFERENCE_GRACE
        } else if found.identity.is_some() {
            TIMELINE_GRACE
        } else {
            PREFERENCE_GRACE * is_preferred.into()
        }
    }

    pub(super) fn view(&self, node: usize) -> &NodeView {
        &self.nodes[node]
    }

    fn miss(&self, node: usize) -> Option<MissKind> {
        self.nodes[node].miss.map(|miss| miss.kind)
    }

    fn primaries(&self) -> impl Iterator<Item = Identity> {
        self.nodes.iter().filter(|view| !view.is_removed).filter_map(|view| view.primary)
    }

    fn is_succeeded(&self, identity: &Identity) -> bool {
        self.primaries().any(|primary| primary.succeeds(identity))
    }
}
