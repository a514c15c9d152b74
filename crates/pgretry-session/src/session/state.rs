//! A session's data, and the steps that all its parts share.

use std::time::Duration;

use pgretry_core::{Attempt, Breaker, Call, Crashes, Effect, Engine, Plan, Policy};
use pgretry_sql::Effects;

use super::host::{Event, Host, Need, Options, Server};
use super::link::{Link, Standing};
use super::log::Log;
use super::outbox::{Differs, Outbox};
use super::reason::Reason;
use super::restorable::Restorable;
use super::shown::{Inquiry, ShownKeys};
use super::stand::{Stand, Trouble};
use super::work::{Sum, Work};
use crate::protocol::frame::{Frame, Malformed};
use crate::protocol::reply::Block;

/// One client's session, from its login on. It does no I/O.
///
/// Tell it what has happened, call [`advance`](Self::advance), write out what it has for each side,
/// and answer its [`Need`].
pub struct Session<'h> {
    pub(super) host: &'h dyn Host,
    pub(super) policy: &'h Policy,
    pub(super) options: Options,
    pub(super) seed: u64,
    pub(super) log: Log<'h>,
    pub(super) outbox: Outbox,
    pub(super) link: Link,
    pub(super) server: Server,
    /// How often a new connection has led to a server that may have forgotten a draw from a sequence.
    pub(super) server_changes: u32,
    /// The session as the client knows it.
    pub(super) restorable: Restorable,
    /// What it has that a new connection cannot be given.
    pub(super) pins: Effects,
    /// It has, at some time, sent what can switch roles.
    pub(super) may_be_in_role: bool,
    pub(super) transaction: Transaction,
    pub(super) work: Work,
    pub(super) recovery: Option<Recovery<'h>>,
    /// What ended the connection while nobody waited for it.
    pub(super) last_loss: Trouble,
    pub(super) need: Option<Need>,
    /// When the server must have answered a step of the proxy's own, or a witnessed commit.
    pub(super) time_limit: Option<Duration>,
    pub(super) next: Next,
    /// Where the rest of a long reply goes.
    pub(super) long_reply: Route,
    /// The proxy has answered with an error, so it ignores the client until a Sync.
    pub(super) is_skipping: bool,
    pub(super) is_cancelled: bool,
    /// The server is running a replay that has been given up.
    pub(super) wants_interrupt: bool,
    pub(super) client_is_gone: bool,
    /// What the server sent that was not the protocol.
    pub(super) nonsense: Option<Malformed>,
    pub(super) is_over: bool,
}

/// What the attempts at one transaction share.
pub(super) struct Transaction {
    /// The session and the status before its first request.
    pub(super) start: Restorable,
    pub(super) opening: Block,
    pub(super) refusals: u32,
    /// The server has said that it cannot write.
    pub(super) is_read_only: bool,
    pub(super) probed: Option<String>,
    pub(super) crashes: Crashes,
    pub(super) keys: ShownKeys,
    /// It seemed only to read, and its commit may have happened.
    pub(super) is_read_in_doubt: bool,
    /// The proxy's own error that has failed this block. It may have answered a request whose errors
    /// the driver ignores, as PDO does DEALLOCATE's, so it is repeated until the block ends.
    pub(super) own_error: Option<Frame>,
}

impl Transaction {
    pub(super) fn new(start: Restorable, opening: Block) -> Self {
        Self {
            start,
            opening,
            refusals: 0,
            is_read_only: false,
            probed: None,
            crashes: Crashes::default(),
            keys: ShownKeys::default(),
            is_read_in_doubt: false,
            own_error: None,
        }
    }
}

/// From a failure until the client has its next answer.
pub(super) struct Recovery<'h> {
    pub(super) call: Call<'h>,
    pub(super) stand: Stand,
    pub(super) doing: Doing,
    /// A commit is in doubt, and its witness has not spoken.
    pub(super) is_unsettled: bool,
    pub(super) ticket: Option<String>,
    /// Why the latest attempt got no connection.
    pub(super) no_node: Option<String>,
    /// A replay that has not caught up by then is taken to wait for the lost connection's locks.
    pub(super) catch_up_by: Option<Duration>,
}

