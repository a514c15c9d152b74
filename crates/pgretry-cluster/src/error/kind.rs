//! Why a call failed, or a setting was refused.

use std::error::Error as StdError;
use std::fmt;

/// Why a call ended in a `Failure`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FailureKind {
    /// The error can be retried, but the attempts or the retry window ran out.
    Exhausted,
    /// The call's deadline passed.
    DeadlineExceeded,
    /// The circuit breaker is open. See `Failure::retry_after`.
    BreakerOpen,
    /// The server is up, but every pooled connection stayed in use.
    PoolBusy,
    /// The connection, BEGIN or COMMIT failed with an error that is not retried, such as a wrong
    /// password or a deferred constraint.
    Rejected,
    /// An attempt may have committed, and no witness could tell, or not before the deadline.
    InDoubt,
    /// The closure ignored a statement's error and returned `Ok`, or left a nested transaction
    /// open, so nothing could commit.
    AbortedTransaction,
    /// The transaction ended inside the closure: it sent COMMIT or ROLLBACK, or a nested
    /// transaction of sqlx or SeaORM could not begin.
    TransactionEnded,
    /// A write was called inside another call's closure, which could repeat it.
    Nested,
    /// pgretry's own SQL failed, or its settings cannot work here. The message names the remedy.
    Setup,
    /// PGD's CAMO partner is not connected, or not ready.
    PartnerNotReady,
    /// The idempotency key was used with another fingerprint.
    KeyMismatch,
    /// Another call is still running with this idempotency key.
    KeyInProgress,
    /// The idempotency key or its scope is empty, too long, or holds a NUL.
    InvalidKey,
    /// The closure's value is too large to store under its key, or cannot be stored as JSON.
    InvalidResult,
    /// The key's work committed, but its stored result does not decode as the type asked for.
    UnreadableResult,
}

impl FailureKind {
    /// The name used in logs, metrics and JSON: the variant's, in snake case.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Exhausted => "exhausted",
            Self::DeadlineExceeded => "deadline_exceeded",
            Self::BreakerOpen => "breaker_open",
            Self::PoolBusy => "pool_busy",
            Self::Rejected => "rejected",
            Self::InDoubt => "in_doubt",
            Self::AbortedTransaction => "aborted_transaction",
            Self::TransactionEnded => "transaction_ended",
            Self::Nested => "nested",
            Self::Setup => "setup",
            Self::PartnerNotReady => "partner_not_ready",
            Self::KeyMismatch => "key_mismatch",
            Self::KeyInProgress => "key_in_progress",
            Self::InvalidKey => "invalid_key",
            Self::InvalidResult => "invalid_result",
            Self::UnreadableResult => "unreadable_result",
        }
    }
}

/// Settings that make no sense. The message names the setting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError(pub(crate) String);

impl ConfigError {
    #[doc(hidden)]
    pub fn new(message: String) -> Self {
        Self(message)
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl StdError for ConfigError {}
