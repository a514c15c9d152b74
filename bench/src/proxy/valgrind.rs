//! The proxy's allocations and instructions, which no other load on the machine changes.

use anyhow::{Context, Result};
use rustix::process::Signal;

use super::filter::{Case, Filter};
use super::ours;
use super::pgbench::{Load, Script, start_server};
use crate::table::Table;

/// The difference between two runs leaves out starting, logging in and stopping.
const TRANSACTIONS: [u32; 2] = [100, 600];

struct Tool {
    column: &'static str,
    command: &'static [&'static str],
    /// What stands before the figure in its summary.
    label: &'static str,
}

const TOOLS: [Tool; 2] = [
    Tool {
        column: "Allocations",
        command: &["valgrind", "--tool=memcheck", "--undef-value-errors=no", "--leak-check=no"],
        label: "total heap usage:",
    },
    Tool {
        column: "Instructions",
        command: &["valgrind", "--tool=cachegrind", "--cache-sim=no"],
        label: "refs:",
    },
];

pub async fn run(fsync: bool, filter: &Filter) -> Result<Vec<Table>> {
    let server = start_server(fsync, 1).await?;
    let mut table = Table::new("valgrind", "In the proxy");
    let cases = [(Case::Select, Script::Select), (Case::Tpcb, Script::TpcB)];
    for (_, script) in cases.into_iter().filter(|(case, _)| filter.has(*case)) {
        eprintln!("{}, under Valgrind", script.name());
        let load = Load { script, clients: 1, protocol: filter.main_protocol() };
        for tool in TOOLS {
            let total = async |transactions| {
                let (mut proxy, port) =
                    ours::start(&filter.binary, server.port(), tool.command).await?;
                load.run(port, transactions)?;
                proxy.signal(Signal::TERM)?;
                proxy.finish()?;
                let output = proxy.output();
                figure(&output, tool.label).with_context(|| format!("Valgrind said:\n{output}"))
            };
            let [few, many] = TRANSACTIONS;
            let each = (total(many).await? - total(few).await?) / f64::from(many - few);
            table.set(script.name(), tool.column, format!("{:.0}", each.max(0.0)));
        }
    }
    Ok(vec![table])
}

fn figure(output: &str, label: &str) -> Option<f64> {
    output.split_once(label)?.1.split_whitespace().next()?.replace(',', "").parse().ok()
}
