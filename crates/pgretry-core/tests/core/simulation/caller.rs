//! Does for one real `Call` what a driver does: carries out its steps and reports back.

use std::time::Duration;

use pgretry_core::witness::{self, KeyReading, KeyRow, Lineage};
use pgretry_core::*;

use super::audit::Violation;
use super::messages::{Error, Reading, Reply, Request, Ticket};
use super::scenario::{Bug, Verb, Witness, same_request};
use super::world::{Event, LATEST, Route, World};
use crate::support::ms;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Activity {
    Sleeping,
    Attempting(Phase),
    Asking,
    Finished,
}

pub(super) struct Caller<'s> {
    call: Call<'s>,
    route: Route,
    /// The caller whose work this is: itself, unless it settles another's ticket.
    work: usize,
    verb: Verb,
    activity: Activity,
    attempt_ends: Duration,
    ticket: Option<Ticket>,
}

impl<'s> Caller<'s> {
    /// Adds a caller to the world, and returns its number.
    pub(super) fn start(world: &mut World<'s>, after: Duration) -> usize {
        let verb = world.scenario.verb(&mut world.random);
        world.tally.count("calls");
        Self::join(world, after, verb, None)
    }

    fn join(
        world: &mut World<'s>,
        after: Duration,
        verb: Verb,
        settles: Option<(usize, Ticket)>,
    ) -> usize {
        let (work, ticket) = settles.unzip();
        let (start, seed) = (world.now + after, world.random.u64(..));
        let new_call = if settles.is_some() { Call::settling } else { Call::new };
        let call = new_call(world.policy, Plan::new(verb.effect()), start, seed);
        let caller = world.audit.enrol(verb, work, start);
        let route = Route { caller, wait: 0 };
        world.schedule(after, Event::Wake(route));
        let (work, activity) = (work.unwrap_or(caller), Activity::Sleeping);
        world.arrivals.push(Self {
            call,
            route,
            work,
            verb,
            activity,
            attempt_ends: start,
            ticket,
        });
        caller
    }

    pub(super) fn awaits(&self, route: Route) -> bool {
        route.wait == self.route.wait
    }

    pub(super) fn step(&mut self, world: &mut World<'s>) -> Result<(), Violation> {
        let breaker = world.breaker.state(world.now);
        let step = self.call.next(world.now, &mut world.breaker);
        if world.traced {
            println!("{:16}caller {} ({:?}): {step:?}", "", self.route.caller, self.verb);
        }
        world.audit.step(self.route.caller, step, breaker, world.now, &world.server)?;
        self.route.wait += 1;
        match step {
            Step::Attempt(attempt) => self.attempt(attempt, world),
            Step::Sleep(pause) => {
                self.activity = Activity::Sleeping;
                world.schedule(pause, Event::Wake(self.route));
            }
            Step::Resolve { limit } => {
                self.activity = Activity::Asking;
                let limit = limit.min(world.policy.limits().step_timeout);
                self.send(Request::Ask(self.ticket()), limit, world);
            }
            Step::Finish(ending) => self.finish(ending, world),
        }
        Ok(())
    }

    pub(super) fn cancel(&mut self, world: &mut World<'s>) -> Result<(), Violation> {
        if self.activity == Activity::Finished {
            return Ok(());
        }
        world.tally.count("calls dropped");
        self.call.abandon(world.now, &mut world.breaker);
        self.step(world)
    }

    fn attempt(&mut self, attempt: Attempt, world: &mut World<'s>) {
        world.tally.count(if attempt.probe { "probes" } else { "other attempts" });
        self.attempt_ends = attempt.limit.map_or(Duration::MAX, |limit| world.now + limit);
        self.ticket = None;
        let (work, verb) = (self.work, self.verb);
        if !world.server.is_up(world.now) || world.chance(0.02) {
            self.activity = Activity::Attempting(Phase::Connect);
            let reply = if world.server.is_up(world.now) { Reply::PoolBusy } else { Reply::Reset };
            let wait = ms(5).min(self.attempt_ends - world.now);
            world.schedule(wait, Event::Reply(self.route, reply));
        } else if matches!(verb, Verb::Statement | Verb::Read) {
            self.go_on(Phase::Commit, Request::Autocommit { work, verb }, world);
        } else {
            self.go_on(Phase::Work, Request::Begin { work, verb }, world);
        }
    }

