//! What a driver sees of a session.

use std::time::Duration;

use bytes::{Buf, BytesMut};
use pgretry_core::Policy;
use pgretry_core::sqlstate::PROTOCOL_VIOLATION;
use pgretry_sql::Effects;

use super::host::{Host, Need, Options, Server};
use super::link::{Link, Standing};
use super::log::Log;
use super::outbox::Outbox;
use super::restorable::Restorable;
use super::restore::restore;
use super::stand::Trouble;
use super::state::{Break, Doing, Next, Recovery, Route, Session, Transaction};
use super::verdict::Why;
use super::work::Work;
use crate::protocol::frame::{Frame, SMALL_BUFFER, shrink_if_empty};
use crate::protocol::reply::{self, Block, Severity};

impl<'h> Session<'h> {
    /// Starts when `server` has let the client in. The client gets its parameters, `backend_key` as
    /// the body of BackendKeyData, and ReadyForQuery. `secret` keys the digests and must be random.
    pub fn new(
        (host, policy): (&'h dyn Host, &'h Policy),
        options: Options,
        mut server: Server,
        backend_key: &[u8],
        secret: u128,
    ) -> Self {
        let mut outbox = Outbox::new(secret);
        outbox.parameters.log_in(std::mem::take(&mut server.parameters), server.accepts_writes);
        let key = Frame::new(b'K', &[backend_key]);
        outbox.give_ready(&[key.bytes(), Block::Idle.ready_for_query()].concat());
        outbox.clear();
        Self {
            host,
            policy,
            options,
            seed: secret as u64,
            log: Log::new(host, options.log_limit),
            outbox,
            link: Link::new(Standing::InStep),
            server,
            server_changes: 0,
            restorable: Restorable::default(),
            pins: Effects::empty(),
            may_be_in_role: false,
            transaction: Transaction::new(Restorable::default(), Block::Idle),
            work: Work::default(),
            recovery: None,
            last_loss: Trouble::Lost,
            need: None,
            time_limit: None,
            next: Next::default(),
            long_reply: Route::Dropped,
            is_skipping: false,
            is_cancelled: false,
            wants_interrupt: false,
            client_is_gone: false,
            nonsense: None,
            is_over: false,
        }
    }

    /// Takes bytes from the client.
    pub fn client_sent(&mut self, bytes: &[u8]) {
        self.log.feed(bytes);
    }

    /// Takes bytes from the server.
    pub fn server_sent(&mut self, bytes: &[u8]) {
        if self.has_server() {
            self.link.input.feed(bytes);
        }
        while !self.is_over && self.attempt(Self::receive) {}
    }

    /// The client sends no more. What it has sent still runs, but nothing is replayed for it.
    pub fn client_closed(&mut self) {
        self.client_is_gone = true;
        if self.recovery.is_some() {
            self.close(None);
        }
    }

    /// The connection to the server has ended.
    pub fn server_closed(&mut self) {
        if self.has_server() && !self.is_over {
            self.lose(Trouble::Lost);
        }
    }

    /// Takes a cancel request. Returns whether to pass it to the server, which must have
    /// acknowledged it before anything more is written there.
    pub fn cancel(&mut self) -> bool {
        let is_busy = self.has_server() && !self.link.expected.is_empty();
        let is_mending = self.link.standing != Standing::InStep && self.recovery.is_none();
        if std::mem::take(&mut self.next.awaits_catalog) || (is_mending && self.log.has_next()) {
            self.next.is_cancelled = true;
        }
        let Some(recovery) = &self.recovery else {
            let is_clients = is_busy && self.link.standing == Standing::InStep;
            self.is_cancelled |= is_clients;
            return is_clients;
        };
        let is_running = recovery.doing == Doing::Replaying;
        self.is_cancelled = true;
        if !recovery.is_unsettled && (!is_running || self.outbox.is_comparing()) {
            self.give_up(Why::Cancelled);
        }
        is_busy && is_running
    }

    /// Answers [`Need::Routines`].
    pub fn routines_known(&mut self) {
        self.next.awaits_catalog = false;
    }

    /// Does all that can be done now, and says what is needed to go on.
    pub fn advance(&mut self) -> Option<Need> {
        while !self.is_over && self.need.is_none() {
            self.check_time_limits();
            self.mend_link();
            self.notice_progress();
            if self.is_pinned() && !self.has_server() && self.recovery.is_none() {
                self.close(Some(&self.pinned_error()));
            } else if !self.recover() && !self.attempt(Self::forward) {
                break;
            }
        }
        self.need.take()
    }

    fn check_time_limits(&mut self) {
        let has_come = |time: Option<Duration>| time.is_some_and(|time| self.host.now() >= time);
        if has_come(self.server_is_due()) {
            self.lose(Trouble::TimedOut);
        } else if has_come(self.replay_is_due()) {
            self.wants_interrupt = !self.link.expected.is_empty();
            self.give_up(Why::Stopped);
        }
    }

