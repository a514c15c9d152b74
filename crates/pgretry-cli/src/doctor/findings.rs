//! From facts to findings. Whatever is not in order comes with its remedy.

use pgretry::{NodeReport, Witness};

use super::dumps;
use super::finding::{Finding, Level, ok, problem, warning};
use super::server::{BATCH_DETECTION, Server};
use crate::problem::Problem;

/// A process that uses the library keeps far fewer expired rows than this.
const LARGE_BACKLOG: u64 = 10_000;

/// The library words its problems as "what is wrong; what to do".
fn from_library(level: Level, topic: &'static str, sentence: &str) -> Finding {
    let (message, remedy) =
        sentence.split_once("; ").unwrap_or((sentence, "choose another witness"));
    Finding { level, ..warning(topic, message, remedy) }
}

pub(super) fn unreachable(why: &Problem) -> Finding {
    let remedy =
        why.remedy.unwrap_or("it took the connection and then failed; see the server's log");
    problem("connection", why.to_string(), remedy)
}

pub(super) fn of_node(report: &NodeReport, server: Result<&Server, &Problem>) -> Vec<Finding> {
    let version = server.map_or("", |server| server.setting("server_version"));
    let duty = if report.writable { "accepts writes" } else { "is read-only" };
    let mut findings = vec![ok("engine", format!("{} {version}, {duty}", report.engine))];
    findings
        .extend(server.ok().map(|s| ok("role", format!("{} in database {}", s.role, s.database))));
    findings.push(witness(report));
    findings.extend(owner(report));
    // The owner's finding has the reason why the tables are not used.
    if report.trust_problem.is_none() {
        findings.extend(tables(report));
    }
    findings.extend(protection(report));
    findings.extend(routines(report));
    findings.extend(grants(report));
    findings.extend(camo(report));
    match server {
        Ok(server) => {
            findings.extend(durability(server));
            findings.extend(replication(server).filter(|_| report.writable));
            findings.extend(timeouts(server));
            findings.extend(engine_settings(report, server));
            if report.tables_owner.is_some() {
                findings.push(dumps::finding(&server.schema, &server.shut_out_of_dumps));
            }
            findings.extend(server.publications.iter().flat_map(|p| p.findings(&server.schema)));
        }
        Err(why) => findings.push(warning(
            "settings",
            format!("they could not be read: {why}"),
            "let this role read pg_settings, pg_stat_replication and pg_publication",
        )),
    }
    findings
}

fn witness(report: &NodeReport) -> Finding {
    const TOPIC: &str = "witness";
    let remedy = match report.missing_grants[..] {
        _ if report.trust_problem.is_some() => "see the finding about the owner",
        [] => "run `pgretry ledger install` as the owner, with --grant and this role's name",
        _ => "see the finding about grants",
    };
    match &report.witness {
        Ok(Witness::Ledger) => {
            ok(TOPIC, "ledger: settles any commit in doubt, also after a crash or a failover")
        }
        Ok(Witness::Camo) => ok(TOPIC, "camo: the partner node settles a commit in doubt"),
        Ok(Witness::Xid) => warning(
            TOPIC,
            "xid: settles a commit in doubt, but may answer unknown after a crash or a failover",
            remedy,
        ),
        Ok(_) => warning(
            TOPIC,
            "none: work is applied at most once, but a commit in doubt stays unknown",
            match report.engine.capabilities() {
                can if !can.commits_rows_together => {
                    "make the work idempotent, since a worker commits apart from the coordinator"
                }
                can if can.has_commit_scopes => {
                    "use a CAMO commit scope, or the ledger under Quorum Commit"
                }
                _ => remedy,
            },
        ),
        Err(why) => from_library(Level::Problem, TOPIC, why),
    }
}

fn tables(report: &NodeReport) -> [Finding; 2] {
    let version = report.tables_version.unwrap_or_default();
    let ledger = match (&report.ledger_problem, report.backlog.unwrap_or_default()) {
        (Some(why), _) => from_library(Level::Warning, "ledger", why),
        (None, backlog) => {
            let message =
                format!("version {version}, usable by this role; expired rows: {backlog}");
            match backlog {
                LARGE_BACKLOG.. => {
                    warning("ledger", message, "run `pgretry ledger prune`, or schedule it")
                }
                _ => ok("ledger", message),
            }
        }
    };
    let keys = match &report.keys_problem {
        Some(why) => from_library(Level::Warning, "keys", why),
        None => ok("keys", "usable by this role"),
    };
    [ledger, keys]
}

fn owner(report: &NodeReport) -> Option<Finding> {
    const TOPIC: &str = "owner";
    let owner = report.tables_owner.as_ref()?;
    let Some(sentence) = &report.trust_problem else {
        return Some(ok(TOPIC, format!("{owner}, whom this login trusts")));
    };
    let sentence = format!("{owner}; this login uses neither the ledger nor keys: {sentence}");
    let (message, remedy) = sentence.rsplit_once("; ")?;
    Some(warning(TOPIC, message, remedy))
}

fn protection(report: &NodeReport) -> Option<Finding> {
    Some(from_library(Level::Warning, "protection", report.protection_problem.as_ref()?))
}

fn routines(report: &NodeReport) -> Option<Finding> {
    Some(from_library(Level::Warning, "routines", report.routines_problem.as_ref()?))
}

fn grants(report: &NodeReport) -> Option<Finding> {
    let message = "pgretry is installed, but this role lacks some of the rights to use it";
    let remedy = format!("have the tables' owner run:\n{}", report.missing_grants.join("\n"));
    (!report.missing_grants.is_empty()).then(|| problem("grants", message, &remedy))
}

