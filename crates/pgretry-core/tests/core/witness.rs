//! What each reading of each witness proves.

use pgretry_core::Answer::{self, Final, Pending};
use pgretry_core::witness::{self, KeyReading, KeyRow, Lineage};
use pgretry_core::{Engine, Outcome};

use crate::support::secs;

const YES: Answer = Final(Outcome::Committed);
const NO: Answer = Final(Outcome::NotCommitted);
const UNKNOWN: Answer = Final(Outcome::Unknown);

#[test]
fn an_expired_token_can_prove_a_commit_but_not_its_absence() {
    assert_eq!([true, false].map(|committed| witness::ledger(committed, true).answer()), [YES, NO]);
    assert_eq!(
        [true, false].map(|committed| witness::ledger(committed, false).answer()),
        [YES, UNKNOWN]
    );
}

#[test]
fn a_transaction_id_is_believed_as_far_as_the_server_is_the_same() {
    let statuses = [Some("committed"), Some("aborted"), Some("in progress"), Some("other"), None];
    let answers = |lineage| statuses.map(|status| witness::xid(status, lineage).answer());
    assert_eq!(answers(Lineage::Unbroken), [YES, NO, Pending, UNKNOWN, UNKNOWN]);
    assert_eq!(answers(Lineage::Interrupted), [UNKNOWN, NO, NO, UNKNOWN, UNKNOWN]);
    assert_eq!(answers(Lineage::Foreign), [UNKNOWN; 5]);
}

#[test]
fn camo_allows_a_rerun_only_on_a_recent_abort_under_a_scope_that_cannot_degrade() {
    let statuses = ["committed", "aborted", "in progress", "unknown", ""];
    let answers =
        |degrades, age| statuses.map(|status| witness::camo(status, degrades, secs(age)).answer());
    assert_eq!(answers(false, 14 * 60 - 1), [YES, NO, Pending, UNKNOWN, UNKNOWN]);
    assert_eq!(answers(true, 30), [YES, UNKNOWN, Pending, UNKNOWN, UNKNOWN]);
    assert_eq!(answers(false, 14 * 60), [UNKNOWN; 5]);
}

#[test]
fn camo_is_asked_again_while_the_transaction_may_not_have_reached_the_node() {
    for degrades in [false, true] {
        let answers = [0, 29, 30].map(|age| witness::camo("unknown", degrades, secs(age)).answer());
        assert_eq!(answers, [Pending, Pending, UNKNOWN]);
    }
}

/// The answers for our row, another's with and without a result, two mismatches, and no row.
fn key_answers(engine: Engine, same_node: bool, age: u64) -> [Answer; 6] {
    let anothers = |mismatch, has_result| KeyRow::Anothers { mismatch, has_result };
    let reading = KeyReading { engine, same_node, age: secs(age), retention: secs(60) };
    [
        KeyRow::Ours,
        anothers(false, true),
        anothers(false, false),
        anothers(true, true),
        anothers(true, false),
        KeyRow::Absent,
    ]
    .map(|row| witness::key(row, reading))
}

#[test]
fn a_key_has_committed_whoever_stored_the_result_of_the_same_request() {
    assert_eq!(key_answers(Engine::Postgres, true, 59), [YES, YES, UNKNOWN, NO, NO, NO]);
}

#[test]
fn a_key_old_enough_to_be_pruned_can_prove_a_commit_but_not_its_absence() {
    let answers = key_answers(Engine::Postgres, true, 60);
    assert_eq!(answers, [YES, YES, UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN]);
}

#[test]
fn on_pgd_only_the_attempts_own_node_can_prove_that_a_key_is_free() {
    assert_eq!(key_answers(Engine::Pgd, true, 0), [YES, YES, UNKNOWN, NO, NO, NO]);
    assert_eq!(key_answers(Engine::Pgd, false, 0), [YES, YES, UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN]);
    assert_eq!(key_answers(Engine::Yugabyte, false, 0), [YES, YES, UNKNOWN, NO, NO, NO]);
}

#[test]
fn only_cockroachdb_can_lose_the_lock_on_a_key() {
    let engines = [Engine::Postgres, Engine::Yugabyte, Engine::Pgd, Engine::Cockroach];
    assert_eq!(engines.map(witness::key_may_miss), [false, false, false, true]);
}
