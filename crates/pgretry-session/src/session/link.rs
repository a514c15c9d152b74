//! The connection to the server: what it has been sent, and which replies it still owes.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::BytesMut;

use super::prepared::Prepared;
use super::restorable::{Change, Restorable};
use crate::protocol::frame::{Frame, Framer, Sender};
use crate::protocol::reply::Block;
use crate::protocol::request::{self, Target};

/// The name of the proxy's own statement and portal. The unnamed ones are the client's.
pub(super) const OWN: &[u8] = b"pgretry_own";

/// Fails as soon as it is parsed, and explains itself in the server's log.
pub(super) const FAIL: &[u8] = b"SELECT 'pgretry: this work was cancelled or not replayed'::int";

/// How the server's session relates to the one that the client believes in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    InStep,
    /// It is finishing and rolling back an attempt that was given up.
    Draining,
    /// It is outside any transaction, and may lack the client's settings and statements.
    Clean,
    Restoring,
    Lost,
}

/// Whom a reply is for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Client,
    /// The BEGIN that wraps an autocommit query.
    Opening,
    /// What makes a replay read-only.
    Guard,
    Marker,
    Probe,
    /// What a replay asks and prepares in order to keep generated keys.
    Keeper,
    Setting,
    /// What prepares a statement again, outside the client's batches.
    Statement(Arc<Prepared>),
    /// The same just before its use. An error is the client's.
    Revival(Arc<Prepared>),
    /// Nobody: its errors are meant or do not matter.
    Cleanup,
}

/// A request whose replies have not all come.
#[derive(Debug)]
pub(super) struct Expected {
    /// Its type byte. A client's Flush has no reply, and stands here for its place in the order.
    pub(super) tag: u8,
    owner: Owner,
    /// Its reply, if that is known beforehand.
    pub(super) foreseen: Option<&'static [u8]>,
    /// Each with the number of the statement that makes it.
    pub(super) changes: VecDeque<(usize, Change)>,
    /// How many of a Query's first statements are a marker's.
    pub(super) marker_length: usize,
    completed: usize,
    /// The statement whose types its replies tell.
    pub(super) describes: Option<Arc<Prepared>>,
    /// It fails in the place of a request that was cancelled before the server had it.
    pub(super) is_cancellation: bool,
    pub(super) keys: KeyHandling,
}

/// What generated keys mean for the replies to a Query or a portal.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct KeyHandling {
    /// The number under which its rows are recorded.
    pub(super) recorded_as: Option<usize>,
    /// It stands between two DISCARD SEQUENCES of the proxy's own.
    pub(super) skips_sequence: bool,
}

impl Expected {
    pub(super) fn new(frame: &Frame, owner: Owner) -> Self {
        let (tag, changes) = (frame.tag(), VecDeque::new());
        Self {
            tag,
            owner,
            foreseen: None,
            changes,
            marker_length: 0,
            completed: 0,
            describes: None,
            is_cancellation: false,
            keys: KeyHandling::default(),
        }
    }

    pub(super) fn owner(&self) -> &Owner {
        if self.completed < self.marker_length { &Owner::Marker } else { &self.owner }
    }

    pub(super) fn is_clients(&self) -> bool {
        self.owner == Owner::Client
    }

    pub(super) fn gets_ready(&self) -> bool {
        matches!(self.tag, b'Q' | b'S' | b'F')
    }

    /// Whether a reply of this type is the last one. `None` if the request has no such reply.
    pub(super) fn is_ended_by(&self, reply: u8) -> Option<bool> {
        let (last, earlier): (&[u8], &[u8]) = match self.tag {
            b'P' => (b"1", b""),
            b'B' => (b"2", b""),
            b'C' => (b"3", b""),
            b'D' => (b"Tn", b"t"),
            b'E' => (b"CIs", b"DGHdc"),
            b'Q' => (b"Z", b"TDCIGHdc"),
            b'F' => (b"Z", b"V"),
            _ => (b"Z", b""),
        };
        (last.contains(&reply) || earlier.contains(&reply)).then(|| last.contains(&reply))
    }

    /// Counts one statement or step as done, and gives what it has changed.
    pub(super) fn complete(&mut self) -> Option<Change> {
        self.completed += 1;
        let is_due = self.changes.front().is_some_and(|(at, _)| at + 1 == self.completed);
        is_due.then(|| self.changes.pop_front()).flatten().map(|(_, change)| change)
    }
}

