//! Noticing that the closure has left its transaction aborted, or ended it.

use pgretry_cluster::error::{FailureKind, Fault, FaultKind};
use pgretry_cluster::sql::TRANSACTION_ENDED;
use pgretry_core::sqlstate;

use super::{Driver, Tx};

/// Looks at the driver's count once the closure has returned or was interrupted. sqlx rolls the
/// whole transaction back when a nested `begin` fails or is dropped.
pub(super) struct Watched<'a, 'c, D: Driver> {
    pub(super) tx: &'a mut Tx<'c, D>,
    pub(super) ended_early: &'a mut bool,
}

impl<D: Driver> Drop for Watched<'_, '_, D> {
    fn drop(&mut self) {
        *self.ended_early |= D::sql(&mut self.tx.open).in_transaction() == Some(false);
    }
}

/// Reads what the guard's error says of the closure.
pub(super) fn read_guard(fault: Fault) -> Fault {
    match fault.sqlstate() {
        Some(sqlstate::IN_FAILED_SQL_TRANSACTION) => fault.seen_as(FaultKind::Refused).blaming(
            FailureKind::AbortedTransaction,
            "the closure returned Ok after a statement had failed, so nothing was committed; \
             pass the error on, or recover through a savepoint",
        ),
        _ if found_no_transaction(&fault) => ended_early(fault),
        _ => fault,
    }
}

pub(super) fn found_no_transaction(fault: &Fault) -> bool {
    fault.has_code(sqlstate::NO_ACTIVE_SQL_TRANSACTION)
        || (fault.has_code(sqlstate::INVALID_TEXT_REPRESENTATION)
            && fault.mentions(TRANSACTION_ENDED))
}

pub(super) fn ended_early(fault: Fault) -> Fault {
    fault.seen_as(FaultKind::Application).blaming(
        FailureKind::TransactionEnded,
        "the transaction ended inside the closure, by its own COMMIT or ROLLBACK, or because a \
         nested transaction could not begin",
    )
}

pub(super) fn nested_left_open() -> Fault {
    let why = "the closure left a nested transaction unfinished, so nothing was committed";
    Fault::refused(FailureKind::AbortedTransaction, why)
}
