//! docs/rules.md: the prose of page.md around the tables.

use pgretry_core::Rule;
use serde_json::Value;

use super::json;
use super::table::Table;

pub(super) fn markdown(table: &Table<'_>) -> String {
    let custom = table.custom.iter().map(|rule| row(rule, "as built in"));
    let built_in = |rule: &&Rule| row(rule, &rule.at_commit().as_str().replace('_', " "));
    let built_in = table.server.iter().chain(&table.client).map(built_in);
    include_str!("page.md")
        .replace("{rules}", &lines(custom.chain(built_in)))
        .replace("{doubts}", &lines(json::doubts().iter().map(doubt)))
}

fn lines(lines: impl Iterator<Item = String>) -> String {
    lines.collect::<Vec<_>>().join("\n")
}

fn row(rule: &Rule, at_commit: &str) -> String {
    let codes = rule.sqlstates().map(|code| if code == "*" { "any other" } else { code });
    let codes = codes.collect::<Vec<_>>().join(", ");
    format!("| `{}` | {codes} | {} | {at_commit} |", rule.id(), rule.class())
}

fn doubt(doubt: &Value) -> String {
    let unless = doubt["unless"].as_array().into_iter().flatten().map(condition);
    let unless = unless.collect::<Vec<_>>().join("; or ");
    let why = doubt["why"].as_str().unwrap_or_default();
    format!("| {} | {unless} | {why} |", condition(&doubt["when"]))
}

fn condition(condition: &Value) -> String {
    let field = |(name, value): (&String, &Value)| {
        let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let values = values.iter().filter_map(Value::as_str).map(|text| format!("`{text}`"));
        let values = values.collect::<Vec<_>>().join(", ");
        match name.as_str() {
            "fatal" => "the severity is FATAL or PANIC".to_owned(),
            "engine" => format!("the engine is {values}"),
            "sqlstates" => format!("the code is among {values}"),
            "mentions" => format!("the message or DETAIL has any of {values}"),
            _ => format!("the message starts with {values}"),
        }
    };
    condition.as_object().into_iter().flatten().map(field).collect::<Vec<_>>().join(", and ")
}