fn camo(report: &NodeReport) -> Option<Finding> {
    let scope = report.commit_scope.as_deref().unwrap_or_default();
    Some(match (report.partner_ready?, report.may_degrade) {
        (false, _) => problem(
            "camo",
            format!(
                "the partner under scope {scope} is not connected and ready, so writes are refused"
            ),
            "bring the partner node back, and let it catch up",
        ),
        (true, Some(true)) => warning(
            "camo",
            format!(
                "the partner is ready, but scope {scope} may commit without it, so \"aborted\" proves nothing"
            ),
            "use a CAMO scope without DEGRADE, and let this role read bdr.commit_scopes",
        ),
        (true, _) => ok("camo", format!("the partner under scope {scope} is connected and ready")),
    })
}

fn durability(server: &Server) -> Option<Finding> {
    // Distributed engines make a commit durable in a layer of their own.
    server.standbys?;
    let off =
        ["fsync", "synchronous_commit"].into_iter().filter(|name| server.setting(name) == "off");
    Some(match off.collect::<Vec<_>>().join(" and ") {
        off if off.is_empty() => ok("durability", "a commit is on disk before it is reported"),
        off => warning(
            "durability",
            format!("with {off} off, a crash can lose work that was reported as committed"),
            &format!("turn {off} on"),
        ),
    })
}

fn replication(server: &Server) -> Option<Finding> {
    const TOPIC: &str = "replication";
    let (connected, synchronous) = server.standbys?;
    let names = server.setting("synchronous_standby_names");
    let mode = server.setting("synchronous_commit");
    let waits = !names.is_empty() && !matches!(mode, "off" | "local");
    Some(match (waits, connected, synchronous) {
        (true, _, 0) => problem(
            TOPIC,
            format!("commits wait for the standby {names}, and none is connected"),
            "start the standby, or change synchronous_standby_names",
        ),
        (true, ..) => ok(TOPIC, format!("synchronous: commits wait for {names}")),
        (false, 0, _) if names.is_empty() => ok(TOPIC, "no standby is connected"),
        (false, ..) => warning(
            TOPIC,
            "asynchronous: a failover can lose work that was reported as committed",
            "name a standby in synchronous_standby_names, and keep synchronous_commit on",
        ),
    })
}

fn engine_settings(report: &NodeReport, server: &Server) -> impl Iterator<Item = Finding> {
    const TOPIC: &str = "settings";
    let early = report.engine.capabilities().early_commit_setting;
    let early = early.filter(|name| server.setting(name) == "on").map(|name| {
        let message =
            format!("with {name} on, work can commit before COMMIT, and is not protected");
        warning(TOPIC, message, &format!("turn {name} off for this role"))
    });
    let batches = server.setting(BATCH_DETECTION).starts_with("ignore_batch").then(|| {
        problem(
            TOPIC,
            format!(
                "under this {BATCH_DETECTION}, an autocommit write can commit before the proxy's marker, \
                 and so be applied twice"
            ),
            &format!("set {BATCH_DETECTION} to detect_by_peeking"),
        )
    });
    early.into_iter().chain(batches)
}

/// A lost connection can leave its session alive, with its locks, until one of these ends it.
fn timeouts(server: &Server) -> [Finding; 3] {
    let check = |when: &str, settings: &[&str], remedy| {
        let limits: Vec<_> = settings.iter().filter_map(|name| server.limit(name)).collect();
        match limits.join(", ") {
            none if none.is_empty() => {
                warning("timeouts", format!("nothing soon ends {when}"), remedy)
            }
            limits => ok("timeouts", format!("{limits} ends {when}")),
        }
    };
    [
        check(
            "a lost client's open transaction, which keeps its locks",
            &["idle_in_transaction_session_timeout", "transaction_timeout"],
            "ALTER ROLE ... SET idle_in_transaction_session_timeout = '30s'",
        ),
        check(
            "a lost client's running statement",
            &["client_connection_check_interval", "statement_timeout", "transaction_timeout"],
            "set client_connection_check_interval = '5s' (PostgreSQL 14 or later), or a statement_timeout",
        ),
        check(
            "a connection whose client has vanished",
            &["tcp_keepalives_idle", "tcp_user_timeout"],
            "set tcp_keepalives_idle = '60s' and tcp_keepalives_interval = '10s'",
        ),
    ]
}

pub(super) fn of_cluster(reports: &[&NodeReport], named: usize) -> Vec<Finding> {
    let writable: Vec<_> = reports.iter().filter(|report| report.writable).collect();
    let count = format!("{named} named, {} reached, {} writable", reports.len(), writable.len());
    let mut findings = vec![match writable[..] {
        [] if reports.is_empty() => problem("nodes", count, "mend the connection first"),
        [] if reports.len() < named => problem(
            "nodes",
            count,
            "the primary may be a node that was not reached; mend that first",
        ),
        [] => problem("nodes", count, "name the primary among the hosts"),
        [first, _, ..] if first.engine.capabilities().is_postgres_server => warning(
            "nodes",
            format!("{count}: on two primaries, work can be applied twice"),
            "make sure that these hosts lead to one and the same server",
        ),
        _ => ok("nodes", count),
    }];
    if named < 2 && reports.iter().any(|report| report.witness == Ok(Witness::Camo)) {
        let message = "the CAMO partner is not among the nodes, so nobody can be asked";
        findings.push(warning("camo", message, "name the partner as a second host"));
    }
    findings
}
