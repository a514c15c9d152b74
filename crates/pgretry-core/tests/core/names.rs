//! The names that logs, metrics and JSON carry. They may never change.

use pgretry_core::*;

use crate::support::{judge, secs};

#[test]
fn outcomes_keep_their_names() {
    let all = [Outcome::NotCommitted, Outcome::Committed, Outcome::Unknown];
    assert_eq!(all.map(Outcome::as_str), ["not_committed", "committed", "unknown"]);
    assert_eq!(all.map(|outcome| outcome.to_string()), ["not committed", "committed", "unknown"]);
}

#[test]
fn classes_keep_their_names() {
    let all = [Class::Conflict, Class::Transient, Class::Permanent, Class::Unfamiliar];
    let names = ["conflict", "transient", "permanent", "unfamiliar"];
    assert_eq!(all.map(|class| class.to_string()), names);
}

#[test]
fn engines_keep_their_names() {
    let all = [Engine::Postgres, Engine::Yugabyte, Engine::Cockroach, Engine::Pgd];
    let names = ["postgresql", "yugabytedb", "cockroachdb", "pgd"];
    assert_eq!(all.map(|engine| engine.to_string()), names);
}

#[test]
fn phases_and_meanings_at_commit_keep_their_names() {
    let phases = [Phase::Connect, Phase::Work, Phase::Commit];
    assert_eq!(phases.map(Phase::as_str), ["connect", "work", "commit"]);
    let meanings = [AtCommit::RolledBack, AtCommit::InDoubt, AtCommit::Committed];
    assert_eq!(meanings.map(AtCommit::as_str), ["rolled_back", "in_doubt", "committed"]);
}

#[test]
fn breaker_states_keep_their_names() {
    let open = BreakerState::Open { retry_after: secs(1) };
    let all = [BreakerState::Closed, open, BreakerState::HalfOpen];
    assert_eq!(all.map(BreakerState::as_str), ["closed", "open", "half_open"]);
}

#[test]
fn rules_keep_their_ids() {
    let policy = Policy::default();
    for id in include_str!("fixtures/rule-ids.txt").lines() {
        assert!(policy.rules().any(|rule| rule.id() == id), "{id} is gone");
    }
}

#[test]
fn a_built_in_rule_takes_no_id_away_from_a_policy() {
    let busy = ServerError::new("55P03", "could not obtain lock");
    for id in Policy::default().rules().map(Rule::id) {
        let policy = Policy::builder().rule(CustomRule::new(id, "55P03", Class::Conflict));
        let policy = policy.build().unwrap();
        let verdict = judge(&policy, &busy);
        assert_eq!((verdict.rule().id(), verdict.class()), (id, Class::Conflict));
    }
}
