//! Answering the client in the server's place.

use pgretry_core::sqlstate::{
    CONNECTION_FAILURE, PROTOCOL_VIOLATION, QUERY_CANCELED, SERIALIZATION_FAILURE,
    TRANSACTION_RESOLUTION_UNKNOWN,
};
use pgretry_sql::Effects;

use super::host::Event;
use super::link::Standing;
use super::reason::Reason;
use super::stand::{Stand, Trouble};
use super::state::{Fate, Next, Recovery, Session, with_breaker};
use crate::protocol::frame::Frame;
use crate::protocol::reply::{self, Block, Severity};

/// Why a failure cannot be hidden.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Why {
    /// The policy allows no further attempt.
    Stopped,
    Unsettled,
    Forbidden(Reason),
    Differs,
    MayWrite,
    Cancelled,
    Killed,
    Crashes,
}

impl Why {
    fn clause(self) -> &'static str {
        match self {
            Self::Stopped => "the attempts have run out",
            Self::Unsettled => "no witness could tell",
            Self::Forbidden(reason) => reason.cause(),
            Self::Differs => "a replay got other results",
            Self::MayWrite => "it seemed only to read, but may write",
            Self::Cancelled => "it was cancelled",
            Self::Killed => "an operator ended the session",
            Self::Crashes => "the server crashed again and again while it ran",
        }
    }
}

impl Session<'_> {
    /// The transaction has ended as the client asked, though the server's reply is lost.
    pub(super) fn succeed(&mut self) {
        let Some(Recovery { mut call, stand, .. }) = self.recovery.take() else { return };
        with_breaker(self.host, |now, breaker| call.abandon(now, breaker));
        self.host.note(Event::Hidden);
        let fate = match &self.work.end {
            _ if self.work.exposed.is_some() => Fate::Unknown,
            Some(end) if end.commits => Fate::Committed,
            _ => Fate::RolledBack,
        };
        let (last, block) = stand.success.clone().unwrap_or_default();
        if block == Block::Open {
            // The chained transaction cannot be restored, which the next request finds out.
            self.drop_link();
        }
        self.answer_for_server(stand, &last, (block, fate));
    }

    pub(super) fn give_up(&mut self, why: Why) {
        let Some(mut recovery) = self.recovery.take() else { return };
        let is_answering = matches!(why, Why::Differs | Why::MayWrite | Why::Stopped);
        with_breaker(self.host, |now, breaker| match is_answering {
            true => recovery.call.committed(now, breaker),
            false => recovery.call.abandon(now, breaker),
        });
        let is_unknown = match why {
            Why::Unsettled => true,
            // Without a proxy too, this leaves the outcome open.
            Why::Killed => false,
            _ => self.transaction.is_read_in_doubt,
        };
        let detail = (why == Why::Differs).then(|| self.blame_keys()).flatten();
        let error = self.error_for(why, is_unknown, &recovery, detail.as_deref());
        let (stand, told) = (recovery.stand, reply::read_error(&error));
        let verdict = self.policy.judge(stand.trouble.cause(), self.server.engine);
        if !stand.has_error && (is_unknown || verdict.class().is_retried()) {
            self.host.note(Event::Shown { sqlstate: told.sqlstate() });
        }
        if told.is_fatal() || self.outbox.is_inside_message {
            self.outbox.take_held();
            return self.close(Some(&error));
        }
        if is_unknown && stand.alters_session {
            self.pin(Effects::PINS);
        }
        let fate = if self.work.exposed.is_some() { Fate::Unknown } else { Fate::RolledBack };
        let last = if stand.has_error { &[] } else { error.bytes() };
        let block = stand.block_after_error;
        let is_servers = matches!(&stand.trouble, Trouble::Server(_, frame) if *frame == error);
        let is_own = !is_servers && !stand.has_error && told.sqlstate() != QUERY_CANCELED;
        self.is_skipping = !stand.gets_ready;
        self.answer_for_server(stand, last, (block, fate));
        self.transaction.own_error = (is_own && block == Block::Failed).then_some(error);
    }

    fn error_for(
        &self,
        why: Why,
        is_unknown: bool,
        recovery: &Recovery<'_>,
        detail: Option<&str>,
    ) -> Frame {
        let lacks_state = self.is_pinned() && self.link.standing == Standing::Lost;
        let stand = &recovery.stand;
        let is_retried = |trouble: &Trouble| {
            self.policy.judge(trouble.cause(), self.server.engine).class().is_retried()
        };
        match (&stand.trouble, &recovery.no_node) {
            _ if is_unknown => {
                let clause = self.work.exposed.map_or(why.clause(), Reason::cause);
                let message = format!("it is not known whether the work committed: {clause}");
                let detail = recovery.ticket.as_ref().map(|ticket| {
                    format!("`pgretry resolve` can settle it later. Ticket: {ticket}")
                });
                let code = TRANSACTION_RESOLUTION_UNKNOWN;
                reply::own_error(Severity::Error, code, &message, detail.as_deref())
            }
            _ if why == Why::Cancelled => cancelled(),
            (_, Some(why)) => lost(&format!("no node could be reached ({why})")),
            (trouble @ Trouble::Server(server, frame), _)
                if !server.is_fatal() || why == Why::Killed || !is_retried(trouble) =>
            {
                frame.clone()
            }
            _ if lacks_state && stand.success.is_none() => self.pinned_error(),
            (trouble, _) => {
                let what = match trouble {
                    Trouble::WitnessRefused => "the server refused the commit's marker",
                    _ => "the connection to the server was lost",
                };
                let clause = why.clause();
                let message = format!("{what}, and {clause}; the transaction did not commit");
                reply::own_error(Severity::Error, SERIALIZATION_FAILURE, &message, detail)
            }
        }
    }

    fn answer_for_server(&mut self, stand: Stand, last: &[u8], (block, fate): (Block, Fate)) {
        (self.need, self.next) = (None, Next::default());
        self.leave_step();
        self.outbox.take_held();
        self.outbox.pass(&stand.replies);
        self.outbox.pass(last);
        self.log.skip_to(stand.answered);
        self.restorable = stand.session;
        self.start_transaction(block, fate);
        if stand.gets_ready {
            self.outbox.give_ready(block.ready_for_query());
            self.outbox.clear();
        }
    }

    /// What ends a session that cannot go on with another connection.
    pub(super) fn pinned_error(&self) -> Frame {
        match &self.nonsense {
            Some(what) => {
                let message = format!("the server sent {what}");
                reply::own_error(Severity::Fatal, PROTOCOL_VIOLATION, &message, None)
            }
            None => lost(Reason::Pinned.cause()),
        }
    }

    pub(super) fn close_as_lost(&mut self, why: &str) {
        self.close(Some(&lost(why)));
    }
}

pub(super) fn cancelled() -> Frame {
    let message = "canceling statement due to user request";
    reply::own_error(Severity::Error, QUERY_CANCELED, message, None)
}

fn lost(why: &str) -> Frame {
    let message = format!("the connection to the server was lost, and {why}");
    reply::own_error(Severity::Fatal, CONNECTION_FAILURE, &message, None)
}
