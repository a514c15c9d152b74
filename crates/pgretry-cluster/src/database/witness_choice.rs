//! Which witness a database allows.

use pgretry_core::{Engine, ScopeRule};

use super::{DatabaseInfo, Installation};
use crate::error::Fault;
use crate::nodes::NodeInfo;
use crate::settings::{Choices, Witness};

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

/// The error says why the witness that was asked for cannot work.
pub fn choose_witness<'a>(
    choices: &'a Choices,
    info: &'a DatabaseInfo,
    call_scope: Option<&'a str>,
) -> Result<Chosen<'a>, String> {
    let node = &info.node;
    let scope = call_scope.or(default_scope(choices, node));
    let rule = node.scopes.rule(scope);
    let asked = choices.witness;
    let chosen = match asked {
        Witness::None => Ok(Chosen::Nobody),
        Witness::Auto if node.engine == Engine::Pgd => {
            Ok(rule.and_then(|rule| camo(scope, rule).ok()).unwrap_or(Chosen::Nobody))
        }
        Witness::Auto => Ok(match (&info.installed.ledger, node.xid_problem) {
            (Ok(installation), _) if !info.installed.is_locked() => Chosen::Ledger(installation),
            (_, None) => Chosen::Xid,
            (_, Some(_)) => Chosen::Nobody,
        }),
        Witness::Ledger => check_quorum(choices, node, call_scope)
            .and(info.installed.ledger.as_ref().map(Chosen::Ledger).map_err(String::clone)),
        Witness::Xid => node.xid_problem.map_or(Ok(Chosen::Xid), |why| Err(why.to_owned())),
        Witness::Camo if node.engine != Engine::Pgd => Err("the server is not PGD".to_owned()),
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

pub fn default_scope<'a>(choices: &'a Choices, node: &'a NodeInfo) -> Option<&'a str> {
    choices.commit_scope.as_deref().or(node.scopes.default_scope())
}

/// On PGD a unique row only guards against a duplicate under Quorum Commit.
pub fn check_quorum(
    choices: &Choices,
    node: &NodeInfo,
    call_scope: Option<&str>,
) -> Result<(), String> {
    if node.engine != Engine::Pgd {
        return Ok(());
    }
    // A resolver's connection may lack the session's scope, so that one alone is not enough.
    let named = choices.commit_scope.as_deref();
    let resolvers = named.or(node.scopes.group.as_deref());
    let sessions = default_scope(choices, node);
    let contradicted = [resolvers, sessions, call_scope.or(sessions)]
        .into_iter()
        .any(|scope| node.scopes.rule(scope).is_some_and(|rule| !rule.quorum));
    let remedy = match (choices.quorum_commit, contradicted) {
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
    choices: &'a Choices,
    call_scope: Option<&'a str>,
    info: &DatabaseInfo,
) -> Result<Option<&'a str>, Fault> {
    let scope = call_scope.or(choices.commit_scope.as_deref());
    if scope.is_some() && info.node.engine != Engine::Pgd && info.problem.is_none() {
        return Err(Fault::setup("a commit scope was named, but the server is not PGD"));
    }
    Ok(scope)
}
