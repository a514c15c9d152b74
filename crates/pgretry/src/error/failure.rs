//! What a failed call returns.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use pgretry_cluster::error::{Details, FailureKind, Fault, FaultKind, Viewed};
use pgretry_cluster::ticket::Ticket;
use pgretry_core::Outcome;

use super::as_error::View;

/// Why a call did not return its closure's value.
///
/// ```
/// use pgretry::{Error, Outcome};
///
/// fn describe(error: Error<std::io::Error>) -> String {
///     match error {
///         Error::Work { error, .. } => format!("declined: {error}"),
///         Error::Failure(failure) => match failure.outcome() {
///             Outcome::NotCommitted => "safe to send again".into(),
///             Outcome::Committed => "done, in spite of the error".into(),
///             Outcome::Unknown => format!("do not send again; settle {:?}", failure.ticket()),
///         },
///     }
/// }
/// ```
pub enum Error<E> {
    /// The closure's own error, such as a business error or a constraint violation. Nothing
    /// committed, and no rule calls for a retry.
    #[non_exhaustive]
    Work {
        /// What the closure returned.
        error: E,
        #[doc(hidden)]
        view: View<E>,
    },
    /// Anything else. Look at its [`outcome`](Failure::outcome) before you act.
    Failure(Failure),
}

impl<E> Error<E> {
    /// What became of the work.
    pub fn outcome(&self) -> Outcome {
        self.failure().map_or(Outcome::NotCommitted, Failure::outcome)
    }

    /// The [`Failure`], unless this is the closure's own error.
    pub fn failure(&self) -> Option<&Failure> {
        match self {
            Self::Work { .. } => None,
            Self::Failure(failure) => Some(failure),
        }
    }

    /// Turns both cases into the closure's error type: `.map_err(pgretry::Error::merge)`.
    ///
    /// [`Db::with_error`](crate::Db::with_error) has an example.
    pub fn merge(self) -> E
    where
        E: From<Failure>,
    {
        match self {
            Self::Work { error, .. } => error,
            Self::Failure(failure) => failure.into(),
        }
    }

    fn inner(&self) -> &(dyn StdError + 'static) {
        match self {
            Self::Work { error, view } => view.of(error),
            Self::Failure(failure) => failure,
        }
    }
}

impl<E> From<Failure> for Error<E> {
    fn from(failure: Failure) -> Self {
        Self::Failure(failure)
    }
}

impl<E> fmt::Debug for Error<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Work { .. } => f.debug_struct("Work").field("error", &self.inner()).finish(),
            Self::Failure(failure) => failure.fmt(f),
        }
    }
}

impl<E> fmt::Display for Error<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self.inner(), f)
    }
}

impl<E> StdError for Error<E> {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.inner().source()
    }
}

/// A call that pgretry could not complete. Its [`source`](StdError::source) is the last error.
///
/// It is not generic, so it fits in an application's error enum, and it is cheap to clone.
#[derive(Clone)]
pub struct Failure(Arc<Details>);

/// The closure's error, with the means to look into it.
pub(crate) struct ViewedError<E>(pub(crate) E, pub(crate) View<E>);

impl<E: Send + Sync> Viewed for ViewedError<E> {
    fn error(&self) -> &(dyn StdError + 'static) {
        self.1.of(&self.0)
    }
}

impl Failure {
    pub(crate) fn new(details: impl Into<Arc<Details>>) -> Self {
        Self(details.into())
    }

    /// A failure of no real call, with which to test your own handling of errors. It has made one
    /// attempt, and has no source. Any kind goes with any outcome.
    ///
    /// ```
    /// use std::time::Duration;
    /// use pgretry::{Failure, FailureKind, Outcome};
    ///
    /// let wait = Duration::from_secs(5);
    /// let failure = Failure::for_test(FailureKind::BreakerOpen, Outcome::NotCommitted).with_retry_after(wait);
    /// assert_eq!((failure.outcome(), failure.retry_after()), (Outcome::NotCommitted, Some(wait)));
    /// ```
    pub fn for_test(kind: FailureKind, outcome: Outcome) -> Self {
        let details = Details::of(Fault::new(FaultKind::Refused), outcome);
        Self::new(Details { kind, attempts: 1, last: None, ..details })
    }