impl<'h> Recovery<'h> {
    pub(super) fn new(call: Call<'h>, stand: Stand) -> Self {
        Self {
            call,
            stand,
            doing: Doing::Deciding,
            is_unsettled: false,
            ticket: None,
            no_node: None,
            catch_up_by: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Doing {
    Deciding,
    SleepingUntil(Duration),
    CheckingNode,
    Settling,
    AwaitingTurn(Attempt),
    Connecting,
    Restoring,
    Replaying,
}

/// What has happened to the next request while it has waited.
#[derive(Default)]
pub(super) struct Next {
    /// The routines that the catalog has been asked about for it.
    pub(super) looked_up: Vec<String>,
    pub(super) awaits_catalog: bool,
    pub(super) inquiry: Option<Inquiry>,
    pub(super) is_cancelled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    Compared,
    Passed,
    Dropped,
}

/// What became of a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Committed,
    RolledBack,
    Unknown,
}

/// What stops the usual flow.
pub(super) enum Break {
    Differs,
    /// A read in doubt has turned out to write, or cannot be kept from writing.
    MayWrite,
    Client(Malformed),
    Server(Malformed),
}

impl From<Differs> for Break {
    fn from(_: Differs) -> Self {
        Self::Differs
    }
}

impl std::fmt::Debug for Session<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let doing = self.recovery.as_ref().map(|recovery| recovery.doing);
        f.debug_struct("Session")
            .field("link", &self.link.standing)
            .field("expected", &self.link.expected.len())
            .field("recovery", &doing)
            .finish_non_exhaustive()
    }
}

pub(super) fn with_breaker<R>(
    host: &dyn Host,
    act: impl FnOnce(Duration, &mut Breaker) -> R,
) -> Option<R> {
    let (mut act, mut result) = (Some(act), None);
    host.with_breaker(&mut |now, breaker| result = act.take().map(|act| act(now, breaker)));
    result
}

fn unstarted_call(policy: &Policy, now: Duration, seed: u64) -> Call<'_> {
    Call::new(policy, Plan::new(Effect::AtMostOnce), now, seed)
}

