//! Throughput against the bare driver's, when nothing goes wrong.

mod chart;
mod contenders;
mod drivers;
mod load;
mod results;

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use pgretry_lab::Relay;

use self::load::Load;
use self::results::{Group, Run};
use crate::race::{Contender, Lap, Schedule, race};
use crate::server;

const LATENCY: Duration = Duration::from_millis(1);

pub async fn run(fsync: bool, schedule: Schedule, chart: Option<&Path>) -> Result<()> {
    let cluster = server::start(fsync).await?;
    let admin = cluster.connect().await?;
    let relay = Relay::start(&cluster.url()).await?;
    relay.set_latency(LATENCY);
    let mut groups = Vec::new();
    for (link, url) in [("loopback", cluster.url()), ("1 ms of latency", relay.url())] {
        for load in [Load::Read, Load::Statement, Load::Insert, Load::TpcB] {
            admin.batch_execute(load::TABLES).await?;
            let mut runs = Vec::new();

            let pool = server::sqlx(&url)?;
            let mut all = contenders::on_any_driver(&pool, load, &admin).await?;
            all.splice(2..2, contenders::only_on_sqlx(&pool, load));
            runs.extend(measure("sqlx", &all, schedule).await?);
            pool.close().await;

            let all = contenders::on_any_driver(&server::deadpool(&url)?, load, &admin).await?;
            runs.extend(measure("tokio-postgres", &all, schedule).await?);

            let group = Group { title: format!("{}, {link}", load.name()), load, runs };
            println!("\n## {}\n\n{}", group.title, group.table());
            groups.push(group);
        }
    }
    chart.map_or(Ok(()), |path| chart::draw(path, &groups))
}

/// A rate is over all rounds together, since a median would leave out the rounds that pruned.
async fn measure(driver: &str, contenders: &[Contender], schedule: Schedule) -> Result<Vec<Run>> {
    let mut runs = Vec::new();
    for callers in [1, 16] {
        let laps = race(contenders, callers, schedule).await?;
        let rates = contenders.iter().zip(laps).map(|(c, laps)| (c.name, Lap::sum(&laps).rate()));
        runs.push(Run { title: format!("{driver}, {callers}"), rates: rates.collect() });
    }
    Ok(runs)
}
