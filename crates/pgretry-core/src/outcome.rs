use std::fmt;

/// What became of a call's work. There will never be a fourth case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    /// The work was not applied, and no attempt can still apply it.
    NotCommitted,
    /// The work was applied.
    Committed,
    /// The work may or may not have been applied.
    Unknown,
}

impl Outcome {
    /// The name used in logs and JSON: `not_committed`, `committed` or `unknown`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NotCommitted => "not_committed",
            Self::Committed => "committed",
            Self::Unknown => "unknown",
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::NotCommitted => "not committed",
            other => other.as_str(),
        })
    }
}

/// What one question to a witness brought.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// The witness's final answer. [`Outcome::Unknown`] means that asking again will not help.
    Final(Outcome),
    /// The transaction is still running, or the witness could not be reached.
    Pending,
}