    fn go_on(&mut self, phase: Phase, request: Request, world: &mut World<'s>) {
        self.activity = Activity::Attempting(phase);
        let Limits { commit_timeout, step_timeout, .. } = world.policy.limits();
        let limit = if phase == Phase::Commit { commit_timeout } else { step_timeout };
        self.send(request, limit.min(self.attempt_ends - world.now), world);
    }

    fn send(&mut self, request: Request, limit: Duration, world: &mut World<'s>) {
        self.route.wait += 1;
        world.schedule(limit, Event::Reply(self.route, Reply::TimedOut));
        world.transmit(self.route, Event::Arrive(self.route, request));
    }

    pub(super) fn receive(&mut self, reply: Reply, world: &mut World<'s>) -> Result<(), Violation> {
        match (self.activity, reply) {
            (Activity::Asking, Reply::Reading(reading)) => {
                if let Reading::Key { stored_by, .. } = reading {
                    world.audit.saw_key(self.route.caller, stored_by);
                }
                let answer = self.interpret(reading, world);
                world.tally.count(match answer {
                    Answer::Final(Outcome::Committed) => "answers: committed",
                    Answer::Final(Outcome::NotCommitted) => "answers: not committed",
                    Answer::Final(Outcome::Unknown) => "answers: unknown",
                    Answer::Pending => "answers: in progress",
                });
                self.call.answered(answer, world.now);
            }
            (Activity::Asking, _) => self.call.answered(Answer::Pending, world.now),
            (_, Reply::Begun(ticket)) => {
                world.audit.saw_key(self.route.caller, None);
                self.ticket = Some(ticket);
                self.go_on(Phase::Work, Request::Work(ticket), world);
                return Ok(());
            }
            (_, Reply::Worked) => {
                let ticket = Ticket { commit_sent: world.now, ..self.ticket() };
                self.ticket = Some(ticket);
                self.go_on(Phase::Commit, Request::Commit(ticket), world);
                return Ok(());
            }
            (_, Reply::Committed) => self.call.committed(world.now, &mut world.breaker),
            (_, Reply::Error(Error(code, message, fatal))) => {
                self.fail(Cause::Server(&ServerError::new(code, message).with_fatal(fatal)), world);
            }
            (_, Reply::TokenExpired) => self.fail(Cause::TokenExpired, world),
            (_, Reply::KeyMismatch) => {
                world.tally.count("keys sent with another request");
                world.audit.saw_key(self.route.caller, None);
                self.fail(Cause::Refused, world);
            }
            (_, Reply::Reset) => self.fail(Cause::ConnectionLost, world),
            (_, Reply::TimedOut) => self.fail(Cause::TimedOut, world),
            (_, Reply::PoolBusy) => self.fail(Cause::Queued, world),
            (_, Reply::Reading(_)) => unreachable!("no question was put"),
        }
        self.step(world)
    }

    fn fail(&mut self, cause: Cause<'_>, world: &mut World<'s>) {
        let Activity::Attempting(phase) = self.activity else { unreachable!("no attempt") };
        let verdict = world.policy.judge(cause, world.scenario.engine);
        world.audit.failed(self.route.caller, verdict.class());
        let keyed = self.verb == Verb::Keyed;
        let may_miss = witness::key_may_miss(world.scenario.engine)
            && world.scenario.bug != Some(Bug::IgnoredLostLock);
        let failed_attempt = AttemptFailure::new(&verdict, phase)
            .witnessed(keyed || self.gives_tickets(world))
            .witness_may_miss(keyed && may_miss)
            // The only refusal is a mismatch, which shows that this request has not committed.
            .held_key(keyed && (self.ticket.is_some() || cause == Cause::Refused));
        self.call.failed(failed_attempt, world.now, &mut world.breaker);
    }

