//! What a loop reported, against the rows in the table.

use pgretry::Outcome;
use serde::Serialize;

/// Each payment is counted in exactly one field.
#[derive(Debug, Default, PartialEq, Eq, Serialize)]
pub(super) struct Audit {
    pub(super) paid_once: u64,
    /// Or more often, and whatever was reported.
    pub(super) paid_twice: u64,
    pub(super) reported_paid_but_missing: u64,
    pub(super) reported_failed_but_paid: u64,
    pub(super) failed: u64,
    pub(super) unknown: u64,
}

impl Audit {
    /// Takes each payment's reported outcome and its number of rows.
    pub(super) fn of(payments: impl IntoIterator<Item = (Outcome, u8)>) -> Self {
        let mut audit = Self::default();
        for payment in payments {
            *match payment {
                (_, 2..) => &mut audit.paid_twice,
                (Outcome::Committed, 1) => &mut audit.paid_once,
                (Outcome::Committed, 0) => &mut audit.reported_paid_but_missing,
                (Outcome::NotCommitted, 1) => &mut audit.reported_failed_but_paid,
                (Outcome::NotCommitted, 0) => &mut audit.failed,
                (Outcome::Unknown, _) => &mut audit.unknown,
            } += 1;
        }
        audit
    }

    pub(super) fn wrong(&self) -> u64 {
        self.paid_twice + self.reported_paid_but_missing + self.reported_failed_but_paid
    }
}

#[cfg(test)]
mod tests {
    use pgretry::Outcome::{Committed, NotCommitted, Unknown};

    use super::Audit;

    #[test]
    fn a_report_is_wrong_when_the_rows_contradict_it() {
        for (reported, wrong_by_rows) in
            [(Committed, [1, 0, 1, 1]), (NotCommitted, [0, 1, 1, 1]), (Unknown, [0, 0, 1, 1])]
        {
            let wrong = [0, 1, 2, 255].map(|rows| Audit::of([(reported, rows)]).wrong());
            assert_eq!(wrong, wrong_by_rows, "{reported}");
        }
    }
}
