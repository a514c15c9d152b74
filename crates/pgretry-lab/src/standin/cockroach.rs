//! The stand-in for CockroachDB.

use super::without_xids::WithoutXids;
use crate::cluster::Cluster;
use crate::error::Result;
use crate::relay::{Difference, Disguise, Head, Relay, ServerError};

const VERSION: &str =
    "CockroachDB CCL v26.2.0 (x86_64-pc-linux-gnu, built 2026/04/27 12:00:00, go1.25.5)";

/// Where PostgreSQL keeps `autocommit_before_ddl`.
const SETTING: &str = "lab.autocommit_before_ddl";

/// A stand-in for CockroachDB: PostgreSQL with its version string and without xid functions.
///
/// Through [`url`](Self::url), `autocommit_before_ddl` is on: DDL commits the open transaction
/// first, and `SAVEPOINT` and `RELEASE` outside a transaction only warn. `SET LOCAL` turns it off.
/// That and the warnings need a simple query, in which the commit before DDL adds a reply of its own.
///
/// In a simple query, releasing a savepoint commits if its name starts with `cockroach_restart`, or
/// after `SET LOCAL force_savepoint_restart = on`.
///
/// Storage, locks and SQL syntax remain PostgreSQL's, and it does not report `crdb_version`.
///
/// ```no_run
/// # async fn example(cluster: pgretry_lab::Cluster) -> Result<(), pgretry_lab::Error> {
/// let cockroach = pgretry_lab::Cockroach::start(&cluster).await?;
/// let client = pgretry_lab::connect(&cockroach.url()).await?;
/// assert!(client.batch_execute("SELECT txid_current()").await.is_err());
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Cockroach(WithoutXids);

impl Cockroach {
    /// Sets it up in a new database of `cluster`.
    ///
    /// # Errors
    /// If the cluster is down.
    pub async fn start(cluster: &Cluster) -> Result<Self> {
        let refusal = ServerError::new("42883", "unknown function: %1$s()");
        let setting = Some((SETTING, "on".to_owned()));
        let disguise = Disguise {
            setting,
            dialect: Some(dialect),
            own_settings: &["force_savepoint_restart"],
            ..Disguise::default()
        };
        let sql = include_str!("cockroach.sql");
        WithoutXids::start(cluster, "cockroach", VERSION, refusal, sql, disguise).await.map(Self)
    }

    /// The URL for the client under test, through [`relay`](Self::relay).
    pub fn url(&self) -> String {
        self.0.relay.url()
    }

    /// The URL of the same database past the relay, for setting up and judging.
    pub fn direct_url(&self) -> String {
        self.0.direct_url.clone()
    }

    /// The relay, to inject [`errors`](Self::errors) and other faults with.
    pub fn relay(&self) -> &Relay {
        &self.0.relay
    }

    /// How many calls of xid functions it has refused.
    ///
    /// # Errors
    /// If the server's log cannot be read.
    pub fn xid_calls(&self) -> Result<u64> {
        self.0.xid_calls()
    }

    /// One error for each SQLSTATE that bears on retries. At a commit, 40001 means rolled back,
    /// XXA00 means that the rows were committed, and the others leave it open. The texts of 08006,
    /// class 58 and XXUUU are made up.
    pub fn errors() -> Vec<ServerError> {
        let error = ServerError::new;
        vec![
            error("40001", "restart transaction: TransactionRetryWithProtoRefreshError"),
            error("40003", "result is ambiguous"),
            error("08006", "connection failure"),
            error("57P01", "server is shutting down").fatal(),
            error("58C00", "range unavailable"),
            error("58C01", "failed connection between nodes"),
            error("XXA00", "transaction committed but schema change aborted with error: (23505)"),
            error("XXUUU", "uncategorized error"),
        ]
    }
}

fn dialect(statement: &Head, transaction: Option<&[Head]>) -> Option<Difference> {
    if let Some(on) = sets_autocommit(statement) {
        let value = if on { "on" } else { "off" };
        return Some(Difference::Replace(format!("SET LOCAL {SETTING} = {value}")));
    }
    match transaction {
        Some(earlier) if statement.is_ddl() => {
            let on = earlier.iter().rev().find_map(sets_autocommit).unwrap_or(true);
            on.then_some(Difference::CommitFirst)
        }
        Some(earlier) if releases_restart(statement, earlier) => {
            Some(Difference::Replace("COMMIT AND CHAIN".to_owned()))
        }
        None if statement.is("savepoint") || statement.is("release") => {
            let warn =
                "RAISE WARNING 'there is no transaction in progress' USING ERRCODE = '25P01'";
            Some(Difference::Replace(format!("DO $$ BEGIN {warn}; END $$")))
        }
        _ => None,
    }
}

fn releases_restart(statement: &Head, earlier: &[Head]) -> bool {
    let name = statement.word(if statement.is("release savepoint") { 2 } else { 1 });
    statement.is("release")
        && (name.is_some_and(|name| name.starts_with("cockroach_restart"))
            || earlier.iter().any(|head| head.is("set local force_savepoint_restart = on")))
}

fn sets_autocommit(statement: &Head) -> Option<bool> {
    let value = statement.word(4).filter(|_| statement.is("set local autocommit_before_ddl"))?;
    match value.trim_matches('\'') {
        "on" | "true" => Some(true),
        "off" | "false" => Some(false),
        _ => None,
    }
}
