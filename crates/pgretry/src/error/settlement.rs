//! What came of asking about a ticket.

use pgretry_core::{Finding, Outcome, WhyUnknown};

use super::failure::Failure;

/// A ticket's outcome, and the reason if that is unknown.
///
/// ```
/// fn describe(settlement: &pgretry::Settlement) -> String {
///     match settlement.why_unknown() {
///         Some(why) => format!("unknown: {why}"),
///         None => settlement.outcome().to_string(),
///     }
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Settlement {
    pub(crate) finding: Finding,
    pub(crate) failure: Option<Failure>,
}

impl Settlement {
    /// What became of the work. After [`Outcome::NotCommitted`] it can no longer commit.
    pub fn outcome(&self) -> Outcome {
        self.finding.outcome()
    }

    /// The reason, exactly when the outcome is unknown.
    pub fn why_unknown(&self) -> Option<WhyUnknown> {
        self.finding.why_unknown()
    }

    /// After [`Db::inquire`](crate::Db::inquire), the error that
    /// [`Db::resolve`](crate::Db::resolve) would have returned.
    pub fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    pub(crate) fn into_result(self) -> Result<Outcome, Failure> {
        self.failure.map_or(Ok(self.finding.outcome()), Err)
    }
}
