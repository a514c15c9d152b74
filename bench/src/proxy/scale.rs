//! How the proxy's time and memory grow when its work is ten times as large.

use std::pin::pin;

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use pgretry_lab::{PgBouncer, connect};
use tokio_postgres::Client;

use super::filter::{Case, Filter};
use super::ours;
use super::pgbench::{Load, Script, start_server};
use super::routes::url;
use crate::table::Table;

#[derive(Clone, Copy)]
enum Work {
    /// Each has read this many bytes, and stays connected.
    IdleClients(i32),
    Statements,
    Rows,
    OneValue,
}

const WORK: [(Case, &str, Work, i32); 5] = [
    (Case::Clients, "Idle clients", Work::IdleClients(1), 500),
    (Case::Clients, "Idle clients that read 50 kB", Work::IdleClients(50_000), 500),
    (Case::Statements, "Statements in a transaction", Work::Statements, 2000),
    (Case::Results, "Rows of 100 bytes", Work::Rows, 200_000),
    (Case::Results, "Megabytes in one value", Work::OneValue, 10),
];

pub async fn run(fsync: bool, filter: &Filter) -> Result<Vec<Table>> {
    let server = start_server(fsync, 1).await?;
    // It stands in for a server that takes thousands of connections.
    let roomy = PgBouncer::start_with(&server.url(), &[("max_client_conn", "6000")]).await?;
    let mut table = Table::new("scale", "Small/large");
    for (_, name, work, small) in WORK.into_iter().filter(|(case, ..)| filter.has(*case)) {
        eprintln!("{name}");
        let upstream = match work {
            Work::IdleClients(_) => roomy.addr().port(),
            _ => server.port(),
        };
        let measure = async |size| {
            let (proxy, port) = ours::start(&filter.binary, upstream, &[]).await?;
            let before = proxy.processes().cpu()?;
            let clients = work.run(port, size).await?;
            let used = (proxy.processes().cpu()? - before, proxy.processes().memory()?.peak);
            drop(clients);
            anyhow::Ok(used)
        };
        let large = small * 10;
        let (few, many) = (measure(small).await?, measure(large).await?);
        table.set(name, "Size", format!("{small}/{large}"));
        table.set(name, "CPU, ms", format!("{:.0}/{:.0}", few.0 / 1e3, many.0 / 1e3));
        table.set(name, "Peak resident MB", format!("{:.0}/{:.0}", few.1, many.1));
    }
    if filter.has(Case::Select) {
        report_threads(filter, server.port()).await?;
    }
    Ok(vec![table])
}

async fn report_threads(filter: &Filter, upstream: u16) -> Result<()> {
    let (proxy, port) = ours::start(&filter.binary, upstream, &[]).await?;
    Load { script: Script::Select, clients: 16, protocol: filter.main_protocol() }
        .run(port, 2000)?;
    let threads = proxy.processes().cpu_by_thread()?;
    let total = threads.iter().sum();
    let shares: Vec<_> = threads
        .iter()
        .map(|time| format!("{:.0}%", 100.0 * time.div_duration_f64(total)))
        .collect();
    let cores = std::thread::available_parallelism()?;
    println!("On {cores} cores, the proxy's threads shared its work so: {}.\n", shares.join(", "));
    Ok(())
}

impl Work {
    /// Gives the clients, which are still connected.
    async fn run(self, port: u16, size: i32) -> Result<Vec<Client>> {
        if let Self::IdleClients(bytes) = self {
            let log_in = async |_| {
                let client = connect(&url(port)).await?;
                client.batch_execute(&format!("SELECT repeat('x', {bytes})")).await?;
                anyhow::Ok(client)
            };
            return stream::iter(0..size).map(log_in).buffer_unordered(16).try_collect().await;
        }
        // In a transaction, so that the proxy records it for a replay.
        let client = connect(&url(port)).await?;
        client.batch_execute("BEGIN").await?;
        match self {
            Self::Rows => read(&client, size, 100).await?,
            Self::OneValue => read(&client, 1, size * 1_000_000).await?,
            _ => {
                let insert =
                    client.prepare("INSERT INTO pgbench_history (aid) VALUES ($1)").await?;
                for number in 0..size {
                    client.execute(&insert, &[&number]).await?;
                }
            }
        }
        client.batch_execute("COMMIT").await?;
        Ok(vec![client])
    }
}

async fn read(client: &Client, rows: i32, width: i32) -> Result<()> {
    let sql = "SELECT repeat('x', $2) FROM generate_series(1, $1)";
    let (mut result, mut bytes) = (pin!(client.query_raw(sql, [rows, width]).await?), 0);
    while let Some(row) = result.try_next().await? {
        bytes += row.get::<_, &str>(0).len();
    }
    ensure!(bytes == rows as usize * width as usize, "only {bytes} bytes arrived");
    Ok(())
}
