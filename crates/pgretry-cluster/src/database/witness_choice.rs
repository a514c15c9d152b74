//! Which witness a commit gets, in the library and in the proxy alike.

use pgretry_core::capabilities::Ddl;
use pgretry_core::{Effect, ScopeRule};

use super::{DatabaseInfo, Installation};
use crate::error::Fault;
use crate::nodes::NodeInfo;
use crate::settings::{ClusterConfig, Witness};

/// After this many refusals the ledger is given up, and after one more, any witness.
const LEDGER_TRIES: u32 = 2;

const ROWS_COMMIT_APART: &str = "on Citus a worker can commit the work while the coordinator loses \
    pgretry's row; if no distributed table is ever written, declare the engine to be PostgreSQL";

/// What is known of a commit when its witness is chosen.
#[derive(Clone, Copy)]
pub struct CommitFacts<'a> {
    pub effect: Effect,
    /// The commit scope that the call has named.
    pub scope: Option<&'a str>,
    /// It ends a transaction block, and is no autocommit statement.
    pub in_block: bool,
    /// The transaction is READ ONLY, so that it could not write a marker.
    pub read_only: bool,
    /// The session has changed its authorization, and cannot step into the tables' role.
    pub is_another_user: bool,
    /// It is known to have run DDL.
    pub has_ddl: bool,
    /// How often the server has refused this commit's witness.
    pub refusals: u32,
}

impl Default for CommitFacts<'_> {
    /// An ordinary transaction, which must be applied at most once.
    fn default() -> Self {
        Self {
            effect: Effect::AtMostOnce,
            scope: None,
            in_block: true,
            read_only: false,
            is_another_user: false,
            has_ddl: false,
            refusals: 0,
        }
    }
}

#[derive(Clone, Copy)]
pub enum Chosen<'a> {
    Nobody,
    Ledger(&'a Installation),
    Xid,
    Camo { scope: &'a str, may_degrade: bool },
}

impl Chosen<'_> {
    pub fn witness(self) -> Witness {
        match self {
            Self::Nobody => Witness::None,
            Self::Ledger(_) => Witness::Ledger,
            Self::Xid => Witness::Xid,
            Self::Camo { .. } => Witness::Camo,
        }
    }
}

/// The strongest witness that the commit needs and can have. The error says why the one that was
/// asked for by name cannot work on this node.
pub fn choose_witness<'a>(
    config: &'a ClusterConfig,
    info: &'a DatabaseInfo,
    commit: CommitFacts<'a>,
) -> Result<Chosen<'a>, String> {
    let needed = match (commit.effect, node_witness(config, info, commit.scope)) {
        (Effect::AtMostOnce, of_node) => of_node?,
        (Effect::ReadOnly, _) => Chosen::Nobody,
        // COMMIT must still travel alone under CAMO, and the partner must be there.
        (_, Ok(camo @ Chosen::Camo { .. })) => camo,
        _ => Chosen::Nobody,
    };
    let allows_ledger =
        !commit.read_only && !commit.is_another_user && commit.refusals < LEDGER_TRIES;
    // A standby gives out no id.
    let allows_xid = info.node.writable || !commit.read_only;
    let falls_back_to_xid = config.witness == Witness::Auto && info.node.xid_problem.is_none();
    Ok(match needed {
        _ if commit.refusals > LEDGER_TRIES => Chosen::Nobody,
        _ if commit.has_ddl && info.node.can().ddl == Ddl::LeavesCommitScope => Chosen::Nobody,
        Chosen::Ledger(_) if allows_ledger => needed,
        Chosen::Ledger(_) if falls_back_to_xid && allows_xid => Chosen::Xid,
        Chosen::Xid if allows_xid => needed,
        Chosen::Camo { .. } if commit.in_block => needed,
        _ => Chosen::Nobody,
    })
}

