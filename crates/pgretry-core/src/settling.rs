//! When the settler asks about the tickets that calls have left behind, and when it stops.

use std::ops::ControlFlow;
use std::time::Duration;

use crate::finding::{Finding, WhyUnknown};
use crate::outcome::Answer;

/// How many tickets are held, unless the user says otherwise. At full [`Pace`] they are all asked
/// about in a third of a ledger ticket's life.
pub const MAX_TICKETS: usize = 10_000;
/// How many questions may be under way. Each has a connection.
pub const QUESTIONS_AT_ONCE: usize = 4;
/// A question fences its commit, so one that is still on its way gets this long to arrive.
pub const HEAD_START: Duration = Duration::from_secs(2);

const GAP: Duration = Duration::from_millis(20);
const GAP_IN_AN_OUTAGE: Duration = Duration::from_millis(250);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = Duration::from_secs(5);
/// How long a ticket that names no expiry is asked about.
const MAX_WAIT: Duration = Duration::from_secs(60 * 60);

/// Spaces out the questions about all of one cluster's tickets.
#[derive(Debug, Default)]
pub struct Pace {
    next: Duration,
}

impl Pace {
    /// Books a question, and says how long it must wait.
    pub fn book(&mut self, now: Duration) -> Duration {
        let start = self.next.max(now);
        self.next = start.saturating_add(GAP);
        start - now
    }

    /// A server that is down, or is just coming back, is asked less often.
    pub fn record(&mut self, finding: Finding, now: Duration) {
        if finding == Finding::Unknown(WhyUnknown::Unreachable) {
            self.next = self.next.max(now).saturating_add(GAP_IN_AN_OUTAGE);
        }
    }
}

/// When to ask about one ticket. Even one that has expired is asked about once, since a commit can
/// still be found.
#[derive(Debug)]
pub struct PollSchedule {
    ends: Duration,
    expires: bool,
    pause: Duration,
}

impl PollSchedule {
    /// `time_left` is until the ticket expires, if it ever does.
    pub fn new(time_left: Option<Duration>, now: Duration) -> Self {
        let ends = now.saturating_add(time_left.unwrap_or(MAX_WAIT));
        Self { ends, expires: time_left.is_some(), pause: FIRST_PAUSE }
    }

    /// The final finding about the ticket, or else the pause before the next question.
    pub fn record(&mut self, finding: Finding, now: Duration) -> ControlFlow<Finding, Duration> {
        let left = self.ends.saturating_sub(now);
        match finding.answer() {
            Answer::Pending if !left.is_zero() => {
                // Questions come closer towards the end, after which a fence proves nothing.
                let pause = self.pause.min(left / 2).max(FIRST_PAUSE);
                self.pause = MAX_PAUSE.min(self.pause * 2);
                ControlFlow::Continue(pause)
            }
            Answer::Pending if self.expires => {
                ControlFlow::Break(Finding::Unknown(WhyUnknown::Expired))
            }
            _ => ControlFlow::Break(finding),
        }
    }
}
