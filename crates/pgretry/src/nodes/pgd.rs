//! PGD's commit scopes, as one node reports them.

use std::collections::HashMap;

use super::Side;
use crate::fault::Fault;

const SESSION_SCOPE: &str = "SELECT current_setting('bdr.commit_scope', true)";
const GROUP_SCOPE: &str = "\
    SELECT g.default_commit_scope::text FROM bdr.node_group_summary g \
    JOIN bdr.local_node_summary n ON n.node_group_name = g.node_group_name";
/// A scope has a rule for each origin group.
const RULES: &str = "\
    SELECT json_object_agg(name, rules)::text FROM (SELECT commit_scope_name::text AS name, \
    json_agg(upper(commit_scope_rule)) AS rules FROM bdr.commit_scopes GROUP BY 1) scopes";

#[derive(Default)]
pub(crate) struct Scopes {
    /// The session's scope, or else the group's.
    pub(crate) default: Option<String>,
    /// `None` if the catalog cannot be read.
    rules: Option<HashMap<String, Vec<String>>>,
}

/// What holds under every rule of a scope.
#[derive(Clone, Copy)]
pub(crate) struct ScopeRule {
    pub(crate) camo: bool,
    pub(crate) quorum: bool,
    pub(crate) may_degrade: bool,
}

impl Scopes {
    pub(super) async fn read(side: &mut Side<'_>) -> Result<Self, Fault> {
        let mut default = if_readable(side, SESSION_SCOPE).await?;
        if default.is_none() {
            default = if_readable(side, GROUP_SCOPE).await?;
        }
        let rules = if_readable(side, RULES).await?;
        Ok(Self { default, rules: rules.and_then(|json| serde_json::from_str(&json).ok()) })
    }

    /// `None` if the catalog cannot tell.
    pub(crate) fn rule(&self, scope: Option<&str>) -> Option<ScopeRule> {
        let all = self.rules.as_ref()?;
        let rules = scope.and_then(|scope| all.get(scope)).map_or(&[][..], Vec::as_slice);
        let says = |rule: &String, word: &str| {
            rule.split(|c: char| !c.is_alphanumeric() && c != '_').any(|found| found == word)
        };
        let all_say = |word| !rules.is_empty() && rules.iter().all(|rule| says(rule, word));
        Some(ScopeRule {
            camo: all_say("CAMO"),
            quorum: all_say("QUORUM"),
            may_degrade: rules.iter().any(|rule| rule.contains("DEGRADE")),
        })
    }
}

/// The catalog's columns differ between releases, and a role may lack the right to read them.
async fn if_readable(side: &mut Side<'_>, sql: &str) -> Result<Option<String>, Fault> {
    match side.text(sql, &[]).await {
        Err(fault) if fault.sqlstate().is_some_and(|c| c.starts_with("42") || c == "3F000") => {
            Ok(None)
        }
        other => Ok(other?.filter(|text| !text.is_empty())),
    }
}
