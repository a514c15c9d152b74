//! Where the client stood when an attempt failed, and so how it can be answered.

use pgretry_core::{Cause, ServerError};
use pgretry_sql::Effects;

use super::link::Link;
use super::restorable::Restorable;
use super::work::{Form, Stage, Work};
use crate::protocol::frame::Frame;
use crate::protocol::reply::{self, Block};

/// Why an attempt failed.
#[derive(Clone, Debug)]
pub(super) enum Trouble {
    /// The error, and its message as the client would get it.
    Server(Box<ServerError>, Frame),
    Lost,
    TimedOut,
    NodeReadOnly,
    WitnessRefused,
}

impl Trouble {
    pub(super) fn server(error: ServerError, frame: &Frame) -> Self {
        let frame = if frame.is_whole() { frame.detached() } else { reply::write_error(&error) };
        Self::Server(Box::new(error), frame)
    }

    pub(super) fn cause(&self) -> Cause<'_> {
        match self {
            Self::Server(error, _) => Cause::Server(error),
            Self::Lost => Cause::ConnectionLost,
            Self::TimedOut => Cause::TimedOut,
            Self::NodeReadOnly => Cause::NodeReadOnly,
            Self::WitnessRefused => Cause::LedgerChanged,
        }
    }

    pub(super) fn has_code(&self, code: &str) -> bool {
        matches!(self, Self::Server(error, _) if error.sqlstate() == code)
    }
}

pub(super) struct Stand {
    pub(super) trouble: Trouble,
    /// What the client gets first, whatever the answer.
    pub(super) replies: Vec<u8>,
    /// Its session once it has those.
    pub(super) session: Restorable,
    /// How many of the transaction's requests had been forwarded.
    pub(super) sent: usize,
    /// How many the answer is for. It is one more if that request found the connection lost.
    pub(super) answered: usize,
    /// The answer ends with ReadyForQuery. Otherwise the client's Sync is still to come.
    pub(super) gets_ready: bool,
    /// The client has an error already.
    pub(super) has_error: bool,
    pub(super) block_after_error: Block,
    /// A commit would have changed the session.
    pub(super) alters_session: bool,
    /// The rest of the answer if the transaction's end has succeeded.
    pub(super) success: Option<(Vec<u8>, Block)>,
}

impl Stand {
    pub(super) fn new(
        trouble: Trouble,
        (mut replies, mut session, sent): (Vec<u8>, Restorable, usize),
        link: &Link,
        work: &Work,
    ) -> Self {
        let clients = link.expected.iter().filter(|e| e.is_clients() && e.tag != b'H');
        for (expected, reply) in clients.clone().map_while(|e| Some((e, e.foreseen?))) {
            replies.extend_from_slice(reply);
            expected.changes.iter().for_each(|(_, change)| session.apply(change));
        }
        let end = work.end.as_ref();
        let success = end.filter(|end| end.stage != Stage::Body).map(|end| {
            let tag = if end.commits { "COMMIT" } else { "ROLLBACK" };
            let last = match end.form {
                _ if end.stage == Stage::Done => None,
                Form::Query(_) | Form::Execute(..) => Some(reply::command_complete(tag)),
                Form::Wrapped | Form::Implicit => end.withheld.clone(),
            };
            (last.map_or(Vec::new(), |last| last.bytes().to_vec()), end.block_after())
        });
        let is_over = success.is_some() || end.is_some_and(|end| matches!(end.form, Form::Wrapped));
        Self {
            trouble,
            replies,
            session,
            sent,
            answered: sent,
            gets_ready: clients.clone().any(|expected| expected.gets_ready())
                || end.is_some_and(|end| !matches!(end.form, Form::Execute(_, false))),
            has_error: work.is_after_error,
            block_after_error: if is_over { Block::Idle } else { work.block.after_error() },
            alters_session: work.sum.effects.intersects(Effects::SETS | Effects::ANY_PIN),
            success,
        }
    }
}
