//! How a whole call failed.

use std::error::Error as StdError;
use std::sync::Arc;
use std::time::Duration;

use pgretry_core::Outcome;

use super::fault::Fault;
use super::kind::FailureKind;
use crate::ticket::Ticket;

/// The contents of the library's `Failure`.
#[derive(Clone)]
pub struct Details {
    pub kind: FailureKind,
    pub outcome: Outcome,
    pub attempts: u32,
    pub last: Option<Arc<Fault>>,
    pub rule: Option<String>,
    pub ticket: Option<Ticket>,
    pub retry_after: Option<Duration>,
    pub work_error: Option<Arc<dyn Viewed>>,
}

/// The closure's error, whatever its type.
pub trait Viewed: Send + Sync {
    fn error(&self) -> &(dyn StdError + 'static);
}

impl Details {
    /// A failure that is decided outside the retry loop.
    pub fn of(fault: Fault, outcome: Outcome) -> Self {
        Self {
            kind: fault.blame.as_ref().map_or(FailureKind::Rejected, |(kind, _)| *kind),
            outcome,
            attempts: 0,
            last: Some(Arc::new(fault)),
            rule: None,
            ticket: None,
            retry_after: None,
            work_error: None,
        }
    }

    /// Whether the caller gets its own error back.
    pub fn is_the_works_own(&self) -> bool {
        self.is_from_work()
            && self.kind == FailureKind::Rejected
            && self.outcome == Outcome::NotCommitted
    }

    pub fn is_from_work(&self) -> bool {
        self.last.as_ref().is_some_and(|fault| fault.from_work)
    }
}