    /// Sets the [`ticket`](Self::ticket) of a failure made [for a test](Self::for_test).
    ///
    /// ```
    /// use pgretry::{Failure, FailureKind, Outcome, Ticket};
    ///
    /// let ticket: Ticket = "pgr1.l.6f1c2a9e83d44b57a0c61e5f7d92b348.4102444800.0b7e4c115a2f4d839c60e81f3a7b5d24.511bff93".parse()?;
    /// let failure = Failure::for_test(FailureKind::InDoubt, Outcome::Unknown).with_ticket(ticket.clone());
    /// assert_eq!(failure.ticket(), Some(&ticket));
    /// # Ok::<_, pgretry::ParseTicketError>(())
    /// ```
    #[must_use]
    pub fn with_ticket(mut self, ticket: Ticket) -> Self {
        Arc::make_mut(&mut self.0).ticket = Some(ticket);
        self
    }

    /// Sets the [`retry_after`](Self::retry_after) of a failure made [for a test](Self::for_test),
    /// which has an example.
    #[must_use]
    pub fn with_retry_after(mut self, wait: Duration) -> Self {
        Arc::make_mut(&mut self.0).retry_after = Some(wait);
        self
    }

    /// Why the call ended. This says nothing about whether the work committed.
    pub fn kind(&self) -> FailureKind {
        self.0.kind
    }

    /// What became of the work. For a [keyed](crate::Db::keyed) call, what is known of its key.
    pub fn outcome(&self) -> Outcome {
        self.0.outcome
    }

    /// How many attempts were started.
    pub fn attempts(&self) -> u32 {
        self.0.attempts
    }

    /// The SQLSTATE of the last error, if the server sent one.
    pub fn sqlstate(&self) -> Option<&str> {
        self.0.last.as_ref()?.sqlstate()
    }

    /// The id of the [rule](crate::Rule) that judged the last error.
    pub fn rule(&self) -> Option<&str> {
        self.0.rule.as_deref()
    }

    /// What to store, and to give to [`Db::resolve`](crate::Db::resolve) later, if the outcome is
    /// unknown and a witness may still settle it.
    pub fn ticket(&self) -> Option<&Ticket> {
        self.0.ticket.as_ref()
    }

    /// If the breaker is open, how long until a call may be let through.
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.retry_after
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let blame = self.0.last.as_ref().and_then(|fault| fault.blame.as_ref());
        match blame.filter(|(kind, _)| *kind == self.kind()) {
            Some((_, why)) => f.write_str(why)?,
            None => f.write_str(sentence(self.kind()))?,
        }
        write!(f, " (outcome: {}", self.outcome())?;
        if self.attempts() > 1 {
            write!(f, "; {} attempts", self.attempts())?;
        }
        if let Some(rule) = self.rule().filter(|rule| *rule != "refused") {
            write!(f, "; rule {rule}")?;
        }
        if let Some(sqlstate) = self.sqlstate() {
            write!(f, "; SQLSTATE {}", sqlstate.escape_debug())?;
        }
        if let Some(retry_after) = self.retry_after() {
            write!(f, "; retry after {retry_after:.1?}")?;
        }
        if let Some(ticket) = self.ticket() {
            write!(f, "; ticket {ticket}")?;
        }
        f.write_str(")")
    }
}

/// The message of a failure that has none of its own. The other kinds always have one.
fn sentence(kind: FailureKind) -> &'static str {
    match kind {
        FailureKind::Exhausted => "the attempts ran out",
        FailureKind::DeadlineExceeded => "the deadline passed",
        FailureKind::BreakerOpen => "the circuit breaker is open",
        FailureKind::InDoubt => {
            "the work may have committed, and no witness could tell, or not in time"
        }
        FailureKind::Rejected => "the database failed the call with an error that is not retried",
        other => other.as_str(),
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failure")
            .field("kind", &self.kind())
            .field("outcome", &self.outcome())
            .field("message", &self.to_string())
            .field("source", &self.source())
            .finish()
    }
}

impl StdError for Failure {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match &self.0.work_error {
            Some(error) => Some(error.error()),
            None => Some(self.0.last.as_ref()?.source.as_deref()?),
        }
    }
}
