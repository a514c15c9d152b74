//! pgbench on each route: its throughput, its latency, and what a transaction uses.

use std::time::Duration;

use anyhow::{Context, Result};
use pgretry_lab::Relay;

use super::filter::{Case, Filter, Kind, PROTOCOLS};
use super::pgbench::{Load, Script, Window, start_server};
use super::routes::{Route, Routes};
use crate::meter::{Subject, SystemCalls, system_calls_cell};
use crate::schedule::Length;
use crate::server::Server;
use crate::stats::{median, quantile, ratio};
use crate::table::Table;

pub const TABLE: &str = "proxy";
const CLIENTS: u16 = 16;
/// With more, the relay's CPU time would be measured, and not the distance.
const DISTANT_CLIENTS: u16 = 4;

struct Bench<'a> {
    server: Server,
    length: Length,
    filter: &'a Filter,
    ratios: Table,
    protocols: Table,
    usage: Table,
}

pub async fn run(fsync: bool, length: Length, filter: &Filter) -> Result<Vec<Table>> {
    let mut bench = Bench {
        server: start_server(fsync, filter.branches).await?,
        length,
        filter,
        ratios: Table::new(TABLE, "Route"),
        protocols: Table::new("proxy protocols", "pgretry"),
        usage: Table::new("proxy usage", "pgbench/proxy/server"),
    };
    let cases = [
        (Case::Select, Script::Select),
        (Case::Insert, Script::Insert),
        (Case::Tpcb, Script::TpcB),
    ];
    for (_, script) in cases.into_iter().filter(|(case, _)| filter.has(*case)) {
        bench.on_loopback(script).await?;
    }
    if filter.has(Case::Distant) {
        let relay = bench.server.distant().await?;
        bench.at_a_distance(&relay).await?;
    }
    let mut latency = Table::new("proxy latency", "Added µs, p50/p99");
    if filter.has(Case::Latency) {
        bench.latency(&mut latency).await?;
    }
    Ok(vec![bench.ratios, bench.protocols, latency, bench.usage])
}