impl<'h> Session<'h> {
    /// A call whose first attempt is what the server has been sent.
    pub(super) fn new_call(&mut self) -> Call<'h> {
        self.seed = self.seed.wrapping_add(1);
        let mut call = unstarted_call(self.policy, self.host.now(), self.seed);
        with_breaker(self.host, |now, breaker| call.start_unasked(now, breaker));
        call
    }

    pub(super) fn limit_time(&mut self, limit: Duration) {
        self.time_limit = Some(self.host.now().saturating_add(limit));
    }

    fn reads_by_default(&self) -> bool {
        self.outbox.parameters.meaning.reads_by_default
    }

    pub(super) fn is_read_only(&self) -> bool {
        self.transaction.is_read_only || self.work.sum.is_read_only(self.reads_by_default())
    }

    /// `sum` with one more statement, as this engine runs it.
    pub(super) fn added(&self, mut sum: Sum, mut effects: Effects) -> Sum {
        let engine = self.server.engine;
        if matches!(engine, Engine::Yugabyte | Engine::Cockroach)
            && effects.contains(Effects::CHANGES_SCHEMA)
        {
            effects |= Effects::MAY_COMMIT;
        }
        if engine == Engine::Yugabyte && effects.contains(Effects::COPIES | Effects::WRITES) {
            effects |= Effects::STANDS_ALONE;
        }
        sum.add(effects, self.reads_by_default());
        sum
    }

    pub(super) fn expose(&mut self, reason: Reason) {
        if self.work.exposed.replace(reason).is_none() {
            self.host.note(Event::Unprotected(reason));
        }
    }

    pub(super) fn is_pinned(&self) -> bool {
        !self.pins.is_empty()
    }

    pub(super) fn pin(&mut self, pins: Effects) {
        if !self.is_pinned() && !pins.is_empty() {
            self.host.note(Event::Unprotected(Reason::Pinned));
        }
        self.pins |= pins;
    }

    /// Why the open transaction must not be sent again.
    pub(super) fn why_no_replay(&self) -> Option<Reason> {
        let has = |effects| self.work.sum.effects.intersects(effects);
        let by_effects = Reason::against_replay(self.work.sum.effects);
        let is_off = !self.options.replay || self.restorable.settings.replay_is_off;
        Some(match self.work.exposed {
            Some(reason) => reason,
            None if self.transaction.opening == Block::Open => Reason::Chained,
            None if self.log.taken() == 0 => return None,
            None if !self.log.is_complete() => Reason::TooLarge,
            None if by_effects.is_some() => return by_effects,
            None if self.is_pinned() && has(Effects::UNLOCKS) => Reason::AdvisoryLock,
            // No rollback moves a held cursor back.
            None if self.is_pinned() && has(Effects::MOVES_CURSOR) => Reason::Pinned,
            None if is_off || has(Effects::NO_REPLAY) || !self.outbox.digests => Reason::ReplayOff,
            None => return None,
        })
    }

    /// Ends the recovery, if there is one: the client has got on without seeing the failure.
    pub(super) fn recovered(&mut self) {
        if let Some(mut recovery) = self.recovery.take() {
            with_breaker(self.host, |now, breaker| recovery.call.committed(now, breaker));
            self.host.note(Event::Hidden);
        }
    }

    /// Ends a transaction that the server has seen through, and tells the breaker so.
    pub(super) fn complete_transaction(&mut self, block: Block, fate: Fate) {
        if self.recovery.is_none() {
            with_breaker(self.host, |now, breaker| {
                let mut call = unstarted_call(self.policy, now, self.seed);
                call.start_unasked(now, breaker);
                call.committed(now, breaker);
            });
        }
        self.recovered();
        if let Some(reason) = self.why_no_replay().filter(|_| self.work.exposed.is_none()) {
            self.host.note(Event::Unprotected(reason));
        }
        let fate = if self.work.exposed.is_some() { Fate::Unknown } else { fate };
        self.start_transaction(block, fate);
    }

    /// Leaves the last transaction behind, with what it has done to the session.
    pub(super) fn start_transaction(&mut self, block: Block, fate: Fate) {
        let ran_sql = !self.work.sum.effects.is_empty();
        self.host.note(Event::Ended { ran_sql, is_pinned: self.is_pinned() });
        // After an error of the proxy's own, the server's block is a new and empty one.
        let is_same_block = block == Block::Open || self.link.standing == Standing::InStep;
        let next = if is_same_block { self.work.followed_in(block) } else { Work::at(block) };
        let ended = std::mem::replace(&mut self.work, next);
        self.keep_effects(ended, fate);
        self.transaction = Transaction::new(self.restorable.clone(), block);
        self.log.clear();
        self.outbox.clear();
        self.is_cancelled = false;
        if self.link.standing == Standing::InStep {
            self.time_limit = None;
        }
    }

    /// What a transaction both lets go of and takes counts as taken, in whichever order it did so.
    fn keep_effects(
        &mut self,
        Work { sum, settings, unpinned, rolled_back, .. }: Work,
        fate: Fate,
    ) {
        if fate == Fate::RolledBack {
            return;
        }
        let is_in_doubt = fate == Fate::Unknown || settings.is_in_doubt;
        if fate == Fate::Committed {
            settings.commit(&mut self.restorable.settings);
            self.pins -= if rolled_back { Effects::empty() } else { unpinned - sum.effects };
        }
        let lacks_settings = self.restorable.settings.is_incomplete
            || (is_in_doubt && sum.effects.contains(Effects::SETS));
        let unknown = if lacks_settings { Effects::PINS } else { Effects::empty() };
        self.pin(unknown | (sum.effects & Effects::ANY_PIN));
    }

    /// Ends the session with this FATAL error, unless that would land inside another message.
    pub(super) fn close(&mut self, error: Option<&Frame>) {
        if let Some(error) = error.filter(|_| !self.is_over && !self.outbox.is_inside_message) {
            self.outbox.pass(error.bytes());
        }
        if let Some(mut recovery) = self.recovery.take() {
            with_breaker(self.host, |now, breaker| recovery.call.abandon(now, breaker));
        }
        (self.is_over, self.need) = (true, None);
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.close(None);
    }
}
