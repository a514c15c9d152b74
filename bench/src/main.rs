//! pgretry's benchmarks. Each starts a throwaway PostgreSQL and prints Markdown. They need Linux.

mod chart;
mod contention;
mod decisions;
mod endurance;
mod instructions;
mod library;
mod meter;
mod page;
mod proxy;
mod race;
mod schedule;
mod server;
mod stats;
mod table;

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use clap::{Parser, ValueEnum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::ctrl_c;
use tokio::signal::unix::{SignalKind, signal};

use self::chart::Section;
use self::proxy::workloads;
use self::table::Table;

const PAGE: &str = "docs/benchmarks.md";
const CHART: &str = "docs/cost.svg";

#[derive(Parser)]
#[command(about = "Measures what pgretry's library and proxy cost")]
struct Args {
    /// The benchmarks to run [default: those up to contention]
    parts: Vec<Part>,
    /// Put the tables in docs/benchmarks.md, and draw docs/cost.svg from that page
    #[arg(long)]
    publish: bool,
    /// Have the server flush each commit to disk
    #[arg(long, conflicts_with = "publish")]
    fsync: bool,
    #[command(flatten)]
    length: schedule::Length,
    #[command(flatten)]
    library: library::filter::Filter,
    #[command(flatten)]
    proxy: proxy::filter::Filter,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    /// Throughput, latency, CPU time and system calls through each proxy
    Proxy,
    /// Allocations and instructions in the proxy
    Valgrind,
    /// The instructions that a marker or a key adds in the server
    Instructions,
    /// The proxy's time and memory at ten times the clients, statements and rows
    Scale,
    /// The library's throughput against the bare driver's
    Library,
    /// Round trips, system calls, allocations and CPU time for a call
    Counts,
    /// What it costs to delete a call's expired row
    Pruning,
    /// Retry policies on a few hot rows
    Contention,
    /// Three drivers with their ORMs, through the proxy
    Orms,
    /// A login for each request, with SCRAM and TLS
    Logins,
    /// COPY both ways
    Copy,
    /// pg_dump and pg_restore
    Dump,
    /// pgbench with each commit flushed to disk
    Fsync,
    /// The time that the core takes for one call
    Core,
    /// Memory and the ledger's size over a million calls
    Endurance,
}

impl Part {
    /// Together they take less than a quarter of an hour.
    fn is_usual(&self) -> bool {
        self.is_published()
            && !matches!(self, Self::Orms | Self::Logins | Self::Copy | Self::Dump | Self::Fsync)
    }

    fn is_published(&self) -> bool {
        !matches!(self, Self::Core | Self::Endurance)
    }

    async fn run(self, args: &Args) -> Result<Vec<Table>> {
        let Args { fsync, length, .. } = *args;
        match self {
            Self::Proxy => proxy::throughput::run(fsync, length, &args.proxy).await,
            Self::Valgrind => proxy::valgrind::run(fsync, &args.proxy).await,
            Self::Instructions => instructions::run(&args.proxy, &args.library).await,
            Self::Scale => proxy::scale::run(fsync, &args.proxy).await,
            Self::Library => library::throughput::run(fsync, length, &args.library).await,
            Self::Counts => library::counts::run(fsync, length, &args.library).await,
            Self::Pruning => library::pruning::run(fsync).await,
            Self::Contention => contention::run(fsync, length.or(3, 1500)).await,
            Self::Orms => workloads::orms::run(fsync, length, &args.proxy).await,
            Self::Logins => workloads::logins::run(fsync, length, &args.proxy).await,
            Self::Copy => workloads::bulk::copy(fsync, length, &args.proxy).await,
            Self::Dump => workloads::bulk::dump(fsync, length, &args.proxy).await,
            Self::Fsync => workloads::fsync::run(length, &args.proxy).await,
            Self::Core => decisions::run(),
            Self::Endurance => endurance::run(fsync).await,
        }
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let mut args = Args::parse();
    let is_whole = args.library == Default::default() && args.proxy.is_default();
    ensure!(
        is_whole || !args.publish,
        "--publish needs whole tables, so it takes no choice of cases"
    );
    if args.parts.is_empty() {
        args.parts = Part::value_variants().iter().copied().filter(Part::is_usual).collect();
    }
    // For thousands of clients, here and in the programs that inherit the limit.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;

    // A signal drops the run, which ends the programs that it started.
    let mut terminated = signal(SignalKind::terminate())?;
    tokio::select! {
        biased;
        _ = ctrl_c() => bail!("interrupted"),
        _ = terminated.recv() => bail!("terminated"),
        ended = run_parts(&args) => ended,
    }
}

async fn run_parts(args: &Args) -> Result<()> {
    let mut failed = Vec::new();
    for part in &args.parts {
        let started = Instant::now();
        // The other parts are worth having even so.
        let tables = part.run(args).await.unwrap_or_else(|error| {
            eprintln!("{part:?} failed: {error:#}");
            failed.push(part);
            Vec::new()
        });
        for table in tables.iter().filter(|table| !table.rows.is_empty()) {
            println!("{table}");
            if args.publish && part.is_published() {
                page::write(Path::new(PAGE), table)?;
                draw_chart()?;
            }
        }
        eprintln!("{part:?} took {} s.\n", started.elapsed().as_secs());
    }
    ensure!(failed.is_empty(), "these failed: {failed:?}");
    Ok(())
}

fn draw_chart() -> Result<()> {
    let sections = [
        Section {
            title: "The proxy's throughput (the line is the baseline's)",
            table: page::read(Path::new(PAGE), proxy::throughput::TABLE)?,
            is_ours: |row| row == "pgretry",
        },
        Section {
            title: "The library's throughput (the line is the bare driver's)",
            table: page::read(Path::new(PAGE), library::throughput::TABLE)?,
            is_ours: |_| true,
        },
    ];
    chart::draw(Path::new(CHART), &sections)
}
