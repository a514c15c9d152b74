//! A session between a client and the model server, on a link that breaks.

use std::collections::VecDeque;

use fastrand::Rng;
use pgretry_core::{Answer, Cause, Outcome};
use pgretry_session::{CommitPlan, Frame, Need, Options, Sender, Server, Session};

use super::server::{Backend, Database};
use crate::rig::{Messages, Rig, show_reply};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Bug {
    NoFence,
    NoDigest,
    MissedCommit,
}

struct Connection {
    backend: Backend,
    reader: Messages,
    requests: VecDeque<Frame>,
    /// As on the real server, replies wait for a Flush, a ReadyForQuery or an error.
    buffered: Vec<u8>,
    replies: VecDeque<u8>,
}

impl Connection {
    fn new() -> Self {
        let (backend, reader) = (Backend::default(), Messages::from(Sender::Client));
        Self { backend, reader, requests: [].into(), buffered: Vec::new(), replies: [].into() }
    }

    fn serve(&mut self, database: &mut Database) {
        let Some(request) = self.requests.pop_front() else { return };
        let reply = self.backend.answer(&request, database);
        self.buffered.extend(&reply);
        if b"QSH".contains(&request.tag()) || reply.starts_with(b"E") {
            self.replies.extend(std::mem::take(&mut self.buffered));
        }
    }
}

pub(super) struct World<'r> {
    rig: &'r Rig,
    session: Session<'r>,
    pub(super) random: Rng,
    pub(super) database: Database,
    connection: Connection,
    /// Lost connections whose requests are still on their way.
    orphans: Vec<Connection>,
    reader: Messages,
    token: u32,
    /// The chance of a fault at each step.
    trouble: f64,
    bug: Option<Bug>,
}

impl<'r> World<'r> {
    pub(super) fn new(rig: &'r Rig, seed: u64, trouble: f64, bug: Option<Bug>) -> Self {
        let mut random = Rng::with_seed(seed);
        let (replay, protect_autocommit) = (random.u8(..10) > 0, random.u8(..10) > 0);
        Self {
            rig,
            session: rig.session(Options { replay, protect_autocommit, ..Options::default() }),
            random,
            database: Database { hides_changes: bug == Some(Bug::NoDigest), ..Database::default() },
            connection: Connection::new(),
            orphans: Vec::new(),
            reader: Messages::from(Sender::Server),
            token: 0,
            trouble,
            bug,
        }
    }

    /// Sends `bytes` in pieces, and gives the replies until `is_whole` holds or the session ends.
    pub(super) fn exchange(
        &mut self,
        mut bytes: &[u8],
        is_whole: impl Fn(&[String]) -> bool,
    ) -> Vec<String> {
        let mut got = Vec::new();
        for _ in 0..100_000 {
            let piece;
            (piece, bytes) = bytes.split_at(self.length(bytes.len()));
            self.session.client_sent(piece);
            self.step();
            got.extend(self.reader.read(self.session.for_client()).iter().map(show_reply));
            self.session.wrote_to_client(usize::MAX);
            if self.session.is_over() || (bytes.is_empty() && is_whole(&got)) {
                return got;
            }
        }
        panic!("the client waits for ever, with {got:?}; {:?}", self.session);
    }

    pub(super) fn is_over(&self) -> bool {
        self.session.is_over()
    }

    pub(super) fn deliver_late_requests(&mut self) {
        for mut orphan in std::mem::take(&mut self.orphans) {
            (0..orphan.requests.len()).for_each(|_| orphan.serve(&mut self.database));
        }
    }

    fn length(&mut self, most: usize) -> usize {
        if self.random.bool() { most } else { self.random.usize(..=most) }
    }

    fn meets(&mut self, weight: f64) -> bool {
        self.random.f64() < self.trouble * weight
    }

    fn step(&mut self) {
        while let Some(need) = self.session.advance() {
            self.meet(need);
        }
        let sent = self.connection.reader.read(self.session.for_server());
        self.session.wrote_to_server(usize::MAX);
        self.connection.requests.extend(sent);
        let count = self.length(self.connection.requests.len());
        (0..count).for_each(|_| self.connection.serve(&mut self.database));
        let length = self.length(self.connection.replies.len());
        self.session.server_sent(&self.connection.replies.drain(..length).collect::<Vec<_>>());
        self.database.counter += u32::from(self.meets(1.0));
        self.database.conflicts |= self.meets(0.5);
        if self.meets(2.0) {
            self.deliver_late_requests();
        }
        if self.meets(1.0) {
            self.session.server_closed();
        }
        if !self.session.has_server() {
            let mut lost = std::mem::replace(&mut self.connection, Connection::new());
            lost.requests.truncate(self.length(lost.requests.len()));
            self.orphans.push(lost);
        }
        if self.meets(0.05) {
            self.session.cancel();
        }
        let is_quiet = self.connection.requests.is_empty() && self.connection.replies.is_empty();
        let is_quiet = is_quiet && count + length == 0 && self.session.for_server().is_empty();
        if let Some(deadline) = self.session.deadline().filter(|_| is_quiet) {
            self.rig.pass_time_until(deadline);
        }
    }

    fn meet(&mut self, need: Need) {
        match need {
            Need::Routines(_) => self.session.routines_known(),
            Need::CheckPostmaster => self.session.postmaster_started(None),
            Need::Turn { .. } => self.session.turn_taken(),
            Need::CheckNode => self.session.node_checked(true),
            Need::Witness(_) if self.meets(1.0) => self.session.witness(CommitPlan::None),
            Need::Witness(_) => {
                self.token += 1;
                self.session.witness(CommitPlan::Marker(vec![format!("MARK {}", self.token)]));
            }
            Need::Settle { .. } => {
                let answer = self.settle();
                self.session.settled(answer, None);
            }
            Need::Connect { .. } if self.meets(5.0) => {
                self.session.not_connected(Cause::ConnectionLost, "refused".into());
            }
            Need::Connect { .. } => {
                self.orphans.push(std::mem::replace(&mut self.connection, Connection::new()));
                self.session.connected(Server::default());
            }
        }
    }

    fn settle(&mut self) -> Answer {
        if self.meets(5.0) {
            return if self.meets(5.0) { Answer::Final(Outcome::Unknown) } else { Answer::Pending };
        }
        let ledger = &mut self.database.ledger;
        let committed = match self.bug {
            Some(Bug::NoFence) => ledger.contains_key(&self.token),
            _ => *ledger.entry(self.token).or_insert(false),
        };
        pgretry_core::witness::ledger(committed, true).answer()
    }
}
