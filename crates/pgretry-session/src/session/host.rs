//! What a session asks of the program that drives it.

use std::time::Duration;

use pgretry_core::{Breaker, Cause, Engine, Phase, ServerError};
use pgretry_sql::Effects;

use super::reason::Reason;
use crate::generated::refusal::KeyRefusal;
use crate::protocol::frame::Frame;

/// What sessions share. No method may wait.
pub trait Host: Sync {
    /// The time since the origin that the breaker counts from.
    fn now(&self) -> Duration;

    /// Lends the time and the cluster's breaker.
    fn with_breaker(&self, act: &mut dyn FnMut(Duration, &mut Breaker));

    /// What calling a routine of this name may do, or `None` if the catalog must be asked.
    fn routine(&self, name: &str) -> Option<Effects>;

    /// Takes room for replay logs from what the process has. Returns whether there was enough.
    fn reserve(&self, bytes: usize) -> bool;

    /// Gives such room back.
    fn release(&self, bytes: usize);

    /// Hears what happens, for logs and metrics.
    fn note(&self, event: Event<'_>);
}

/// A session's settings.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Whether transactions are replayed. Commits are settled either way.
    pub replay: bool,
    /// Whether an autocommit write gets a witness, for one more round trip.
    pub protect_autocommit: bool,
    /// Which generated values a replay keeps.
    pub keep: Keep,
    /// The most bytes of one transaction's requests that are recorded.
    pub log_limit: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self { replay: true, protect_autocommit: true, keep: Keep::Keys, log_limit: 4 << 20 }
    }
}

/// Which of the values that an INSERT has returned are supplied again when it is replayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    /// None.
    Nothing,
    /// Those from a sequence, an identity or a random UUID.
    Keys,
    /// Those, and the current time.
    KeysAndTimes,
}

/// A connection that has logged in.
#[derive(Clone, Debug, Default)]
pub struct Server {
    /// What it is.
    pub engine: Engine,
    /// Which node it is to.
    pub node: usize,
    /// It has said that it accepts writes.
    pub accepts_writes: bool,
    /// When its postmaster started, if it says.
    pub started: Option<String>,
    /// A text that changes whenever it recovers from a crash.
    pub recovery: Option<String>,
    /// It has answered the question for `recovery`, whose absence then means a clean start.
    pub tells_of_crashes: bool,
    /// The ParameterStatus messages of the login.
    pub parameters: Vec<Frame>,
}

impl Server {
    /// Whether this is surely the server of an earlier connection, with no crash or restart between.
    pub(super) fn has_run_since(&self, earlier: &Self) -> bool {
        self.engine == Engine::Postgres
            && self.started.is_some()
            && self.tells_of_crashes
            && earlier.tells_of_crashes
            && (self.node, &self.started, &self.recovery)
                == (earlier.node, &earlier.started, &earlier.recovery)
    }
}

/// Something to do for the session, which waits for the answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Need {
    /// Look these up, so that [`Host::routine`] knows them. Answer `routines_known`.
    Routines(Vec<String>),
    /// Say how to witness the commit that comes next. Answer `witness`.
    Witness(Terms),
    /// Ask the latest witness, once. Answer `settled`.
    Settle {
        /// What the witness's probe returned.
        probed: Option<String>,
        /// The most time that the question may take.
        limit: Duration,
    },
    /// Find out whether the connection's node still accepts writes. Answer `node_checked`.
    CheckNode,
    /// Find out when the postmaster on the lost connection's node started, if it takes a login.
    /// Answer `postmaster_started`. The session does not wait for this.
    CheckPostmaster,
    /// Wait until few enough others are replaying after a conflict. Answer `turn_taken`.
    Turn {
        /// How many conflicts this request has lost.
        conflicts: u32,
        /// The most time to wait.
        patience: Duration,
    },
    /// Log in to the node that accepts writes. Answer `connected` or `not_connected`.
    Connect {
        /// Whether this is the breaker's probe.
        probe: bool,
    },
}

/// What a witness must cope with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// The transaction cannot write a row.
    pub read_only: bool,
    /// SET SESSION AUTHORIZATION keeps it from going back to the role that logged in.
    pub is_another_user: bool,
    /// It may be in another role than the one that logged in.
    pub may_be_in_role: bool,
    /// It is a transaction block, and ends with a COMMIT.
    pub in_block: bool,
    /// How often the server has refused this transaction's marker or probe.
    pub refusals: u32,
}

/// How a commit is witnessed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CommitPlan {
    /// Not at all.
    None,
    /// By these statements, which travel with it.
    Marker(Vec<String>),
    /// By the value of this query, which is read before it is sent.
    Probe(String),
}

/// Something that has happened. It holds no SQL and no value of the client's.
#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// An attempt has failed.
    Failed {
        /// Why.
        cause: Cause<'a>,
        /// How far it had come.
        phase: Phase,
        /// Which one, from 1.
        attempt: u32,
    },
    /// Another attempt starts.
    Retrying {
        /// Which one, from 2.
        attempt: u32,
    },
    /// The client has got past a failure without seeing it.
    Hidden,
    /// The client is told of a failure.
    Shown {
        /// The code that it gets.
        sqlstate: &'a str,
    },
    /// Work goes on with less protection.
    Unprotected(Reason),
    /// A replayed statement supplies the keys that its client was shown.
    KeyKept,
    /// A replay has differed at a statement that shows generated keys.
    KeyNotKept {
        /// Why.
        refusal: KeyRefusal,
        /// The name of its table, if that is known.
        table: &'a str,
    },
    /// A transaction is over, whatever came of it.
    Ended {
        /// Whether it did more than prepare, describe or close a statement.
        ran_sql: bool,
        /// Whether the session would have ended with its connection.
        is_pinned: bool,
    },
    /// The server has refused a marker or probe.
    WitnessRefused(&'a ServerError),
}
