//! Throughput against the bare driver's, when nothing goes wrong.

use anyhow::Result;

use super::contenders::{self, BARE};
use super::filter::{Filter, Link};
use super::stage::Stage;
use crate::race::{Lap, race};
use crate::schedule::Length;
use crate::server::POOL_SIZE;
use crate::stats::{median, ratio};
use crate::table::Table;

pub const TABLE: &str = "library";

pub async fn run(fsync: bool, length: Length, filter: &Filter) -> Result<Vec<Table>> {
    let stage = Stage::start(fsync).await?;
    let mut table = Table::new(TABLE, "Driver ×callers");
    for link in filter.links() {
        let (place, url, schedule) = match link {
            Link::Loopback => ("Loopback", stage.server.url(), length.or(61, 40)),
            Link::Distant => ("1 ms away", stage.relay.url(), length.or(19, 160)),
        };
        for driver in filter.drivers() {
            for load in filter.loads() {
                let all = contenders::all(driver, &url, POOL_SIZE, load, &filter.ways())?;
                for callers in filter.callers(link) {
                    let column = format!("{place}, {} ×{callers}", driver.name());
                    eprintln!("{column}: {}", load.name());
                    let laps = race(&all, callers.into(), schedule).await?;
                    let rates: Vec<Vec<_>> =
                        laps.iter().map(|laps| laps.iter().map(Lap::rate).collect()).collect();
                    let row = format!("{}, {BARE} calls/s", load.name());
                    table.set(&row, &column, format!("{:.0}", median(rates[0].clone())));
                    for (contender, own) in all.iter().zip(&rates).skip(1) {
                        let row = format!("{}, {}", load.name(), contender.name);
                        table.set(&row, &column, ratio(own, &rates[0]));
                    }
                }
            }
        }
    }
    Ok(vec![table])
}
