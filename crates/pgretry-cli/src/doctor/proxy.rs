//! What the proxy can and cannot protect on one node.

use pgretry::{Engine, NodeReport, Witness};
use pgretry_connect::{Login, Settings};
use pgretry_core::capabilities::Ddl;
use pgretry_proxy::{RoutineScan, scan_routines};

use super::finding::{Finding, ok, warning};
use crate::connect::Node;
use crate::proxy::flags::servers;

const TOPIC: &str = "proxy";
/// How many routines a finding names. The JSON report has all.
const MAX_NAMED: usize = 20;

pub(super) async fn ask(
    settings: &Settings,
    index: usize,
    engine: Engine,
    node: &Node,
) -> anyhow::Result<RoutineScan> {
    let (config, login) = (servers(settings)?, Login::new(settings)?);
    scan_routines(&config, index, engine, &login, node.password()).await.map_err(anyhow::Error::msg)
}

/// None is a problem, since the application may not use the proxy.
pub(super) fn findings(report: &NodeReport, scan: &anyhow::Result<RoutineScan>) -> Vec<Finding> {
    let scan = match scan {
        Ok(scan) => scan,
        Err(why) => {
            let remedy = "mend that before you use the proxy; the library does not need it";
            return vec![warning(TOPIC, format!("it could not look at this node: {why}"), remedy)];
        }
    };
    let mut findings = vec![commits(report), ok(TOPIC, limits(report.engine))];
    findings.extend(trades(report.engine));
    if scan.needs_own_user {
        let refused =
            if scan.needs_trust { "its clients" } else { "clients of other system users" };
        findings.push(warning(
            TOPIC,
            format!(
                "the server asks this role for no password, so the proxy would refuse {refused}"
            ),
            "have the server ask for one, or start the proxy with --users or --trust-clients",
        ));
    }
    if scan.pinning.is_empty() {
        findings.push(ok(TOPIC, "no routine pins a session"));
    } else {
        findings.push(warning(
            TOPIC,
            format!("a session ends with its connection once it calls {}", list(&scan.pinning)),
            "call them in sessions of their own, or use transaction-level locks and SET LOCAL",
        ));
    }
    if !scan.unreplayable.is_empty() {
        findings.push(warning(
            TOPIC,
            format!("a transaction is not replayed once it calls {}", list(&scan.unreplayable)),
            "retry those transactions in the application after 40001",
        ));
    }
    findings
}

fn commits(report: &NodeReport) -> Finding {
    let remedy = "see the finding about the witness";
    let replays = "it replays conflicts and lost connections";
    match report.witness {
        Ok(Witness::Ledger) => ok(TOPIC, format!("{replays}, and settles commits in doubt")),
        Ok(Witness::Xid) => {
            let but = "a commit in doubt during a crash or failover may give 08007";
            warning(TOPIC, format!("{replays}, but {but}"), remedy)
        }
        Ok(Witness::Camo) => {
            let but = "an autocommit write in doubt gives 08007";
            warning(TOPIC, format!("{replays}, but {but}"), "write between BEGIN and COMMIT")
        }
        _ => warning(TOPIC, format!("{replays}, but a commit in doubt gives 08007"), remedy),
    }
}

fn limits(engine: Engine) -> &'static str {
    match engine.capabilities().ddl {
        Ddl::RollsBack => {
            "it passes on unprotected: autocommit CALL, DO and DDL, and two-phase commit"
        }
        _ => "it passes on unprotected: all DDL, autocommit CALL and DO, and two-phase commit",
    }
}

/// Where the engine's habits leave a choice to the operator.
fn trades(engine: Engine) -> impl Iterator<Item = Finding> {
    let can = engine.capabilities();
    let single_row = can.has_single_row_path.then_some(
        "an autocommit write to one row keeps the fast path of one consensus round, so its lost \
         reply gives 08007; --protect-single-row settles it, as a distributed transaction of about \
         three rounds",
    );
    let drivers = can
        .has_smart_drivers
        .then_some("a smart driver goes round it, unless its load-balance setting is false");
    single_row.into_iter().chain(drivers).map(|message| ok(TOPIC, message))
}

fn list(names: &[String]) -> String {
    let (named, rest) = names.split_at(names.len().min(MAX_NAMED));
    let more = if rest.is_empty() { String::new() } else { format!(" or {} more", rest.len()) };
    format!("{}{more}", named.join(", "))
}