    fn interpret(&self, reading: Reading, world: &World<'s>) -> Answer {
        let (ticket, has) = (self.ticket(), |bug| world.scenario.bug == Some(bug));
        let answer = match reading {
            Reading::Ledger { committed, fresh } => {
                witness::ledger(committed, fresh || has(Bug::NoExpiry)).answer()
            }
            Reading::Xid { status, epoch, system } => {
                let lineage = if system != ticket.system && !has(Bug::NoSystemId) {
                    Lineage::Foreign
                } else if epoch != ticket.epoch && !has(Bug::NoEpoch) {
                    Lineage::Interrupted
                } else {
                    Lineage::Unbroken
                };
                witness::xid(status, lineage).answer()
            }
            Reading::Camo(status) => {
                let may_degrade = world.scenario.witness == Witness::Camo { may_degrade: true };
                let age = world.now - ticket.commit_sent;
                witness::camo(status, may_degrade && !has(Bug::IgnoredDegradation), age).answer()
            }
            Reading::Key { stored_by, node } => {
                let row = match stored_by {
                    Some(writer) if writer == self.work => KeyRow::Ours,
                    Some(writer) if !has(Bug::IgnoredOthersResult) => KeyRow::Anothers {
                        mismatch: !same_request(writer, self.work) && !has(Bug::IgnoredFingerprint),
                        has_result: true,
                    },
                    _ => KeyRow::Absent,
                };
                let age = world.now - ticket.commit_sent;
                let reading = KeyReading {
                    engine: world.scenario.engine,
                    same_node: node == ticket.node || has(Bug::IgnoredKeyNode),
                    age: if has(Bug::IgnoredKeyAge) { Duration::ZERO } else { age },
                    retention: world.policy.limits().key_retention,
                };
                witness::key(row, reading)
            }
        };
        match answer {
            Answer::Pending if has(Bug::RerunInProgress) => Answer::Final(Outcome::NotCommitted),
            _ => answer,
        }
    }

    fn finish(&mut self, ending: Ending, world: &mut World<'s>) {
        let commit_was_sent = self.activity != Activity::Attempting(Phase::Work);
        self.activity = Activity::Finished;
        if self.work != self.route.caller {
            return world.tally.count("tickets settled later");
        }
        let Ending::Failed { stop, outcome } = ending else {
            return world.tally.count("endings: Ok");
        };
        world.tally.count(match outcome {
            Outcome::Committed => "endings: error, committed",
            Outcome::NotCommitted => "endings: error, not committed",
            Outcome::Unknown => "endings: error, unknown",
        });
        world.tally.count(match stop {
            Stop::AttemptsExhausted => "stops: attempts",
            Stop::WindowClosed => "stops: window",
            Stop::DeadlineExceeded => "stops: deadline",
            Stop::BreakerOpen { .. } => "stops: breaker",
            _ => "stops: other",
        });
        if outcome == Outcome::Unknown
            && commit_was_sent
            && self.gives_tickets(world)
            && let Some(ticket) = self.ticket
        {
            // Twice, so that one settlement meets the other's fence, before or after pruning.
            for _ in 0..2 {
                let after = world.up_to(LATEST);
                Self::join(world, after, self.verb, Some((self.work, ticket)));
            }
        }
    }

    fn gives_tickets(&self, world: &World<'s>) -> bool {
        self.verb == Verb::Transaction && world.scenario.witness != Witness::None
    }

    fn ticket(&self) -> Ticket {
        self.ticket.expect("the attempt has begun")
    }
}
