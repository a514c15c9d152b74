//! Runs contenders in turn, so that a slow moment of the machine hits them all alike.

use std::time::Duration;

use anyhow::Result;
use clap::value_parser;

/// The flags that change how long each benchmark runs.
#[derive(clap::Args, Clone, Copy)]
#[command(next_help_heading = "Length")]
pub struct Length {
    /// Run this many times the usual rounds; four times halves the spread
    #[arg(long, value_name = "TIMES", default_value_t = 1, value_parser = value_parser!(u32).range(1..=1000))]
    longer: u32,
    /// Run exactly this many rounds
    #[arg(long, conflicts_with = "longer", value_parser = value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// How long a contender runs in each round
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    slice: Option<Duration>,
}

impl Length {
    pub fn or(self, rounds: u32, slice_millis: u64) -> Schedule {
        Schedule {
            rounds: self.rounds.unwrap_or(rounds * self.longer),
            slice: self.slice.unwrap_or(Duration::from_millis(slice_millis)),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Schedule {
    pub rounds: u32,
    pub slice: Duration,
}

impl Schedule {
    /// Gives each contender's results, by round. Each round has a new random order.
    pub async fn interleave<C, T>(
        self,
        contenders: &[C],
        mut lap: impl AsyncFnMut(&C) -> Result<T>,
    ) -> Result<Vec<Vec<T>>> {
        let mut laps: Vec<_> = contenders.iter().map(|_| Vec::new()).collect();
        let mut order: Vec<_> = (0..contenders.len()).collect();
        for _ in 0..self.rounds {
            fastrand::shuffle(&mut order);
            for &index in &order {
                laps[index].push(lap(&contenders[index]).await?);
            }
        }
        Ok(laps)
    }
}
