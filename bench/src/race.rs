//! Callers that make one kind of call, as fast as they can.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::{BoxFuture, try_join_all};

use crate::schedule::Schedule;

/// One way to make a call.
pub struct Contender {
    pub name: &'static str,
    call: Arc<dyn Fn() -> BoxFuture<'static, Result<Ended>> + Send + Sync>,
}

pub enum Ended {
    Committed,
    GaveUp,
}

/// What one contender did in one round.
#[derive(Default)]
pub struct Lap {
    /// Of the calls that committed.
    pub latencies: Vec<Duration>,
    /// The commits that ended before the slice did.
    pub in_slice: usize,
    pub gave_up: usize,
    pub elapsed: Duration,
}

impl Contender {
    /// Each call gets a clone of `state`.
    pub fn new<S, F>(
        name: &'static str,
        state: S,
        call: impl Fn(S) -> F + Send + Sync + 'static,
    ) -> Self
    where
        S: Clone + Send + Sync + 'static,
        F: Future<Output = Result<Ended>> + Send + 'static,
    {
        Self { name, call: Arc::new(move || Box::pin(call(state.clone()))) }
    }

    /// One call after another.
    pub async fn repeat(&self, calls: u32) -> Result<()> {
        let call = self.call.clone();
        let task = tokio::spawn(async move {
            for _ in 0..calls {
                call().await?;
            }
            Ok(())
        });
        task.await?
    }

    /// Each caller starts its next call when its last one ends.
    pub async fn lap(&self, callers: usize, slice: Duration) -> Result<Lap> {
        let started = Instant::now();
        let tasks = (0..callers).map(|_| {
            let call = self.call.clone();
            tokio::spawn(async move {
                let mut lap = Lap::default();
                while started.elapsed() < slice || lap.latencies.len() + lap.gave_up == 0 {
                    let called = Instant::now();
                    match call().await? {
                        Ended::Committed => {
                            lap.latencies.push(called.elapsed());
                            lap.in_slice += usize::from(started.elapsed() < slice);
                        }
                        Ended::GaveUp => lap.gave_up += 1,
                    }
                }
                anyhow::Ok(lap)
            })
        });
        let laps = try_join_all(tasks).await?.into_iter().collect::<Result<Vec<_>>>()?;
        Ok(Lap { elapsed: started.elapsed(), ..Lap::sum(&laps) })
    }
}

impl Lap {
    pub fn sum(laps: &[Self]) -> Self {
        Self {
            latencies: laps.iter().flat_map(|lap| &lap.latencies).copied().collect(),
            in_slice: laps.iter().map(|lap| lap.in_slice).sum(),
            gave_up: laps.iter().map(|lap| lap.gave_up).sum(),
            elapsed: laps.iter().map(|lap| lap.elapsed).sum(),
        }
    }

    /// Commits a second, until the last call ended.
    pub fn rate(&self) -> f64 {
        self.latencies.len() as f64 / self.elapsed.as_secs_f64()
    }
}

/// Opens the connections, and prepares each contender's statements on them.
pub async fn warm_up(contenders: &[Contender], callers: usize) -> Result<()> {
    for contender in contenders {
        contender.lap(callers, Duration::from_millis(150)).await?;
    }
    Ok(())
}

/// Returns each contender's laps, after one round to warm up.
pub async fn race(
    contenders: &[Contender],
    callers: usize,
    schedule: Schedule,
) -> Result<Vec<Vec<Lap>>> {
    warm_up(contenders, callers).await?;
    schedule.interleave(contenders, async |one| one.lap(callers, schedule.slice).await).await
}
