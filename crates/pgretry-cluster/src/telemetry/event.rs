//! What an application can hear of without a tracing subscriber.

use pgretry_core::{BreakerState, Outcome, WhyUnknown};

use crate::ticket::Ticket;

/// Something that happened in a `Db`.
///
/// ```
/// # fn f(pool: sqlx::PgPool) -> Result<(), pgretry::ConfigError> {
/// let db = pgretry::Db::builder(pool)
///     .on_event(|event| {
///         if let pgretry::Event::UnknownOutcome { name, ticket: Some(ticket), .. } = event {
///             eprintln!("{name} is in doubt: {ticket}");
///         } else if let pgretry::Event::Settled { ticket, outcome, .. } = event {
///             eprintln!("{ticket}: {outcome}");
///         }
///     })
///     .build()?;
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A call starts another attempt.
    #[non_exhaustive]
    Retry {
        /// The call's name.
        name: &'static str,
        /// The call's request id.
        request_id: Option<&'a str>,
        /// The number of the attempt that starts, 2 or more.
        attempt: u32,
        /// The rule that judged the previous attempt's error.
        rule: &'a str,
        /// That error's SQLSTATE.
        sqlstate: Option<&'a str>,
    },
    /// A call that may have committed has ended, or was dropped. An
    /// idempotent call that is dropped is not reported.
    #[non_exhaustive]
    UnknownOutcome {
        /// The call's name.
        name: &'static str,
        /// The call's request id.
        request_id: Option<&'a str>,
        /// What `Db::resolve` may still settle.
        ticket: Option<&'a Ticket>,
    },
    /// The circuit breaker has changed state.
    #[non_exhaustive]
    Breaker {
        /// The new state.
        state: BreakerState,
    },
    /// The settler is done with a ticket. This follows each
    /// [`UnknownOutcome`](Self::UnknownOutcome) that has one.
    #[non_exhaustive]
    Settled {
        /// The name of the call that left it, or `settle` if it was handed in.
        name: &'static str,
        /// That call's request id.
        request_id: Option<&'a str>,
        /// The ticket.
        ticket: &'a Ticket,
        /// What became of the work.
        outcome: Outcome,
        /// The reason, exactly when that is unknown.
        why_unknown: Option<WhyUnknown>,
    },
}
