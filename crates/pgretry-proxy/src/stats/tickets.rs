//! What the settler has found, kept for clients that ask later.

use std::collections::VecDeque;
use std::sync::Mutex;

use pgretry_cluster::plumbing::lock;
use pgretry_cluster::telemetry::Event;
use pgretry_cluster::ticket::Ticket;
use pgretry_core::settling::MAX_TICKETS;
use pgretry_core::{Outcome, WhyUnknown};

/// Where one of the proxy's tickets stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TicketStatus {
    /// The settler is still asking.
    Asking,
    /// Its final outcome, with the reason if that is unknown.
    Ended(Outcome, Option<WhyUnknown>),
}

/// How many tickets have ended in each way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settled {
    /// The work was applied.
    pub committed: u64,
    /// It was not.
    pub not_committed: u64,
    /// There was no answer.
    pub unknown: u64,
}

#[derive(Default)]
pub(crate) struct Tickets {
    pub(crate) settled: Mutex<Settled>,
    /// The oldest first.
    latest: Mutex<VecDeque<(Ticket, TicketStatus)>>,
}

impl Tickets {
    pub(crate) fn on_event(&self, event: Event<'_>) {
        if let Event::Settled { ticket, outcome, why_unknown, .. } = event {
            self.record(ticket, outcome, why_unknown);
        }
    }

    fn record(&self, ticket: &Ticket, outcome: Outcome, why_unknown: Option<WhyUnknown>) {
        let settled = &mut *lock(&self.settled);
        *match outcome {
            Outcome::Committed => &mut settled.committed,
            Outcome::NotCommitted => &mut settled.not_committed,
            Outcome::Unknown => &mut settled.unknown,
        } += 1;
        let mut latest = lock(&self.latest);
        if latest.len() == MAX_TICKETS {
            latest.pop_front();
        }
        latest.push_back((ticket.clone(), TicketStatus::Ended(outcome, why_unknown)));
    }

    pub(crate) fn find(&self, ticket: &Ticket) -> Option<TicketStatus> {
        lock(&self.latest).iter().rev().find(|(other, _)| other == ticket).map(|(_, ended)| *ended)
    }
}

#[cfg(test)]
mod tests {
    use pgretry_cluster::witness::xid;

    use super::*;

    #[test]
    fn the_oldest_answer_makes_room_and_stays_counted() {
        let tickets = Tickets::default();
        let nth = |id: u64| xid::read_ticket(&format!("{id} 1 1 1")).unwrap();
        let outcome = Outcome::Committed;
        let why_unknown = None;

        for ticket in &Vec::from_iter((0..=MAX_TICKETS as u64).map(nth)) {
            tickets.record(ticket, outcome, why_unknown);
        }

        let found = [0, 1].map(|n| tickets.find(&nth(n)));
        assert_eq!(found, [None, Some(TicketStatus::Ended(outcome, why_unknown))]);
        assert_eq!(lock(&tickets.settled).committed, MAX_TICKETS as u64 + 1);
    }
}
