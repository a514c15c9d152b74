//! `pgretry doctor`

pub(crate) mod dumps;
mod finding;
mod findings;
mod proxy;
pub(crate) mod publications;
mod server;

use std::slice;

use futures_util::future::join_all;
use pgretry::{NodeReport, Witness};
use pgretry_proxy::RoutineScan;
use serde_json::{Value, json};

use self::finding::{Finding, Level};
use self::server::Server;
use crate::connect::{self, Node};
use crate::database::{self, DatabaseArgs};
use crate::exit::Exit;
use crate::output::{self, BAD, DOUBTFUL, Format, GOOD, PLAIN};

/// Say what this server is, what pgretry can promise on it, and what to change
///
/// It only reads. Run it as the role that your application uses.
#[derive(clap::Args)]
#[command(after_help = "\
Example:
  pgretry doctor --url postgres://app@db1,db2/shop

Exit codes: 0 no problem (there may be warnings), 1 a problem, 2 wrong usage.")]
pub(crate) struct Args {
    /// The witness that your application asks for
    #[arg(long, default_value = "auto", value_parser = database::witness())]
    witness: Witness,

    #[command(flatten)]
    database: DatabaseArgs,
}

struct Examined {
    name: String,
    report: Option<NodeReport>,
    server: Option<Server>,
    scan: Option<RoutineScan>,
    findings: Vec<Finding>,
}

pub(crate) async fn run(args: &Args, format: Format) -> anyhow::Result<Exit> {
    let nodes = args.database.server.nodes()?;
    let db = args.database.builder(nodes.iter().map(Node::pool))?.witness(args.witness).build()?;
    let patience = args.database.policy.load()?.limits().checkout_timeout;
    let settings = args.database.server.settings()?;
    let examine = async |(index, (node, report)): (usize, (&Node, Result<NodeReport, _>))| {
        let mut scan = None;
        let (report, server, findings) = match report {
            Ok(report) => {
                let server =
                    Server::read(node, report.engine, &args.database.schema, patience).await;
                let mut findings = findings::of_node(&report, server.as_ref());
                if report.writable && server.is_ok() {
                    let asked = proxy::ask(&settings, index, report.engine, node).await;
                    findings.extend(proxy::findings(&report, &asked));
                    scan = asked.ok();
                }
                (Some(report), server.ok(), findings)
            }
            Err(failure) => {
                let why = connect::problem(&failure, slice::from_ref(node));
                (None, None, vec![findings::unreachable(&why)])
            }
        };
        Examined { name: node.name(), report, server, scan, findings }
    };
    let nodes = join_all(nodes.iter().zip(db.inspect().await).enumerate().map(examine)).await;
    let reports: Vec<_> = nodes.iter().filter_map(|node| node.report.as_ref()).collect();
    let cluster = findings::of_cluster(&reports, nodes.len());

    let mut all = nodes.iter().flat_map(|node| &node.findings).chain(&cluster);
    let healthy = all.all(|finding| finding.level != Level::Problem);
    match format {
        Format::Text => {
            nodes.iter().for_each(|node| print(&format!("Node {}", node.name), &node.findings));
            print("Cluster", &cluster);
        }
        Format::Json => {
            let nodes: Vec<_> = nodes.iter().map(Examined::to_json).collect();
            output::json(&json!({ "healthy": healthy, "nodes": nodes, "findings": cluster }));
        }
    }
    Ok(if healthy { Exit::Success } else { Exit::Failure })
}

impl Examined {
    fn to_json(&self) -> Value {
        let (report, server) = (self.report.as_ref(), self.server.as_ref());
        json!({
            "node": self.name,
            "engine": report.map(|report| report.engine.as_str()),
            "writable": report.map(|report| report.writable),
            "role": server.map(|server| &server.role),
            "witness": report.and_then(|report| Some(report.witness.as_ref().ok()?.as_str())),
            "tables_version": report.and_then(|report| report.tables_version),
            "tables_owner": report.and_then(|report| report.tables_owner.as_ref()),
            "trusts_owner": report.and_then(|report| report.tables_owner.as_ref().map(|_| report.trust_problem.is_none())),
            "missing_grants": report.map(|report| &report.missing_grants),
            "backlog": report.and_then(|report| report.backlog),
            "pinning_routines": self.scan.as_ref().map(|scan| &scan.pinning),
            "unreplayable_routines": self.scan.as_ref().map(|scan| &scan.unreplayable),
            "findings": self.findings,
        })
    }
}

fn print(title: &str, findings: &[Finding]) {
    output::labelled(PLAIN, title, "");
    for Finding { level, topic, message, remedy } in findings {
        let (style, label) = match level {
            Level::Ok => (GOOD, "ok"),
            Level::Warning => (DOUBTFUL, "warning"),
            Level::Problem => (BAD, "problem"),
        };
        let message = output::one_line(message);
        output::labelled(style, format!("  {label:<9}"), format!("{topic:<13}{message}"));
        if let Some(remedy) = remedy {
            let remedy = remedy.replace('\n', &format!("\n{:26}", ""));
            output::line(format_args!("{:24}Remedy: {remedy}", ""));
        }
    }
}
