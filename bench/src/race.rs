//! Runs contenders in turn, so that a slow moment of the machine hits them all alike.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::{BoxFuture, try_join_all};

#[derive(Clone, Copy)]
pub struct Schedule {
    pub rounds: u32,
    pub slice: Duration,
}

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

    /// Each caller starts its next call when its last one ends.
    pub async fn lap(&self, callers: usize, slice: Duration) -> Result<Lap> {
        let started = Instant::now();
        let tasks = (0..callers).map(|_| {
            let call = self.call.clone();
            tokio::spawn(async move {
                let mut lap = Lap::default();
                while started.elapsed() < slice {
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

/// Returns each contender's laps, after one round to warm up.
pub async fn race(
    contenders: &[Contender],
    callers: usize,
    schedule: Schedule,
) -> Result<Vec<Vec<Lap>>> {
    for contender in contenders {
        contender.lap(callers, Duration::from_millis(200)).await?;
    }
    let mut laps: Vec<_> = contenders.iter().map(|_| Vec::new()).collect();
    let mut order: Vec<_> = (0..contenders.len()).collect();
    for _ in 0..schedule.rounds {
        fastrand::shuffle(&mut order);
        for &index in &order {
            laps[index].push(contenders[index].lap(callers, schedule.slice).await?);
        }
    }
    Ok(laps)
}
