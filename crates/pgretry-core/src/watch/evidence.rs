//! What servers say of themselves, and what is known of a connection.

use std::time::Duration;

/// One run of one PostgreSQL server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The system identifier, which a primary shares with its standbys.
    pub system: i64,
    /// When its postmaster started, in microseconds by its own clock.
    pub started: i64,
    /// Each promotion starts a later one. `None` on a standby.
    pub timeline: Option<u32>,
}

impl Identity {
    /// Whether both are the same postmaster, which may have been promoted in between.
    pub fn is_same_run(&self, other: &Self) -> bool {
        (self.system, self.started) == (other.system, other.started)
    }

    pub(super) fn succeeds(&self, other: &Self) -> bool {
        self.system == other.system && other.timeline.is_some() && self.timeline > other.timeline
    }
}

/// A node's answer to one look.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sighting {
    /// It is in recovery.
    pub is_standby: bool,
    /// For the role that asked.
    pub accepts_writes: bool,
    /// `None` on an engine without timelines, and for a role that may not ask.
    pub identity: Option<Identity>,
}

/// A connection, as far as it is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    /// The node whose address it was made to.
    pub node: usize,
    /// A time by which it was open.
    pub opened: Duration,
    /// Its server and process id. A pool hides them, and a pooler may change them.
    pub backend: Option<(Identity, u32)>,
}

/// The backends of one role in one database.
#[derive(Clone, Debug)]
pub struct Activity {
    /// Whose they are.
    pub server: Identity,
    /// The server read them no earlier than this.
    pub asked: Duration,
    /// And no later than this.
    pub answered: Duration,
    /// All but the one that asked.
    pub backends: Vec<Backend>,
}

/// A row of `pg_stat_activity`.
#[derive(Clone, Copy, Debug)]
pub struct Backend {
    /// Its process id.
    pub pid: u32,
    /// What it does.
    pub state: BackendState,
    /// How long it has been in that state, or in its statement if it runs one.
    pub state_age: Duration,
    /// How long its transaction has been open.
    pub transaction_age: Option<Duration>,
}

/// What a backend does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendState {
    /// It waits for its client's next request.
    Idle,
    /// It runs a statement.
    Active,
    /// It has committed, and waits for a standby.
    AwaitingStandby,
    /// The server does not say.
    Hidden,
}

/// Why work leaves its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    /// Another server has taken its server's place.
    Replaced,
    /// Its node has answered nobody for too long.
    NodeSilent,
    /// The server has no backend that could be its own.
    BackendGone,
    /// Its backend waits for a request, and it waits for a reply.
    LinkSilent,
}

impl Departure {
    /// For logs and errors.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Replaced => "another server has taken over",
            Self::NodeSilent => "the node has answered nobody",
            Self::BackendGone => "the connection's backend is gone",
            Self::LinkSilent => "the connection is silent, and its backend is idle",
        }
    }
}