    fn attempt(&mut self, step: fn(&mut Self) -> Result<bool, Break>) -> bool {
        match step(self) {
            Ok(progressed) => return progressed,
            Err(Break::Differs) => self.give_up(Why::Differs),
            Err(Break::MayWrite) => self.give_up(Why::MayWrite),
            Err(Break::Client(what)) => {
                let message = format!("the client sent {what}");
                let error = reply::own_error(Severity::Fatal, PROTOCOL_VIOLATION, &message, None);
                self.close(Some(&error));
            }
            Err(Break::Server(what)) => {
                (self.nonsense, self.pins) = (Some(what), Effects::PINS_FOR_GOOD);
                self.lose(Trouble::Lost);
            }
        }
        true
    }

    fn mend_link(&mut self) {
        if self.link.standing == Standing::Draining && !self.link.is_inside_request {
            self.link.drain();
        }
        let is_wanted = self.recovery.is_none() || self.is_doing(Doing::Restoring);
        if self.link.standing == Standing::Clean {
            self.time_limit = None;
            if is_wanted {
                restore(&mut self.link, &self.restorable, self.transaction.opening);
                self.limit_time(self.policy.limits().checkout_timeout);
            }
        }
        if self.link.standing == Standing::Restoring && self.link.expected.is_empty() {
            (self.link.standing, self.time_limit) = (Standing::InStep, None);
            self.start_doing(Doing::Replaying);
        }
    }

    /// A client that has used Flush gets on without a ReadyForQuery.
    fn notice_progress(&mut self) {
        let answered = self.recovery.as_ref().map_or(0, |recovery| recovery.stand.answered);
        if self.is_doing(Doing::Replaying)
            && !self.outbox.is_comparing()
            && self.log.taken() >= answered
            && self.link.expected.is_empty()
            && self.work.end.is_none()
        {
            self.recovered();
        }
    }

    fn catching_up(&self) -> Option<&Recovery<'h>> {
        self.recovery.as_ref().filter(|r| r.doing == Doing::Replaying && self.outbox.is_comparing())
    }

    /// It may wait for a lock that its client, on another connection, keeps until it has its answer.
    fn replay_is_due(&self) -> Option<Duration> {
        self.catching_up().map(|recovery| recovery.call.window_closes())
    }

    fn server_is_due(&self) -> Option<Duration> {
        self.time_limit.or(self.catching_up().and_then(|recovery| recovery.catch_up_by))
    }

    /// Whether to send the server a cancel request of the proxy's own, on the terms of
    /// [`cancel`](Self::cancel). It says so once.
    pub fn take_interrupt(&mut self) -> bool {
        std::mem::take(&mut self.wants_interrupt)
    }

    /// When to call [`advance`](Self::advance) again, even if nothing has happened.
    pub fn deadline(&self) -> Option<Duration> {
        let sleeps_until = self.recovery.as_ref().and_then(|recovery| match recovery.doing {
            Doing::SleepingUntil(until) => Some(until),
            _ => None,
        });
        [sleeps_until, self.server_is_due(), self.replay_is_due()].into_iter().flatten().min()
    }

    /// Whether to close both connections, once what is due to each has been written.
    pub fn is_over(&self) -> bool {
        self.is_over
    }

    /// Whether the connection to the server is in use. If not, close it.
    pub fn has_server(&self) -> bool {
        self.link.standing != Standing::Lost
    }

    /// Whether the session is between transactions, with nothing to do.
    pub fn is_idle(&self) -> bool {
        self.log.taken() == 0 && self.transaction.opening == Block::Idle && self.recovery.is_none()
    }

    /// Whether to read from the client.
    pub fn wants_client_bytes(&self) -> bool {
        !self.client_is_gone && self.log.wants_bytes()
    }

    /// Whether to read from the server. A slow client must not make the server seem late.
    pub fn wants_server_bytes(&self) -> bool {
        self.outbox.ready.len() < 4 * SMALL_BUFFER || self.server_is_due().is_some()
    }

    /// What to write to the client.
    pub fn for_client(&self) -> &[u8] {
        &self.outbox.ready
    }

    /// What to write to the server.
    pub fn for_server(&self) -> &[u8] {
        &self.link.output
    }

    /// Reports that this much of [`for_client`](Self::for_client) has been written.
    pub fn wrote_to_client(&mut self, length: usize) {
        consume(&mut self.outbox.ready, length);
        if self.link.expected.is_empty() && self.outbox.ready.is_empty() {
            self.give_memory_back();
        }
    }

    /// Reports that this much of [`for_server`](Self::for_server) has been written.
    pub fn wrote_to_server(&mut self, length: usize) {
        consume(&mut self.link.output, length);
    }

    /// The client has all its answers, and may stay silent for long.
    fn give_memory_back(&mut self) {
        shrink_if_empty(&mut self.outbox.ready);
        shrink_if_empty(&mut self.link.output);
        self.link.input.shrink();
        self.link.expected.shrink_to(16);
        self.log.shrink();
    }
}

fn consume(buffer: &mut BytesMut, length: usize) {
    buffer.advance(length.min(buffer.len()));
}
