//! Times the same work on a direct connection and through the proxy.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::proxy::child::{Child, command};
use crate::schedule::{Length, Schedule};
use crate::stats::{median, ratio};
use crate::table::Table;

pub struct Pair {
    pub table: Table,
    schedule: Schedule,
}

impl Pair {
    pub fn new(name: &'static str, corner: &str, length: Length, rounds: u32) -> Self {
        Self { table: Table::new(name, corner), schedule: length.or(rounds, 0) }
    }

    /// Fills a row. `routes` are the direct one and the proxy, and `lap` gives the time that it took.
    pub async fn race<R>(
        &mut self,
        row: &str,
        routes: &[R; 2],
        mut lap: impl AsyncFnMut(&R) -> Result<Duration>,
    ) -> Result<()> {
        eprintln!("{row}");
        let millis = async |route: &R| Ok(lap(route).await?.as_secs_f64() * 1e3);
        let times = self.schedule.interleave(routes, millis).await?;
        self.table.set(row, "Direct, ms", format!("{:.0}", median(times[0].clone())));
        self.table.set(row, "pgretry's speed, over direct", ratio(&times[0], &times[1]));
        Ok(())
    }
}

/// Runs one of PostgreSQL's programs to its end.
pub fn time_program(name: &str, arguments: &[&str]) -> Result<Duration> {
    let mut command = command(pgretry_lab::bindir()?.join(name));
    let started = Instant::now();
    Child::spawn(command.args(arguments), tempfile::tempdir()?)?.finish()?;
    Ok(started.elapsed())
}
