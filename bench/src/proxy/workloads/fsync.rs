//! pgbench on a server that flushes each commit to disk.

use std::time::Duration;

use anyhow::Result;

use super::pair::Pair;
use crate::proxy::filter::Filter;
use crate::proxy::ours;
use crate::proxy::pgbench::{Load, Script, start_server};
use crate::schedule::Length;
use crate::table::Table;

pub async fn run(length: Length, filter: &Filter) -> Result<Vec<Table>> {
    let server = start_server(true, filter.branches).await?;
    let (_proxy, port) = ours::start(&filter.binary, server.port(), &[]).await?;
    let slice = length.or(0, 700).slice;
    let mut pair = Pair::new("fsync", "1,000 transactions", length, 7);
    for script in [Script::Insert, Script::TpcB] {
        for clients in [1, 16] {
            let load = Load { script, clients, protocol: filter.main_protocol() };
            let lap = async |port: &u16| {
                let window = load.start(*port).await?.watch(slice, || Ok(Vec::new())).await?;
                Ok(Duration::from_secs_f64(1000.0 / window.rate))
            };
            let row = format!("{} ×{clients}", script.name());
            pair.race(&row, &[server.port(), port], lap).await?;
        }
    }
    Ok(vec![pair.table])
}
