//! What a policy may change in the rule table, and what it may not.

use pgretry_core::*;

use crate::handling::*;
use crate::support::judge;

fn with_rule(rule: CustomRule) -> Result<Policy, String> {
    Policy::builder().rule(rule).build().map_err(|error| error.to_string())
}

#[test]
fn a_rule_or_a_new_class_retries_a_permanent_error() {
    let added = with_rule(CustomRule::new("busy", "55p03", Class::Conflict)).unwrap();
    let changed = Policy::builder().reclassify("lock_not_available", Class::Conflict);
    for policy in [added, changed.build().unwrap()] {
        let busy = ServerError::new("55P03", "could not obtain lock on row");
        assert_handled(&judge(&policy, &busy), CONFLICT);
        assert_handled(&judge(&policy, &ServerError::new("55006", "in use")), PERMANENT);
    }
}

#[test]
fn a_new_class_can_turn_retries_off() {
    let policy = Policy::builder().reclassify("deadlock", Class::Permanent).build().unwrap();
    assert_handled(&judge(&policy, &ServerError::new("40P01", "deadlock detected")), PERMANENT);
}

#[test]
fn rules_are_tried_in_order_before_the_built_in_ones() {
    let policy = Policy::builder()
        .rule(CustomRule::new("order_number", "23505", Class::Conflict).message("Unique*ORDER_NO"))
        .rule(CustomRule::new("constraints", "23", Class::Permanent))
        .build()
        .unwrap();
    let id = |error| judge(&policy, &error).rule().id();
    assert_eq!(id(ServerError::new("23505", "violates unique \"order_no\"")), "order_number");
    assert_eq!(id(ServerError::new("23505", "violates unique \"email\"")), "constraints");
    let echoed = ServerError::new("23505", "duplicate").with_detail(Some("unique order_no"));
    assert_eq!(id(echoed), "constraints");
    let listed: Vec<_> = policy.rules().take(2).map(Rule::id).collect();
    assert_eq!(listed, ["order_number", "constraints"]);
}

#[test]
fn a_rule_cannot_remove_doubt() {
    for error in [
        ServerError::new("57014", "canceling statement"),
        ServerError::new("08006", "connection failure"),
        ServerError::new("40001", "Transaction expired"),
        ServerError::new("XX000", "some new internal fault"),
        ServerError::new("ZZ123", "raised by an extension"),
        ServerError::new("23505", "duplicate key").with_fatal(true),
    ] {
        let rule = CustomRule::new("mine", error.sqlstate(), Class::Conflict);
        let policy = with_rule(rule.message(error.message())).unwrap();
        assert_handled(&judge(&policy, &error), CONFLICT_IN_DOUBT);
    }
}

#[test]
fn a_new_class_cannot_remove_doubt() {
    let policy = Policy::builder().reclassify("admin_shutdown", Class::Conflict).build().unwrap();
    let verdict = judge(&policy, &ServerError::new("57P01", "terminating connection"));
    assert_handled(&verdict, CONFLICT_IN_DOUBT);
    assert!(verdict.spends_connection());
}

#[test]
fn a_rule_is_listed_with_the_doubt_of_its_code() {
    for (code, at_commit, spent) in [
        ("55P03", AtCommit::RolledBack, false),
        ("23", AtCommit::RolledBack, false),
        ("57014", AtCommit::InDoubt, false),
        ("08", AtCommit::InDoubt, true),
        ("ZZ123", AtCommit::InDoubt, false),
    ] {
        let policy = with_rule(CustomRule::new("mine", code, Class::Conflict)).unwrap();
        let rule = policy.rules().next().unwrap();
        assert_eq!((rule.at_commit(), rule.spends_connection()), (at_commit, spent), "{code}");
    }
}

#[test]
fn a_rule_that_would_retry_all_of_xx000_is_refused() {
    for class in [Class::Conflict, Class::Transient] {
        for code in ["XX000", "xx000", "XX"] {
            let rule = CustomRule::new("all", code, class);
            let vague = ["", "*", "********", "        ", "error", "aborted"];
            let narrowed = vague.map(|message| rule.clone().message(message));
            for rule in narrowed.into_iter().chain([rule]) {
                assert!(with_rule(rule).unwrap_err().contains("would retry every XX000"));
            }
        }
    }
}

#[test]
fn a_narrow_rule_for_xx000_and_one_that_retries_nothing_are_accepted() {
    let narrow = with_rule(CustomRule::new("mine", "XX000", Class::Transient).message("shard map"));
    let narrow = narrow.unwrap();
    assert_handled(&judge(&narrow, &ServerError::new("XX000", "stale shard map")), TRANSIENT);
    assert_handled(&judge(&narrow, &ServerError::new("XX000", "bad page")), UNFAMILIAR);
    let quiet = with_rule(CustomRule::new("mine", "XX000", Class::Permanent)).unwrap();
    assert_handled(&judge(&quiet, &ServerError::new("XX000", "bad page")), PERMANENT_IN_DOUBT);
}

#[test]
fn unfamiliar_errors_cannot_be_made_retryable_even_in_two_steps() {
    let quiet = Policy::builder().reclassify("internal_error", Class::Permanent);
    assert!(quiet.clone().build().is_ok());
    for builder in [Policy::builder(), quiet] {
        let error = builder.reclassify("internal_error", Class::Transient).build().unwrap_err();
        assert!(error.to_string().contains("cannot be retried as a whole"), "{error}");
    }
}

#[test]
fn the_last_class_given_to_a_rule_holds() {
    let twice = Policy::builder()
        .reclassify("deadlock", Class::Unfamiliar)
        .reclassify("deadlock", Class::Conflict);
    assert_handled(&judge(&twice.build().unwrap(), &ServerError::new("40P01", "")), CONFLICT);
}

#[test]
fn only_a_built_in_rule_about_a_servers_error_takes_a_new_class() {
    for id in ["deadlok", "connection_lost", "undocumented_code"] {
        let error = Policy::builder().reclassify(id, Class::Conflict).build().unwrap_err();
        assert!(error.to_string().starts_with(&format!("reclassify: \"{id}\" is not")), "{error}");
    }
}

#[test]
fn a_blank_message_is_refused_because_it_would_widen_the_rule_to_its_whole_code() {
    let rule =
        |message| with_rule(CustomRule::new("mine", "23505", Class::Conflict).message(message));
    for blank in ["", " ", "*", "* *\t"] {
        let why = "rule: mine: the message is blank; leave it out to match every 23505";
        assert_eq!(rule(blank).unwrap_err(), why, "{blank:?}");
    }
    assert!(rule("* _ *").is_ok());
}

#[test]
fn a_malformed_rule_is_refused_with_the_reason() {
    let rule = |id: &str, code| with_rule(CustomRule::new(id, code, Class::Conflict));
    assert!(rule(&"a_1B".repeat(16), "55P03").is_ok());
    for id in ["", "two words", "naïve", "a\nb", &"a".repeat(65)] {
        assert!(rule(id, "55P03").unwrap_err().contains("1 to 64 ASCII letters"), "{id}");
    }
    for code in ["", "*", "5", "55P", "55P033", "55 03", "é"] {
        assert!(rule("mine", code).unwrap_err().contains("neither a SQLSTATE"), "{code}");
    }
    let mine = CustomRule::new("mine", "55P03", Class::Conflict);
    let twice = Policy::builder().rule(mine.clone()).rule(mine).build();
    assert!(twice.unwrap_err().to_string().contains("is taken"));
}
