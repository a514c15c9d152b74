//! A report on each node, for start-up checks and `pgretry doctor`.

use std::sync::Arc;

use futures_util::future::join_all;
use pgretry_cluster::database::{
    Chosen, CommitFacts, Database, DatabaseInfo, VERSION, check_quorum, choose_witness,
    count_expired, default_scope, missing_grants,
};
use pgretry_cluster::error::{Details, Fault};
use pgretry_cluster::nodes::{AdminConn, Route};
use pgretry_cluster::settings::Witness;
use pgretry_cluster::witness::camo;
use pgretry_core::{Engine, Outcome};

use crate::error::Failure;

const BACKLOG_COUNTED: u64 = 100_000;
const ABSENT_ROUTINES: &str = "some of the SQL routines for keys and tickets are not installed, or \
    are out of date; have the tables' owner run `pgretry ledger install` on the primary, with --grant for each role";

/// What [`Db::inspect`](crate::Db::inspect) found on one node. Each problem is a sentence that
/// names its remedy.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeReport {
    /// The kind of server.
    pub engine: Engine,
    /// Whether it accepts writes.
    pub writable: bool,
    /// The witness that a transaction would use, or why the one asked for cannot work.
    pub witness: Result<Witness, String>,
    /// The format of pgretry's tables, if they exist and this role can read that.
    pub tables_version: Option<u32>,
    /// Why this role cannot use the ledger.
    pub ledger_problem: Option<String>,
    /// Why this role cannot use idempotency keys.
    pub keys_problem: Option<String>,
    /// Set if the tables are there without all of this release's SQL routines. Calls work without
    /// them, but other languages cannot use keys or settle tickets.
    pub routines_problem: Option<String>,
    /// The role that owns the tables, or else their schema.
    pub tables_owner: Option<String>,
    /// Set if a role that this login does not trust could put code behind the tables, which are then
    /// left alone. See [`Builder::trust_role`](crate::Builder::trust_role).
    pub trust_problem: Option<String>,
    /// Set if the tables work, but others than their owner can change or remove live rows.
    pub protection_problem: Option<String>,
    /// The GRANT statements that this role lacks, for the tables' owner to run. It is empty if
    /// nothing is installed.
    pub missing_grants: Vec<String>,
    /// The expired rows that await pruning, counted up to 100,000 in each table. On YugabyteDB and
    /// CockroachDB, they are counted among each table's first 100,000 rows.
    pub backlog: Option<u64>,
    /// On PGD, the commit scope that a transaction would run under.
    pub commit_scope: Option<String>,
    /// Under CAMO, whether the partner is connected and ready.
    pub partner_ready: Option<bool>,
    /// Under CAMO, whether the scope may commit without the partner.
    pub may_degrade: Option<bool>,
}

pub(crate) async fn report_nodes(database: &Database) -> Vec<Result<NodeReport, Failure>> {
    let reports = join_all(database.routes.all().iter().map(|route| report(database, route))).await;
    let failure = |fault| Failure::new(Details::of(fault, Outcome::NotCommitted));
    reports.into_iter().map(|report| report.map_err(failure)).collect()
}

async fn report(database: &Database, route: &Arc<Route>) -> Result<NodeReport, Fault> {
    let config = &database.cluster.config;
    let mut conn = AdminConn::pooled(route).await?;
    let info = database.read_info(&mut conn).await?;
    let chosen = choose_witness(config, &info, CommitFacts::default());
    let (partner_ready, may_degrade) = match chosen {
        Ok(Chosen::Camo { may_degrade, .. }) => {
            (Some(camo::partner_ready(&mut conn).await?), Some(may_degrade))
        }
        _ => (None, None),
    };
    let DatabaseInfo { node, installed, .. } = &info;
    let not_quorum = check_quorum(config, node, None).err();
    let backlog =
        count_expired(&mut conn, &database.tables, installed, node.engine, BACKLOG_COUNTED).await?;
    let missing_grants = missing_grants(&mut conn, &database.tables, &info).await?;
    let routines_are_absent = installed.lacks_routines(node.engine) && missing_grants.is_empty();
    Ok(NodeReport {
        engine: node.engine,
        writable: node.writable,
        witness: chosen.map(Chosen::witness),
        tables_version: installed.version,
        ledger_problem: not_quorum.clone().or(installed.ledger.clone().err()),
        keys_problem: not_quorum.or(installed.keys.clone().err()),
        routines_problem: routines_are_absent.then(|| ABSENT_ROUTINES.to_owned()),
        tables_owner: installed.owner.clone(),
        trust_problem: installed.distrust.clone(),
        protection_problem: protection_problem(&info),
        missing_grants,
        backlog,
        commit_scope: default_scope(config, node).map(str::to_owned),
        partner_ready,
        may_degrade,
    })
}

fn protection_problem(DatabaseInfo { node, installed, .. }: &DatabaseInfo) -> Option<String> {
    const RISK: &str =
        "a granted role can change or delete a live marker or key, and so have work applied twice";
    const REMEDY: &str = "have the tables' owner run `pgretry ledger install` on the primary";
    let version = installed.version.filter(|version| installed.complete && *version <= VERSION)?;
    match node.can() {
        can if !can.has_postgres_catalog => {
            let title = can.title;
            Some(format!("on {title} {RISK}; grant the tables only to roles that you trust"))
        }
        can if can.is_postgres_server && version < VERSION => Some(format!(
            "the tables have format {version}, so {RISK}, and their SQL routines resolve names \
             through their caller's search_path; {REMEDY}"
        )),
        _ if version < VERSION => {
            Some(format!("the tables have format {version}, so {RISK}; {REMEDY}"))
        }
        _ if installed.is_protected => None,
        _ => Some(format!(
            "a trigger of the tables is missing or off, or another role may replace it, so {RISK}; {REMEDY}"
        )),
    }
}