pub(super) struct Link {
    pub(super) standing: Standing,
    pub(super) input: Framer,
    pub(super) output: BytesMut,
    pub(super) expected: VecDeque<Expected>,
    /// What the server's session has, while that is not what the client's has.
    pub(super) has: Restorable,
    /// The client's statements that the server lacks, whatever `has` says.
    pub(super) missing: Vec<Arc<Prepared>>,
    /// One of them has been tried again for the next request.
    pub(super) is_reviving: bool,
    /// The status in the latest ReadyForQuery.
    pub(super) block: Block,
    /// After an error in the extended protocol, the server ignores all until a Sync.
    pub(super) is_skipping: bool,
    pub(super) is_copying_in: bool,
    /// Messages of the extended protocol have been sent since the last Sync.
    pub(super) is_unsynced: bool,
    /// The server has the start of a long request and not its end.
    pub(super) is_inside_request: bool,
    is_flushed: bool,
}

impl Link {
    pub(super) fn new(standing: Standing) -> Self {
        Self {
            standing,
            input: Framer::new(Sender::Server),
            output: BytesMut::new(),
            expected: VecDeque::new(),
            has: Restorable::default(),
            missing: Vec::new(),
            is_reviving: false,
            block: Block::Idle,
            is_skipping: false,
            is_copying_in: false,
            is_unsynced: false,
            is_inside_request: false,
            is_flushed: true,
        }
    }

    pub(super) fn write(&mut self, bytes: &[u8]) {
        if self.standing != Standing::Lost {
            self.output.extend_from_slice(bytes);
        }
    }

    pub(super) fn write_request(&mut self, frame: &Frame) {
        self.write(frame.bytes());
        (self.is_inside_request, self.is_flushed) = (!frame.is_whole(), false);
    }

    pub(super) fn send(&mut self, frame: &Frame, expected: Expected) {
        self.write_request(frame);
        self.is_flushed = expected.gets_ready() || expected.tag == b'H';
        self.is_skipping &= expected.tag != b'S';
        if expected.tag != b'H' {
            self.is_unsynced = !expected.gets_ready();
        }
        self.expected.push_back(expected);
    }

    pub(super) fn send_for(&mut self, owner: Owner, frame: &Frame) {
        self.send(frame, Expected::new(frame, owner));
    }

    /// Runs a statement of the proxy's own, with no Sync. An earlier one that failed is still open.
    pub(super) fn run_own(&mut self, owner: &Owner, sql: &[u8]) {
        let close = request::close(Target::Statement(OWN));
        let steps = [
            close.clone(),
            request::parse(OWN, sql),
            request::bind(OWN),
            request::execute(OWN),
            request::close(Target::Portal(OWN)),
            close,
        ];
        steps.iter().for_each(|step| self.send_for(owner.clone(), step));
    }

    /// Has the server send what it owes.
    pub(super) fn flush(&mut self) {
        let is_owed = !self.expected.is_empty() && !self.awaits_ready();
        if !std::mem::replace(&mut self.is_flushed, true) && is_owed {
            self.write(request::flush().bytes());
        }
    }

    /// Follows the server past an error, which ends the oldest request or all up to a Sync.
    pub(super) fn follow_error(&mut self) {
        self.is_copying_in = false;
        if self.expected.front().is_some_and(|failed| !failed.gets_ready()) {
            let sync = self.expected.iter().position(|later| later.tag == b'S');
            self.expected.drain(..sync.unwrap_or(self.expected.len()));
            self.is_skipping = sync.is_none();
        }
    }

    pub(super) fn awaits_ready(&self) -> bool {
        self.expected.back().is_some_and(Expected::gets_ready)
    }

    /// Takes the next step out of an attempt that was given up, without committing any of it.
    pub(super) fn drain(&mut self) {
        self.expected.retain(|expected| expected.tag != b'H');
        if std::mem::take(&mut self.is_copying_in) {
            self.write_request(&request::copy_fail());
        } else if !self.expected.is_empty() {
            self.flush();
        } else if self.is_unsynced {
            // A Sync alone would commit a transaction that has no block.
            if !self.is_skipping {
                self.run_own(&Owner::Cleanup, b"ROLLBACK");
            }
            self.send_for(Owner::Cleanup, &request::sync());
        } else if self.block != Block::Idle {
            self.send_for(Owner::Cleanup, &request::query(b"ROLLBACK"));
        } else {
            self.standing = Standing::Clean;
        }
    }
}
