//! Calls that run fixed SQL, so that each verb is compiled once for each driver.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::future::BoxFuture;
use pgretry::{Error, Failure, FailureKind, Options, Outcome, Tx};

use crate::{PAY, Pool};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Transaction,
    Read,
    Statement,
    /// With a key of its own.
    Keyed,
}

pub const VERBS: [Verb; 4] = [Verb::Transaction, Verb::Keyed, Verb::Statement, Verb::Read];

/// The usual work of a verb, and how many payments it makes.
pub fn work(verb: Verb) -> (&'static str, i64) {
    if verb == Verb::Read { ("SELECT 1", 0) } else { (PAY, 1) }
}

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Ok,
    /// The closure's own error came back.
    Own,
    Failed(FailureKind, Outcome),
}

impl End {
    pub const IN_DOUBT: Self = Self::Failed(FailureKind::InDoubt, Outcome::Unknown);

    pub fn of<T, E>(result: &Result<T, Error<E>>) -> Self {
        match result.as_ref().map_err(Error::failure) {
            Ok(_) => Self::Ok,
            Err(None) => Self::Own,
            Err(Some(failure)) => Self::Failed(failure.kind(), failure.outcome()),
        }
    }

    pub const fn not_committed(kind: FailureKind) -> Self {
        Self::Failed(kind, Outcome::NotCommitted)
    }
}

#[derive(Debug)]
pub struct Ran {
    pub end: End,
    /// How often the closure started.
    pub runs: u32,
    pub failure: Option<Failure>,
    /// The error's `Debug` form.
    pub error: String,
}

impl Ran {
    #[track_caller]
    pub fn is(&self, end: End, runs: u32) -> &Self {
        assert_eq!((self.end, self.runs), (end, runs), "{}", self.error);
        self
    }

    #[track_caller]
    pub fn failure(&self) -> &Failure {
        self.failure.as_ref().expect("the call ended in a failure")
    }
}

pub fn run<'a, D: Pool>(options: Options<'a, D>, verb: Verb, sql: &'a str) -> BoxFuture<'a, Ran> {
    Box::pin(async move {
        let runs = AtomicU32::new(0);
        let autocommit = async |conn: &mut D::Connection| {
            runs.fetch_add(1, SeqCst);
            D::execute_on(conn, sql).await
        };
        let enclosed = async |tx: &mut Tx<'_, D>| {
            runs.fetch_add(1, SeqCst);
            D::execute(tx, sql).await
        };
        let result = match verb {
            Verb::Read => options.read(autocommit).await,
            Verb::Statement => options.statement(autocommit).await,
            Verb::Transaction => options.transaction(enclosed).await,
            Verb::Keyed => options.keyed(&fastrand::u64(..).to_string(), enclosed).await.map(drop),
        };
        Ran {
            end: End::of(&result),
            runs: runs.load(SeqCst),
            failure: result.as_ref().err().and_then(Error::failure).cloned(),
            error: format!("{result:?}"),
        }
    })
}

pub fn transact<'a, D: Pool>(options: Options<'a, D>, sql: &'a str) -> BoxFuture<'a, Ran> {
    run(options, Verb::Transaction, sql)
}

/// Drops `call` once `moment` has come.
pub async fn abandon(call: impl Future, moment: impl Future) {
    tokio::select! {
        _ = call => panic!("the call ended before it could be dropped"),
        _ = moment => {}
    }
}
