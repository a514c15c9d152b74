//! What is known of one database on one node.

use std::time::Duration;

use pgretry_core::Engine;
use tokio::time::Instant;

use super::Installed;
use super::expired::count_expired;
use super::tables::Tables;
use crate::error::Fault;
use crate::nodes::{AdminConn, Look, NodeInfo};
use crate::sql::{Sql, json};

const TRUSTED_FOR: Duration = Duration::from_secs(60);
/// For a reading that found something in the way.
const BRIEFLY: Duration = Duration::from_secs(1);
/// How many rows of each table are read to find out whether pruning is due.
const BACKLOG_SAMPLE: u64 = 100;

const REMEDY: &str = "pgretry could not look at the server; its role must be able to read \
    pg_catalog and pgretry's tables";

pub struct DatabaseInfo {
    pub node: NodeInfo,
    pub installed: Installed,
    /// Why the server could not be looked at. All else is then a guess.
    pub problem: Option<String>,
    /// What the server was then, so that the watch can tell when it has been replaced.
    pub(super) look: Option<Look>,
    /// There are rows to prune.
    pub(super) backlog: bool,
    /// The server's clock, and ours at that time.
    clock: (f64, Instant),
}

impl DatabaseInfo {
    /// `pooled` is an earlier reading. It tells what the pool's hooks set, which `conn` may lack.
    pub(super) async fn read(
        conn: &mut AdminConn,
        tables: &Tables,
        declared: Option<Engine>,
        pooled: Option<&Self>,
    ) -> Result<Self, Fault> {
        let reading = async {
            conn.begin_queries().await?;
            let node = NodeInfo::read(conn, declared, pooled.map(|info| &info.node)).await?;
            let look = Some(conn.examine_after(&node).await?);
            let sql = format!(
                "SELECT json_build_array(date_part('epoch', clock_timestamp()), {})::text",
                tables.access_sql(pooled.map(|info| &info.installed))
            );
            let reply = json(conn.text(&sql, &[]).await?);
            let seconds = reply[0].as_f64().ok_or_else(|| Fault::odd_reply("its clock"))?;
            let clock = (seconds, Instant::now());
            let installed = Installed::read(conn, tables, node.engine, &reply[1]).await?;
            let expired =
                count_expired(conn, tables, &installed, node.engine, BACKLOG_SAMPLE).await?;
            conn.end_queries().await?;
            Ok(Self { node, installed, look, problem: None, backlog: expired > Some(0), clock })
        };
        reading.await.map_err(|fault: Fault| fault.in_own_sql(REMEDY))
    }

    /// Lets the calls go on without a witness, as they would without pgretry.
    pub(super) fn blind(declared: Option<Engine>, fault: &Fault) -> Self {
        let problem = format!("{REMEDY} (SQLSTATE {})", fault.sqlstate().unwrap_or("none"));
        let engine = declared.unwrap_or_default();
        let xid_problem = Some(REMEDY);
        Self {
            node: NodeInfo { engine, writable: true, xid_problem, ..NodeInfo::default() },
            installed: Installed::unknown(&problem),
            problem: Some(problem),
            look: None,
            backlog: false,
            clock: (0.0, Instant::now()),
        }
    }

    /// The server's clock now, in whole UTC seconds.
    pub(crate) fn server_time(&self) -> u64 {
        (self.clock.0 + self.clock.1.elapsed().as_secs_f64()) as u64
    }

    pub(super) fn trusted_for(&self) -> Duration {
        if self.problem.is_some() || self.installed.is_locked() { BRIEFLY } else { TRUSTED_FOR }
    }
}
