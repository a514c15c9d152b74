//! pgretry's benchmarks. Each starts a throwaway PostgreSQL and prints Markdown.

mod contention;
mod cost;
mod decisions;
mod endurance;
mod race;
mod server;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum};

#[derive(Parser)]
#[command(about = "Measures what pgretry costs, and how it behaves under contention")]
struct Args {
    /// The benchmarks to run [default: all]
    parts: Vec<Part>,
    /// How many times each contender runs, in a new random order [default: 30, or 5 for contention]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// How long a contender runs in each round [default: 100ms, or 3s for contention]
    #[arg(long, value_parser = humantime::parse_duration)]
    slice: Option<Duration>,
    /// Have the server flush each commit to disk
    #[arg(long)]
    fsync: bool,
    /// Draw the cost benchmark as an SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// Throughput against the bare driver's
    Cost,
    /// Retry policies on a few hot rows
    Contention,
    /// The time that the core takes for one call
    Core,
    /// Memory and the ledger's size over a million calls
    Endurance,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let schedule = |rounds, millis| race::Schedule {
        rounds: args.rounds.unwrap_or(rounds),
        slice: args.slice.unwrap_or(Duration::from_millis(millis)),
    };
    for part in if args.parts.is_empty() { Part::value_variants() } else { &args.parts } {
        match part {
            Part::Cost => cost::run(args.fsync, schedule(30, 100), args.chart.as_deref()).await?,
            Part::Contention => contention::run(args.fsync, schedule(5, 3000)).await?,
            Part::Core => decisions::run()?,
            Part::Endurance => endurance::run(args.fsync).await?,
        }
    }
    Ok(())
}
