//! After a failure: carrying out what the core's `Call` says.

use std::time::Duration;

use pgretry_core::sqlstate::ADMIN_SHUTDOWN;
use pgretry_core::{Answer, Attempt, AttemptFailure, Cause, Ending, Outcome, Phase, Step};

use super::host::{Event, Need, Server};
use super::link::{Link, Standing};
use super::reason::Reason;
use super::stand::{Stand, Trouble};
use super::state::{Doing, Next, Recovery, Route, Session, with_breaker};
use super::verdict::Why;
use super::work::{Cover, Stage, Work};
use crate::protocol::frame::{Frame, Piece};
use crate::protocol::request::Request;

impl Session<'_> {
    /// The connection has broken, or must be given up.
    pub(super) fn lose(&mut self, trouble: Trouble) {
        let was_in_step = self.link.standing == Standing::InStep;
        let is_awaited = self.work.end.is_some()
            || self.work.is_after_error
            || self.outbox.is_comparing()
            || self.link.expected.iter().any(|expected| expected.foreseen.is_none());
        if was_in_step && is_awaited {
            self.take_stand(trouble.clone());
            self.drop_link();
            return self.report(&trouble, false);
        }
        let foreseen = std::mem::take(&mut self.link.expected);
        self.drop_link();
        if was_in_step {
            self.recovered();
            self.link.expected = foreseen;
        }
        let is_retried =
            self.policy.judge(trouble.cause(), self.server.engine).class().is_retried();
        match (&trouble, self.recovery.as_ref().map(|recovery| recovery.doing)) {
            (_, Some(Doing::Restoring)) => self.report(&trouble, false),
            (Trouble::Server(_, frame), None) if !is_retried => self.close(Some(frame)),
            _ => {
                let is_waiting = self.recovery.is_some() || self.next.awaits_catalog;
                match &mut self.recovery {
                    _ if !trouble.has_code(ADMIN_SHUTDOWN) => {}
                    // An operator may end a session between two attempts too.
                    Some(recovery) if !recovery.is_unsettled => {
                        recovery.stand.trouble = trouble.clone();
                    }
                    _ if is_waiting => {}
                    _ => self.need = Some(Need::CheckPostmaster),
                }
                self.last_loss = trouble;
            }
        }
    }

    /// Answers [`Need::CheckPostmaster`]. A session that was killed while idle ends at once.
    pub fn postmaster_started(&mut self, started: Option<&str>) {
        if let Trouble::Server(_, frame) = &self.last_loss
            && self.was_killed(&self.last_loss, self.server.node, started)
            && self.recovery.is_none()
        {
            self.close(Some(&frame.clone()));
        }
    }

    /// A shutdown gives the same code, but then no login reaches the same postmaster.
    fn was_killed(&self, trouble: &Trouble, node: usize, started: Option<&str>) -> bool {
        trouble.has_code(ADMIN_SHUTDOWN)
            && started.is_some()
            && (node, started) == (self.server.node, self.server.started.as_deref())
    }

    /// The attempt has met an error, which the server is still acting on.
    pub(super) fn fail(&mut self, trouble: Trouble) {
        let verdict = self.policy.judge(trouble.cause(), self.server.engine);
        let is_spent = verdict.spends_connection() && verdict.class().is_retried();
        if is_spent && !verdict.is_stale_statement() && !self.is_pinned() {
            return self.lose(trouble);
        }
        self.take_stand(trouble.clone());
        self.link.follow_error();
        self.leave_step();
        self.report(&trouble, false);
    }

    /// A write was refused, which may mean that another node has taken over.
    pub(super) fn doubt_node(&mut self, trouble: Trouble) {
        self.take_stand(trouble);
        self.link.follow_error();
        self.leave_step();
        self.ask(Doing::CheckingNode, Need::CheckNode);
    }

    /// Answers [`Need::CheckNode`].
    pub fn node_checked(&mut self, accepts_writes: bool) {
        match (self.is_doing(Doing::CheckingNode), accepts_writes) {
            (false, _) => {}
            (true, true) => self.give_up(Why::Stopped),
            (true, false) => {
                self.drop_link();
                self.report(&Trouble::NodeReadOnly, false);
            }
        }
    }

    /// A request has come that needs the connection that was lost. `next` has not been taken.
    pub(super) fn wake(&mut self, next: Option<&Frame>) {
        let trouble = std::mem::replace(&mut self.last_loss, Trouble::Lost);
        self.take_stand_at(next, trouble.clone());
        self.drop_link();
        self.report(&trouble, true);
    }

    pub(super) fn take_stand_at(&mut self, next: Option<&Frame>, trouble: Trouble) {
        self.take_stand(trouble);
        let next = next.filter(|_| !self.outbox.is_comparing());
        if let (Some(next), Some(Recovery { stand, .. })) = (next, &mut self.recovery) {
            stand.answered += 1;
            stand.gets_ready = matches!(next.tag(), b'Q' | b'S' | b'F');
        }
    }

    /// While a replay compares, the client still stands where an earlier attempt left it.
    pub(super) fn take_stand(&mut self, trouble: Trouble) {
        self.is_cancelled |= self.next.is_cancelled;
        (self.need, self.next, self.long_reply) = (None, Next::default(), Route::Dropped);
        if self.outbox.is_comparing() {
            // An operator may end a replay too.
            if let Some(recovery) = &mut self.recovery
                && trouble.has_code(ADMIN_SHUTDOWN)
            {
                recovery.stand.trouble = trouble;
            }
            return;
        }
        let given = (self.outbox.take_held(), self.restorable.clone(), self.log.taken());
        let stand = Stand::new(trouble, given, &self.link, &self.work);
        match &mut self.recovery {
            Some(recovery) => recovery.stand = stand,
            None => self.recovery = Some(Recovery::new(self.new_call(), stand)),
        }
    }

    pub(super) fn drop_link(&mut self) {
        (self.link, self.time_limit) = (Link::new(Standing::Lost), None);
    }

    /// Lets the server finish and roll back what it has, with nobody listening.
    pub(super) fn leave_step(&mut self) {
        if matches!(self.link.standing, Standing::InStep | Standing::Restoring) {
            (self.link.standing, self.link.has) = (Standing::Draining, self.restorable.clone());
            self.long_reply = Route::Dropped;
            self.limit_time(self.policy.limits().step_timeout);
        }
    }

    fn report(&mut self, trouble: &Trouble, was_idle: bool) {
        if self.client_is_gone && !self.has_server() {
            return self.close(None);
        }
        let (stage, is_exposed) = (self.stage(), self.work.exposed.is_some());
        let commits = self.work.end.as_ref().is_some_and(|end| end.commits);
        let rolls_back = !commits && stage.is_some_and(|stage| stage != Stage::Body);
        if stage == Some(Stage::Done) || (rolls_back && !is_exposed) {
            return self.succeed();
        }
        if self.work.is_after_error && !self.outbox.is_comparing() && self.work.savepoints == 0 {
            return self.give_up(Why::Stopped);
        }
        let phase = match stage {
            Some(Stage::Sent(Cover::Witness | Cover::Nothing)) => Phase::Commit,
            _ if is_exposed => Phase::Commit,
            _ => Phase::Work,
        };
        let verdict = self.policy.judge(trouble.cause(), self.server.engine);
        let is_in_doubt = verdict.at_commit() == pgretry_core::AtCommit::InDoubt;
        let is_witnessed = stage == Some(Stage::Sent(Cover::Witness)) && !is_exposed;
        let may_have_written =
            stage == Some(Stage::Sent(Cover::ReadOnly)) && is_in_doubt && self.work.sum.may_write();
        self.transaction.is_read_in_doubt |= may_have_written;
        if verdict.spends_connection() && !was_idle {
            self.transaction.crashes.lost_a_run();
        }
        let Some(recovery) = &mut self.recovery else { return };
        recovery.is_unsettled = phase == Phase::Commit && is_in_doubt;
        recovery.no_node = None;
        let setback = AttemptFailure::new(&verdict, phase).witnessed(is_witnessed);
        self.set_back(setback.spares_breaker(was_idle), trouble.cause(), phase);
    }

    fn set_back(&mut self, setback: AttemptFailure, cause: Cause<'_>, phase: Phase) {
        let Some(Recovery { call, doing, .. }) = &mut self.recovery else { return };
        self.host.note(Event::Failed { cause, phase, attempt: call.attempts() });
        with_breaker(self.host, |now, breaker| call.failed(setback, now, breaker));
        *doing = Doing::Deciding;
    }

    pub(super) fn is_doing(&self, doing: Doing) -> bool {
        self.recovery.as_ref().is_some_and(|recovery| recovery.doing == doing)
    }

    pub(super) fn start_doing(&mut self, doing: Doing) {
        self.recovery.iter_mut().for_each(|recovery| recovery.doing = doing);
    }

    fn ask(&mut self, doing: Doing, need: Need) {
        self.start_doing(doing);
        self.need = Some(need);
    }

    /// Takes the recovery's next step. Returns whether there was one.
    pub(super) fn recover(&mut self) -> bool {
        let Some(recovery) = &self.recovery else { return false };
        let now = self.host.now();
        match recovery.doing {
            Doing::Deciding => {}
            Doing::SleepingUntil(until) if now >= until => {}
            // A session that is pinned, or was killed, must learn of that at once.
            Doing::AwaitingTurn(_) if !self.has_server() => {
                self.turn_taken();
                return true;
            }
            _ => return false,
        }
        let objection = self.objection().filter(|_| !recovery.is_unsettled);
        let (has_server, window_closes) = (self.has_server(), recovery.call.window_closes());
        let Some(Recovery { call, .. }) = &mut self.recovery else { return false };
        match (objection, with_breaker(self.host, |now, breaker| call.next(now, breaker))) {
            (_, Some(Step::Finish(Ending::Committed))) => self.succeed(),
            (_, Some(Step::Finish(Ending::Failed { outcome: Outcome::NotCommitted, .. }))) => {
                self.give_up(Why::Stopped);
            }
            (_, Some(Step::Finish(_)) | None) => self.give_up(Why::Unsettled),
            (Some(why), _) => self.give_up(why),
            (_, Some(Step::Sleep(pause))) => {
                self.start_doing(Doing::SleepingUntil(now.saturating_add(pause)));
            }
            (_, Some(Step::Resolve { limit })) => {
                let probed = self.transaction.probed.clone();
                self.ask(Doing::Settling, Need::Settle { probed, limit });
            }
            (_, Some(Step::Attempt(attempt @ Attempt { conflicts: 1.., probe: false, .. })))
                if has_server =>
            {
                // Half of what is left stays for the replay.
                let patience = window_closes.saturating_sub(now) / 2;
                let turn = Need::Turn { conflicts: attempt.conflicts, patience };
                self.ask(Doing::AwaitingTurn(attempt), turn);
            }
            (_, Some(Step::Attempt(attempt))) => self.replay(attempt, now),
        }
        true
    }

    /// Whether a [`Need::Turn`] is still wanted.
    pub fn awaits_turn(&self) -> bool {
        matches!(self.recovery, Some(Recovery { doing: Doing::AwaitingTurn(_), .. }))
    }

    /// Answers [`Need::Turn`].
    pub fn turn_taken(&mut self) {
        let Some(Recovery { doing: Doing::AwaitingTurn(attempt), .. }) = self.recovery else {
            return;
        };
        match self.objection() {
            Some(why) => self.give_up(why),
            None => self.replay(attempt, self.host.now()),
        }
    }

    /// What rules out another attempt, whatever the policy allows.
    fn objection(&self) -> Option<Why> {
        if self.is_cancelled {
            return Some(Why::Cancelled);
        }
        if self.client_is_gone {
            return Some(Why::Stopped);
        }
        let lacks_state = self.is_pinned() && self.link.standing == Standing::Lost;
        let is_torn = self.work.tore_reply && self.outbox.is_inside_message;
        let reason = lacks_state.then_some(Reason::Pinned).or(is_torn.then_some(Reason::TooLarge));
        reason.or(self.why_no_replay()).map(Why::Forbidden)
    }

    fn replay(&mut self, attempt: Attempt, now: Duration) {
        self.host.note(Event::Retrying { attempt: attempt.number });
        self.restart_replay();
        if let Some(recovery) = &mut self.recovery {
            recovery.catch_up_by = attempt.lock_timeout.map(|limit| now.saturating_add(limit));
        }
        if self.link.standing == Standing::Lost {
            self.ask(Doing::Connecting, Need::Connect { probe: attempt.probe });
        }
    }

    pub(super) fn restart_replay(&mut self) {
        self.log.rewind();
        self.outbox.rewind();
        self.transaction.keys.rewind(self.outbox.length());
        self.work = Work::at(self.transaction.opening);
        self.next.inquiry = None;
        self.restorable = self.transaction.start.clone();
        if let Ok(Some(Piece::Start(first))) = self.log.peek()
            && let Ok(Request::Query(_) | Request::Parse { name: [], .. }) = Request::read(&first)
        {
            self.restorable.unnamed = None;
        }
        self.start_doing(Doing::Restoring);
    }

    /// Answers [`Need::Settle`]. `ticket` is what the client is given if the outcome stays unknown.
    pub fn settled(&mut self, answer: Answer, ticket: Option<String>) {
        let Some(recovery) = self.recovery.as_mut().filter(|r| r.doing == Doing::Settling) else {
            return;
        };
        recovery.call.answered(answer, self.host.now());
        recovery.is_unsettled = answer != Answer::Final(Outcome::NotCommitted);
        (recovery.ticket, recovery.doing) = (ticket, Doing::Deciding);
    }

    /// Answers [`Need::Connect`].
    pub fn connected(&mut self, mut server: Server) {
        let was_killed = self.recovery.as_ref().is_some_and(|recovery| {
            self.was_killed(&recovery.stand.trouble, server.node, server.started.as_deref())
        });
        let Some(recovery) = self.recovery.as_mut().filter(|r| r.doing == Doing::Connecting) else {
            return;
        };
        let crashes = &mut self.transaction.crashes;
        let crashes_server = crashes.are_possible()
            && crashes.rule_out_another_run(server.node, server.recovery.as_deref());
        (recovery.doing, recovery.no_node) = (Doing::Restoring, None);
        self.outbox
            .parameters
            .log_in(std::mem::take(&mut server.parameters), server.accepts_writes);
        self.server_changes += u32::from(!server.has_run_since(&self.server));
        (self.link, self.server) = (Link::new(Standing::Clean), server);
        self.last_loss = Trouble::Lost;
        if was_killed {
            self.give_up(Why::Killed);
        } else if crashes_server {
            self.give_up(Why::Crashes);
        }
    }

    /// Answers [`Need::Connect`]. `why` is for the client, if no later attempt does better.
    pub fn not_connected(&mut self, cause: Cause<'_>, why: String) {
        let Some(recovery) = self.recovery.as_mut().filter(|r| r.doing == Doing::Connecting) else {
            return;
        };
        recovery.no_node = Some(why);
        self.set_back(AttemptFailure::of_shared_login(self.policy, cause), cause, Phase::Connect);
    }
}