impl<'a> Bench<'a> {
    fn load(&self, script: Script, clients: u16) -> Load<'a> {
        Load { script, clients, protocol: self.filter.main_protocol() }
    }

    async fn on_loopback(&mut self, script: Script) -> Result<()> {
        let routes = Routes::start(self.server.port(), Kind::Pgbouncer, self.filter).await?;
        let column = format!("{}, over PgBouncer", script.name());
        let laps =
            self.race(&routes.all, Kind::Pgbouncer, self.load(script, CLIENTS), &column).await?;
        for (route, laps) in routes.all.iter().zip(laps) {
            let each = |side: usize| median(laps.iter().map(|lap| lap.each[side]));
            let cpu = format!("{:.0}/{:.0}/{:.0}", each(0), each(1), each(2));
            self.usage.set(route.name(), &format!("{}, CPU µs", script.name()), cpu);
            let calls = self.system_calls(*route, script).await?.map(system_calls_cell).join("/");
            self.usage.set(route.name(), &format!("{}, system calls", script.name()), calls);
        }
        Ok(())
    }

    async fn at_a_distance(&mut self, relay: &Relay) -> Result<()> {
        let routes = Routes::start(relay.addr().port(), Kind::Direct, self.filter).await?;
        for script in [Script::Insert, Script::TpcB] {
            let column = format!("{} 1 ms away, over direct", script.name());
            self.race(&routes.all, Kind::Direct, self.load(script, DISTANT_CLIENTS), &column)
                .await?;
        }
        for route in &routes.all {
            let running = self.load(Script::TpcB, DISTANT_CLIENTS).start(route.port).await?;
            let gauge = || Ok(vec![relay.round_trips() as f64]);
            let trips = running.watch(Duration::from_millis(700), gauge).await?.each[0];
            self.usage.set(route.name(), "TPC-B, round trips", format!("{trips:.0}"));
        }
        Ok(())
    }

    /// Fills one column of ratios. Each window has the CPU time of pgbench, proxy and server.
    async fn race(
        &mut self,
        routes: &[Route],
        baseline: Kind,
        load: Load<'_>,
        column: &str,
    ) -> Result<Vec<Vec<Window>>> {
        eprintln!("{column}");
        let base = routes.iter().position(|route| route.kind == baseline).context("no baseline")?;
        let again = Route { kind: Kind::Again, ..routes[base] };
        let mut routes = routes.to_vec();
        routes.extend(self.filter.goes_through(Kind::Again).then_some(again));
        let schedule = self.length.or(7, 500);
        let lap = async |route: &Route| {
            let running = load.start(route.port).await?;
            let sides = [Some(running.processes()), route.proxy, Some(self.server.processes)];
            let cpu = || sides.iter().map(|side| side.map_or(Ok(0.0), Subject::cpu)).collect();
            running.watch(schedule.slice, cpu).await
        };
        let laps = schedule.interleave(&routes, lap).await?;
        let rates = |index: usize| laps[index].iter().map(|lap| lap.rate).collect::<Vec<_>>();
        self.ratios.set("Baseline, transactions/s", column, format!("{:.0}", median(rates(base))));
        for (index, route) in routes.iter().enumerate() {
            let cell =
                if index == base { "1.00".into() } else { ratio(&rates(index), &rates(base)) };
            self.ratios.set(route.name(), column, cell);
        }
        if let Some(ours) = routes.iter().position(|route| route.kind == Kind::Pgretry) {
            self.protocols.set(load.protocol, column, ratio(&rates(ours), &rates(base)));
            self.race_other_protocols([routes[ours], routes[base]], load, column).await?;
        }
        Ok(laps)
    }

    /// Only pgretry and its baseline, in that order.
    async fn race_other_protocols(
        &mut self,
        routes: [Route; 2],
        load: Load<'_>,
        column: &str,
    ) -> Result<()> {
        let schedule = self.length.or(5, 500);
        for protocol in PROTOCOLS {
            if protocol == load.protocol || !self.filter.speaks(protocol) {
                continue;
            }
            let lap = async |route: &Route| {
                let running = Load { protocol, ..load }.start(route.port).await?;
                Ok(running.watch(schedule.slice, || Ok(Vec::new())).await?.rate)
            };
            let rates = schedule.interleave(&routes, lap).await?;
            self.protocols.set(protocol, column, ratio(&rates[0], &rates[1]));
        }
        Ok(())
    }

    /// For each transaction, in pgbench, proxy and server.
    async fn system_calls(&self, route: Route, script: Script) -> Result<[Option<f64>; 3]> {
        let running = self.load(script, CLIENTS).start(route.port).await?;
        let sides = [Some(running.processes()), route.proxy, Some(self.server.processes)];
        let mut counters = sides.map(|side| side.and_then(Subject::system_calls));
        let read = |counter: &mut Option<_>| counter.as_mut().map_or(Ok(0.0), SystemCalls::so_far);
        let gauges = || counters.iter_mut().map(read).collect();
        let window = running.watch(Duration::from_millis(300), gauges).await?;
        Ok([0, 1, 2].map(|side| counters[side].as_ref().map(|_| window.each[side])))
    }

    /// With one client, since with more a latency is mostly the wait for a core.
    async fn latency(&self, table: &mut Table) -> Result<()> {
        let routes = Routes::start(self.server.port(), Kind::Direct, self.filter).await?;
        let schedule = self.length.or(3, 500);
        for script in [Script::Select, Script::TpcB] {
            eprintln!("{}, latency", script.name());
            let lap = async |route: &Route| {
                let running = self.load(script, 1).start(route.port).await?;
                let window = running.watch(schedule.slice, || Ok(Vec::new())).await?;
                Ok([0.5, 0.99].map(|share| quantile(window.latencies.clone(), share)))
            };
            let laps = schedule.interleave(&routes.all, lap).await?;
            let direct = &laps[0];
            let [p50, p99] = [0, 1].map(|at| median(direct.iter().map(|lap| lap[at])));
            table.set("Direct, in all", script.name(), format!("{p50:.0}/{p99:.0}"));
            for (route, laps) in routes.all.iter().zip(&laps).skip(1) {
                let added = |at: usize| median(laps.iter().zip(direct).map(|(a, b)| a[at] - b[at]));
                let cell = format!("{:+.0}/{:+.0}", added(0), added(1));
                table.set(route.name(), script.name(), cell);
            }
        }
        Ok(())
    }
}
