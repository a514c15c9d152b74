//! Asking about tickets in the background, until each has an answer or has expired.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::{BoxFuture, Either, select};
use pgretry_core::settling::{Pace, PollSchedule, QUESTIONS_AT_ONCE};
use pgretry_core::{Finding, WhyUnknown};
use tokio::sync::{Semaphore, SemaphorePermit, watch};
use tokio::time::{Instant, sleep};
use tracing::Span;

use crate::plumbing::{lock, spawn};
use crate::telemetry::Telemetry;
use crate::ticket::Ticket;

const STOPPED: Finding = Finding::Unknown(WhyUnknown::Stopped);

/// One for a cluster, so that its limits hold over all of a proxy's databases.
pub struct Settler {
    telemetry: Arc<Telemetry>,
    capacity: usize,
    /// `None` once it has been stopped.
    held: Mutex<Option<HashMap<Ticket, Held>>>,
    /// Falls only once a ticket's answer has been reported.
    unreported: watch::Sender<usize>,
    questions: Semaphore,
    pace: Mutex<Pace>,
    origin: Instant,
}

/// A ticket, and how to ask about it.
pub(crate) struct PendingTicket {
    pub ticket: Ticket,
    /// Of the call that left it.
    pub name: &'static str,
    pub request_id: Option<String>,
    /// Where its answer is logged.
    pub(crate) span: Span,
    pub(crate) wait_first: Duration,
    /// Until it expires, if it ever does.
    pub time_left: Option<Duration>,
    pub ask: Question,
}

type Question = Box<dyn Fn() -> BoxFuture<'static, Finding> + Send + Sync>;

struct Held {
    name: &'static str,
    request_id: Option<String>,
    span: Span,
    final_finding: watch::Sender<Option<Finding>>,
}

/// Where the final finding about a ticket arrives.
pub struct AwaitedFinding(watch::Receiver<Option<Finding>>);

impl AwaitedFinding {
    pub async fn final_finding(mut self) -> Finding {
        self.0.wait_for(Option::is_some).await.ok().and_then(|finding| *finding).unwrap_or(STOPPED)
    }
}

impl Settler {
    pub(super) fn new(telemetry: Arc<Telemetry>, capacity: usize) -> Self {
        Self {
            telemetry,
            capacity,
            held: Mutex::new(Some(HashMap::new())),
            unreported: watch::Sender::new(0),
            questions: Semaphore::new(QUESTIONS_AT_ONCE),
            pace: Mutex::default(),
            origin: Instant::now(),
        }
    }

    pub(crate) fn is_on(&self) -> bool {
        self.capacity > 0
    }

    /// Whatever becomes of the ticket is reported once, also if there is no room for it.
    pub(crate) fn take(self: &Arc<Self>, pending: PendingTicket) -> AwaitedFinding {
        let PendingTicket { ticket, name, request_id, span, wait_first, time_left, ask } = pending;
        let (final_finding, receiver) = watch::channel(None);
        let new = Held { name, request_id, span, final_finding };
        let mut held = lock(&self.held);
        if let Some(known) = held.as_ref().and_then(|held| held.get(&ticket)) {
            return AwaitedFinding(known.final_finding.subscribe());
        }
        let Some(room) = held.as_mut().filter(|held| held.len() < self.capacity) else {
            let why = if held.is_some() { WhyUnknown::TooMany } else { WhyUnknown::Stopped };
            drop(held);
            self.report(&ticket, &new, Finding::Unknown(why));
            return AwaitedFinding(receiver);
        };
        room.insert(ticket.clone(), new);
        self.unreported.send_modify(|count| *count += 1);
        drop(held);
        self.telemetry.tickets_held(1);

        let schedule = PollSchedule::new(time_left, self.origin.elapsed());
        let settler = self.clone();
        let stopped = AwaitedFinding(receiver.clone());
        let closing = Closing { settler: self.clone(), ticket, finding: STOPPED };
        spawn(async move {
            let polling = pin!(settler.poll_witness(wait_first, schedule, ask));
            let stopped = pin!(stopped.final_finding());
            // It keeps its place, so that slow listeners cannot pile up.
            if let Either::Right(((finding, _place), _)) = select(stopped, polling).await {
                closing.with(finding);
            }
        });
        AwaitedFinding(receiver)
    }

    async fn poll_witness(
        &self,
        mut pause: Duration,
        mut schedule: PollSchedule,
        ask: Question,
    ) -> (Finding, Option<SemaphorePermit<'_>>) {
        loop {
            sleep(pause).await;
            let place = self.questions.acquire().await.ok();
            let wait = lock(&self.pace).book(self.origin.elapsed());
            sleep(wait).await;
            let finding = ask().await;
            let now = self.origin.elapsed();
            lock(&self.pace).record(finding, now);
            match schedule.record(finding, now) {
                ControlFlow::Continue(next) => pause = next,
                ControlFlow::Break(final_finding) => return (final_finding, place),
            }
        }
    }

    pub fn holds(&self, ticket: &Ticket) -> bool {
        lock(&self.held).as_ref().is_some_and(|held| held.contains_key(ticket))
    }

    pub async fn until_empty(&self) {
        drop(self.unreported.subscribe().wait_for(|count| *count == 0).await);
    }

    /// Reports each ticket that is still held before it returns, and takes no more.
    pub fn stop(&self) {
        let held = lock(&self.held).take();
        for (ticket, held) in held.iter().flatten() {
            self.release(ticket, held, STOPPED);
        }
    }

    fn release(&self, ticket: &Ticket, held: &Held, finding: Finding) {
        self.telemetry.tickets_held(-1);
        self.report(ticket, held, finding);
        self.unreported.send_modify(|count| *count -= 1);
    }

    fn report(&self, ticket: &Ticket, held: &Held, finding: Finding) {
        let _entered = held.span.enter();
        self.telemetry.settled(held.name, held.request_id.as_deref(), ticket, finding);
        held.final_finding.send_replace(Some(finding));
    }
}

/// Reports a ticket when its task ends, even if that is because its runtime has.
struct Closing {
    settler: Arc<Settler>,
    ticket: Ticket,
    finding: Finding,
}

impl Closing {
    fn with(mut self, finding: Finding) {
        self.finding = finding;
    }
}

impl Drop for Closing {
    fn drop(&mut self) {
        let held = lock(&self.settler.held).as_mut().and_then(|held| held.remove(&self.ticket));
        if let Some(held) = held {
            self.settler.release(&self.ticket, &held, self.finding);
        }
    }
}

/// Stops the settler when it is dropped. The tasks of the tickets and the watch keep all else alive.
pub struct SettlerOwner(pub Arc<Settler>);

impl Drop for SettlerOwner {
    fn drop(&mut self) {
        self.0.stop();
        self.0.telemetry.retire();
    }
}
