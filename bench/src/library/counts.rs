//! What one call uses, in figures that hardly depend on what else the machine does.

use std::time::Duration;

use alloc_tracker::{Allocator, Session};
use anyhow::Result;
use pgretry_lab::Relay;

use super::contenders;
use super::filter::{Filter, Way};
use super::stage::Stage;
use crate::meter::{Subject, system_calls_cell};
use crate::race::{Contender, warm_up};
use crate::schedule::{Length, Schedule};
use crate::server::POOL_SIZE;
use crate::stats::median;
use crate::table::Table;

/// Its counters are each thread's own, so that it hardly slows the contenders that allocate more.
#[global_allocator]
static ALLOCATOR: Allocator<std::alloc::System> = Allocator::system();

const CALLERS: usize = 16;
const CALLS: u32 = 200;
const COLUMNS: [&str; 5] =
    ["Round trips", "System calls", "Allocations", "Client CPU, µs", "Server CPU, µs"];

pub async fn run(fsync: bool, length: Length, filter: &Filter) -> Result<Vec<Table>> {
    let Stage { server, relay } = Stage::start(fsync).await?;
    relay.set_latency(Duration::ZERO);
    let (drivers, mut ways) = (filter.drivers(), filter.ways());
    ways.retain(|way| *way != Way::Again);
    let names: Vec<_> = drivers.iter().map(|driver| driver.name()).collect();
    let mut table = Table::new("counts", &names.join("/"));
    for load in filter.loads() {
        eprintln!("Counts: {}", load.name());
        let mut rows: Vec<(_, Vec<_>)> = Vec::new();
        for &driver in &drivers {
            let direct = contenders::all(driver, &server.url(), POOL_SIZE, load, &ways)?;
            let relayed = contenders::all(driver, &relay.url(), POOL_SIZE, load, &ways)?;
            let times = cpu(&direct, server.processes, length.or(11, 40)).await?;
            for ((direct, relayed), [client, server]) in direct.iter().zip(&relayed).zip(times) {
                let cells = [
                    format!("{:.0}", round_trips(relayed, &relay).await?),
                    system_calls_cell(system_calls(direct).await?),
                    format!("{:.0}", allocations(direct).await?),
                    format!("{client:.0}"),
                    format!("{server:.0}"),
                ];
                match rows.iter_mut().find(|(name, _)| *name == direct.name) {
                    Some((_, by_driver)) => by_driver.push(cells),
                    None => rows.push((direct.name, vec![cells])),
                }
            }
        }
        for (name, by_driver) in rows {
            for (index, column) in COLUMNS.iter().enumerate() {
                let cells: Vec<_> = by_driver.iter().map(|cells| cells[index].as_str()).collect();
                table.set(&format!("{}, {name}", load.name()), column, cells.join("/"));
            }
        }
    }
    Ok(vec![table])
}

/// Each contender's microseconds for a call, in the client and in the server. With many callers the
/// cores stay awake, so that little of it is the cost of waking them.
async fn cpu(all: &[Contender], server: Subject, schedule: Schedule) -> Result<Vec<[f64; 2]>> {
    warm_up(all, CALLERS).await?;
    let lap = async |contender: &Contender| {
        let (server_before, client_before) = (server.cpu()?, Subject::Myself.cpu()?);
        let calls = contender.lap(CALLERS, schedule.slice).await?.latencies.len() as f64;
        let used = [Subject::Myself.cpu()? - client_before, server.cpu()? - server_before];
        Ok(used.map(|time| time / calls))
    };
    let laps = schedule.interleave(all, lap).await?;
    Ok(laps
        .iter()
        .map(|laps| [0, 1].map(|side| median(laps.iter().map(|lap| lap[side]))))
        .collect())
}

/// The median of several batches leaves out those that opened a connection or prepared on one.
async fn round_trips(contender: &Contender, relay: &Relay) -> Result<f64> {
    const BATCH: u32 = 10;
    let mut batches = Vec::new();
    for _ in 0..9 {
        let before = relay.round_trips();
        contender.repeat(BATCH).await?;
        batches.push((relay.round_trips() - before) as f64 / f64::from(BATCH));
    }
    Ok(median(batches))
}

async fn system_calls(contender: &Contender) -> Result<Option<f64>> {
    let Some(mut counter) = Subject::Myself.system_calls() else { return Ok(None) };
    let before = counter.so_far()?;
    contender.repeat(CALLS).await?;
    Ok(Some((counter.so_far()? - before) / f64::from(CALLS)))
}

async fn allocations(contender: &Contender) -> Result<f64> {
    let session = Session::new().no_stdout().no_file();
    let span = session.operation("calls").measure_process().iterations(1);
    contender.repeat(CALLS).await?;
    drop(span);
    let report = session.to_report();
    let count: u64 = report.operations().map(|(_, calls)| calls.total_allocations_count()).sum();
    // One is the box in which `Contender` holds the call.
    Ok(count as f64 / f64::from(CALLS) - 1.0)
}
