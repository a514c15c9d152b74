//! A keyed call's value, to and from JSON.

use pgretry_cluster::error::{FailureKind, Fault};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Driver, Ended, Job, Run, Tx, TxJob};
use crate::error::Error;

const MAX_RESULT_LEN: usize = 1 << 20;

/// What a [keyed](crate::Db::keyed) call returns.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Keyed<T> {
    /// What the closure returned, in this call or in the one that committed the key.
    pub value: T,
    /// Whether another call did the work. A call that recovers its own lost commit is no replay.
    pub replayed: bool,
}

pub(crate) trait Replay {
    fn replay(&mut self, json: &str, replayed: bool) -> Result<(), Fault>;
}

pub(crate) struct KeyedJob<F, T, E> {
    job: Job<F, T, E>,
    replayed: bool,
}

impl<F, T, E: Send + Sync + 'static> KeyedJob<F, T, E> {
    pub(crate) fn new(job: Job<F, T, E>) -> Self {
        Self { job, replayed: false }
    }

    pub(crate) fn conclude(self, ended: Ended) -> Result<Keyed<T>, Error<E>> {
        self.job.conclude(ended).map(|value| Keyed { value, replayed: self.replayed })
    }
}

impl<D: Driver, F, T: Serialize + DeserializeOwned, E> TxJob<D> for KeyedJob<F, T, E>
where
    Job<F, T, E>: TxJob<D>,
{
    fn run<'a>(&'a mut self, tx: &'a mut Tx<'_, D>) -> Run<'a> {
        self.job.run(tx)
    }

    fn result_to_store(&self) -> Result<String, Fault> {
        self.job.value.as_ref().map_or_else(|| Err(invalid("there is none")), encode)
    }
}

impl<F, T: DeserializeOwned, E> Replay for KeyedJob<F, T, E> {
    fn replay(&mut self, json: &str, replayed: bool) -> Result<(), Fault> {
        let why = "the key's work committed, but its stored result is not of the type asked for";
        let value = serde_json::from_str(json)
            .map_err(|error| Fault::refused(FailureKind::UnreadableResult, why).because(error))?;
        self.job.value = Some(value);
        self.replayed = replayed;
        Ok(())
    }
}

fn encode<T: Serialize + DeserializeOwned>(value: &T) -> Result<String, Fault> {
    let json = serde_json::to_string(value)
        .map_err(|error| invalid("it cannot be written as JSON").because(error))?;
    if json.len() > MAX_RESULT_LEN {
        return Err(invalid("its JSON is larger than 1 MiB"));
    }
    // A NaN, for one, is written as null, which no replay could read.
    serde_json::from_str::<T>(&json)
        .map_err(|error| invalid("its JSON cannot be read back").because(error))?;
    Ok(json)
}

fn invalid(why: &str) -> Fault {
    Fault::refused(FailureKind::InvalidResult, format!("the result cannot be stored: {why}"))
}
