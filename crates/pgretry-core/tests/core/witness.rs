//! What each reading of each witness proves.

use pgretry_core::Answer::{self, Final, Pending};
use pgretry_core::Outcome;
use pgretry_core::witness::{self, Lineage};

use crate::support::secs;

const YES: Answer = Final(Outcome::Committed);
const NO: Answer = Final(Outcome::NotCommitted);
const UNKNOWN: Answer = Final(Outcome::Unknown);

#[test]
fn an_expired_token_can_prove_a_commit_but_not_its_absence() {
    assert_eq!([true, false].map(|committed| witness::ledger(committed, true)), [YES, NO]);
    assert_eq!([true, false].map(|committed| witness::ledger(committed, false)), [YES, UNKNOWN]);
}

#[test]
fn a_transaction_id_is_believed_as_far_as_the_server_is_the_same() {
    let statuses = [Some("committed"), Some("aborted"), Some("in progress"), Some("other"), None];
    let answers = |lineage| statuses.map(|status| witness::xid(status, lineage));
    assert_eq!(answers(Lineage::Unbroken), [YES, NO, Pending, UNKNOWN, UNKNOWN]);
    assert_eq!(answers(Lineage::Interrupted), [UNKNOWN, NO, NO, UNKNOWN, UNKNOWN]);
    assert_eq!(answers(Lineage::Foreign), [UNKNOWN; 5]);
}

#[test]
fn camo_allows_a_rerun_only_on_a_recent_abort_under_a_scope_that_cannot_degrade() {
    let statuses = ["committed", "aborted", "in progress", "unknown", ""];
    let answers = |degrades, age| statuses.map(|status| witness::camo(status, degrades, secs(age)));
    assert_eq!(answers(false, 14 * 60 - 1), [YES, NO, Pending, UNKNOWN, UNKNOWN]);
    assert_eq!(answers(true, 0), [YES, UNKNOWN, Pending, UNKNOWN, UNKNOWN]);
    assert_eq!(answers(false, 14 * 60), [UNKNOWN; 5]);
}