/// The witness that the node and the configuration allow, whatever the commit.
fn node_witness<'a>(
    config: &'a ClusterConfig,
    info: &'a DatabaseInfo,
    call_scope: Option<&'a str>,
) -> Result<Chosen<'a>, String> {
    let node = &info.node;
    let scope = call_scope.or(default_scope(config, node));
    let rule = node.scopes.rule(scope);
    let asked = config.witness;
    let chosen = match asked {
        Witness::None => Ok(Chosen::Nobody),
        Witness::Auto if !node.can().commits_rows_together => Ok(Chosen::Nobody),
        Witness::Auto if node.can().has_commit_scopes => {
            Ok(rule.and_then(|rule| camo(scope, rule).ok()).unwrap_or(Chosen::Nobody))
        }
        Witness::Auto => Ok(match (&info.installed.ledger, node.xid_problem) {
            (Ok(installation), _) if !info.installed.is_locked() => Chosen::Ledger(installation),
            (_, None) => Chosen::Xid,
            (_, Some(_)) => Chosen::Nobody,
        }),
        Witness::Ledger => check_quorum(config, node, call_scope)
            .and(info.installed.ledger.as_ref().map(Chosen::Ledger).map_err(String::clone)),
        Witness::Xid => node.xid_problem.map_or(Ok(Chosen::Xid), |why| Err(why.to_owned())),
        Witness::Camo if !node.can().has_commit_scopes => Err("the server is not PGD".to_owned()),
        // A rule that cannot be read may have a DEGRADE clause.
        Witness::Camo => {
            camo(scope, rule.unwrap_or(ScopeRule { camo: true, quorum: false, may_degrade: true }))
        }
    };
    chosen.map_err(|why| format!("the {asked} witness cannot be used: {why}"))
}

fn camo(scope: Option<&str>, rule: ScopeRule) -> Result<Chosen<'_>, String> {
    match scope {
        Some(scope) if rule.camo => Ok(Chosen::Camo { scope, may_degrade: rule.may_degrade }),
        _ => Err("the commit scope is not a CAMO scope; set one for the session or call".into()),
    }
}

pub fn default_scope<'a>(config: &'a ClusterConfig, node: &'a NodeInfo) -> Option<&'a str> {
    config.commit_scope.as_deref().or(node.scopes.default_scope())
}

/// Whether a unique row of ours guards against a duplicate. On PGD it does only under Quorum Commit.
pub fn check_quorum(
    config: &ClusterConfig,
    node: &NodeInfo,
    call_scope: Option<&str>,
) -> Result<(), String> {
    if !node.can().commits_rows_together {
        return Err(ROWS_COMMIT_APART.to_owned());
    } else if !node.can().has_commit_scopes {
        return Ok(());
    }
    // A resolver's connection may lack the session's scope, so that one alone is not enough.
    let named = config.commit_scope.as_deref();
    let resolvers = named.or(node.scopes.group.as_deref());
    let sessions = default_scope(config, node);
    let contradicted = [resolvers, sessions, call_scope.or(sessions)]
        .into_iter()
        .any(|scope| node.scopes.rule(scope).is_some_and(|rule| !rule.quorum));
    let remedy = match (config.quorum_commit, contradicted) {
        (true, false) => return Ok(()),
        (true, true) => {
            "name one with `commit_scope`, or make it the group's default, and use no other"
        }
        (false, _) => "use such a scope everywhere and declare it, or use CAMO",
    };
    Err(format!(
        "on PGD two nodes can both commit the same unique row, unless every transaction runs under \
         a Quorum Commit scope; {remedy}"
    ))
}

/// The commit scope that the caller named, which any other engine would silently ignore.
pub fn named_scope<'a>(
    config: &'a ClusterConfig,
    call_scope: Option<&'a str>,
    info: &DatabaseInfo,
) -> Result<Option<&'a str>, Fault> {
    let scope = call_scope.or(config.commit_scope.as_deref());
    if scope.is_some() && !info.node.can().has_commit_scopes && info.problem.is_none() {
        return Err(Fault::setup("a commit scope was named, but the server is not PGD"));
    }
    Ok(scope)
}
