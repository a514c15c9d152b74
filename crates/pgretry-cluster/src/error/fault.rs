//! Why one attempt failed.

use std::error::Error as StdError;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use pgretry_core::watch::Departure;
use pgretry_core::{Cause, ServerError};

use super::kind::FailureKind;

/// A failed step, in terms that every driver shares.
#[derive(Clone, Debug)]
pub struct Fault {
    pub kind: FaultKind,
    pub server: Option<Arc<ServerError>>,
    pub source: Option<Arc<dyn StdError + Send + Sync>>,
    /// What to tell the caller if this fault is not retried.
    pub blame: Option<(FailureKind, Arc<str>)>,
    /// The closure returned this; its error is kept by the job.
    pub from_work: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    Server,
    Lost,
    TimedOut,
    /// The pool gave up on a checkout, without saying whether it is busy or the server is down.
    PoolTimeout,
    Queued,
    NodeReadOnly,
    TokenExpired,
    LedgerChanged,
    UpkeepFailed,
    Application,
    Refused,
}

impl Fault {
    pub fn new(kind: FaultKind) -> Self {
        Self { kind, server: None, source: None, blame: None, from_work: false }
    }

    pub fn server(error: ServerError) -> Self {
        Self { server: Some(Arc::new(error)), ..Self::new(FaultKind::Server) }
    }

    pub fn refused(kind: FailureKind, why: impl AsRef<str>) -> Self {
        Self::new(FaultKind::Refused).blaming(kind, why)
    }

    pub fn setup(why: impl AsRef<str>) -> Self {
        Self::refused(FailureKind::Setup, why)
    }

    /// A connection that the watch has given up.
    pub fn left(why: Departure) -> Self {
        Self::new(FaultKind::Lost).because(std::io::Error::other(why.as_str()))
    }

    /// A primary that a later one has succeeded.
    pub fn outdated() -> Self {
        let why = "it is a primary on an earlier timeline";
        Self::new(FaultKind::NodeReadOnly).because(std::io::Error::other(why))
    }

    /// A reply to pgretry's own SQL that makes no sense.
    pub fn odd_reply(about: &str) -> Self {
        Self::setup(format!("the server's reply about {about} is not in the form expected"))
    }

    pub fn because(self, source: impl StdError + Send + Sync + 'static) -> Self {
        Self { source: Some(Arc::new(source)), ..self }
    }

    pub fn blaming(self, kind: FailureKind, why: impl AsRef<str>) -> Self {
        Self { blame: Some((kind, why.as_ref().into())), ..self }
    }

    /// Marks a server's error as the answer to pgretry's own SQL.
    pub(crate) fn in_own_sql(self, remedy: &str) -> Self {
        match self.kind {
            FaultKind::Server if self.blame.is_none() => self.blaming(FailureKind::Setup, remedy),
            _ => self,
        }
    }

    pub fn seen_as(self, kind: FaultKind) -> Self {
        Self { kind, ..self }
    }

    /// The connection died with this error, whatever severity the driver reported.
    pub fn fatal(self) -> Self {
        let server =
            self.server.map(|error| Arc::new(Arc::unwrap_or_clone(error).with_fatal(true)));
        Self { server, ..self }
    }

    /// The session has outlived this error, so its statement raised it. CONTEXT would show that, but
    /// not every driver passes it on.
    pub fn raised_by_statement(self) -> Self {
        let with_context = |error| {
            Arc::new(
                ServerError::with_context(Arc::unwrap_or_clone(error), Some("")).with_fatal(false),
            )
        };
        Self { server: self.server.map(with_context), ..self }
    }

    pub fn sqlstate(&self) -> Option<&str> {
        self.server.as_deref().map(ServerError::sqlstate)
    }

    pub fn has_code(&self, code: &str) -> bool {
        self.sqlstate() == Some(code)
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.server.as_deref().is_some_and(|error| error.message().contains(text))
    }

    /// A session's failure, which is a lost connection unless it says otherwise.
    pub fn of_cause(cause: Cause<'_>) -> Self {
        match cause {
            Cause::Server(error) => Self::server(error.clone()),
            Cause::TimedOut => Self::new(FaultKind::TimedOut),
            Cause::NodeReadOnly => Self::new(FaultKind::NodeReadOnly),
            Cause::LedgerChanged => Self::new(FaultKind::LedgerChanged),
            _ => Self::new(FaultKind::Lost),
        }
    }

    pub fn cause(&self) -> Cause<'_> {
        match self.kind {
            FaultKind::Server => {
                self.server.as_deref().map_or(Cause::ConnectionLost, Cause::Server)
            }
            FaultKind::Lost => Cause::ConnectionLost,
            FaultKind::TimedOut | FaultKind::PoolTimeout => Cause::TimedOut,
            FaultKind::Queued => Cause::Queued,
            FaultKind::NodeReadOnly => Cause::NodeReadOnly,
            FaultKind::TokenExpired => Cause::TokenExpired,
            FaultKind::LedgerChanged => Cause::LedgerChanged,
            FaultKind::UpkeepFailed => Cause::UpkeepFailed,
            FaultKind::Application => Cause::Application,
            FaultKind::Refused => Cause::Refused,
        }
    }
}

/// Gives `step` a time limit. As an `async fn` it would hold `step` twice.
pub fn within<T>(
    limit: Duration,
    step: impl Future<Output = Result<T, Fault>>,
) -> impl Future<Output = Result<T, Fault>> {
    let timed_out = |_| Err(Fault::new(FaultKind::TimedOut));
    tokio::time::timeout(limit, step).map(move |result| result.unwrap_or_else(timed_out))
}
