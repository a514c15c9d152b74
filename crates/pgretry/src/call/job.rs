//! The caller's closure, value and error, kept out of the retry loop's types.

use std::error::Error as StdError;
use std::iter;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use pgretry_cluster::error::{Details, Fault, FaultKind};
use pgretry_cluster::telemetry::warn_of_hidden_conflict;

use super::{ConnFn, Driver, Tx, TxFn};
use crate::error::{Error, Failure, View, ViewedError};

/// A chain of sources can be a cycle.
const MAX_CHAIN_LEN: usize = 64;

/// One run of the closure. The error holds what the driver recognised, if anything.
pub(crate) type Run<'a> = BoxFuture<'a, Result<(), Option<Fault>>>;

pub(crate) trait TxJob<D: Driver>: Send {
    fn run<'a>(&'a mut self, tx: &'a mut Tx<'_, D>) -> Run<'a>;

    /// The closure's value as JSON, if a key is to store it.
    fn result_to_store(&self) -> Result<String, Fault> {
        Ok(String::new())
    }
}

pub(crate) trait ConnJob<D: Driver>: Send {
    fn run<'a>(&'a mut self, connection: &'a mut D::Connection) -> Run<'a>;
}

pub(crate) struct Job<F, T, E> {
    work: F,
    view: View<E>,
    pub(crate) value: Option<T>,
    error: Option<E>,
}

impl<F, T, E: Send + Sync + 'static> Job<F, T, E> {
    pub(crate) fn new(work: F, view: View<E>) -> Self {
        Self { work, view, value: None, error: None }
    }

    fn keep<D: Driver>(&mut self, result: Result<T, E>) -> Result<(), Option<Fault>> {
        match result {
            Ok(value) => {
                self.value = Some(value);
                Ok(())
            }
            Err(error) => Err(recognise::<D, E>(self.view.of(self.error.insert(error)))),
        }
    }

    /// Gives the caller its value, its own error or a failure.
    pub(crate) fn conclude(self, ended: Result<(), Box<Details>>) -> Result<T, Error<E>> {
        let Err(mut details) = ended else {
            return Ok(self.value.expect("COMMIT is only sent once the closure has given a value"));
        };
        if let Some(error) = self.error.filter(|_| details.is_from_work()) {
            if details.is_the_works_own() {
                return Err(Error::Work { error, view: self.view });
            }
            details.work_error = Some(Arc::new(ViewedError(error, self.view)));
        }
        Err(Failure::new(details).into())
    }
}

fn recognise<D: Driver, E>(error: &(dyn StdError + 'static)) -> Option<Fault> {
    let chain = iter::successors(Some(error), |&error| error.source()).take(MAX_CHAIN_LEN);
    // Another call's error, perhaps from a spawned task, did not come from this connection.
    if chain.clone().any(|error| error.is::<Failure>() || error.is::<Error<D::Error>>()) {
        return Some(Fault::new(FaultKind::Application));
    }
    let is_opaque = |fault: &Fault| fault.kind == FaultKind::Application;
    let found = chain.clone().filter_map(D::recognise).min_by_key(is_opaque);
    if found.as_ref().is_none_or(is_opaque) {
        warn_of_hidden_conflict(std::any::type_name::<E>(), chain);
    }
    found
}

impl<D: Driver, F: TxFn<D, T, E>, T: Send, E: Send + Sync + 'static> TxJob<D> for Job<F, T, E> {
    fn run<'a>(&'a mut self, tx: &'a mut Tx<'_, D>) -> Run<'a> {
        let running: BoxFuture<'a, _> = Box::pin(start(self.work.clone(), tx));
        Box::pin(async move {
            let result = running.await;
            self.keep::<D>(result)
        })
    }
}

impl<D: Driver, F: ConnFn<D, T, E>, T: Send, E: Send + Sync + 'static> ConnJob<D> for Job<F, T, E> {
    fn run<'a>(&'a mut self, connection: &'a mut D::Connection) -> Run<'a> {
        let running: BoxFuture<'a, _> = Box::pin(start(self.work.clone(), connection));
        Box::pin(async move {
            let result = running.await;
            self.keep::<D>(result)
        })
    }
}

/// Calls it as a plain function, whose future is the one that is known to be `Send`.
fn start<A, Fut>(work: impl FnOnce(A) -> Fut, argument: A) -> Fut {
    work(argument)
}
