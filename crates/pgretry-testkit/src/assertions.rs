//! Assertions on failures and their texts.

use std::fmt::Debug;

use pgretry::{Error, Failure, FailureKind, Outcome};

/// Checks how a call failed.
#[track_caller]
pub fn failed<T: Debug, E>(
    result: Result<T, Error<E>>,
    kind: FailureKind,
    outcome: Outcome,
) -> Failure {
    let error = result.unwrap_err();
    let failure = error.failure().unwrap_or_else(|| panic!("the closure's own error: {error}"));
    assert_eq!((failure.kind(), failure.outcome()), (kind, outcome), "{failure:?}");
    failure.clone()
}

#[track_caller]
pub fn mentions(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{text:?} lacks {part:?}");
}
