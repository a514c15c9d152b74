//! The routines for markers, keys and tickets. The server keeps their plans.
//!
//! They read the installation's row by its key, `only_row`. A plan that had to scan the table would
//! look so dear under `enable_seqscan = off` that the server would compile it at every call.

use pgretry_core::Engine;

use super::key_row::{KEY_COLUMNS, fill_on_conflict_sql, key_values_sql};
use crate::sql::Durability;

/// It leaves SQL that other statements share to be filled in, under names that start with a colon.
const SOURCE: &str = include_str!("routines.sql");

pub(super) const MARK_TOKEN: &str = "mark_token";
pub(super) const INSTALLATION_ID: &str = "installation_id";
pub(super) const FINISH_MARKER: &str = "finish_marker";
pub(super) const TAKE_CLAIM: &str = "take_claim";
pub(super) const FILL_CLAIM: &str = "fill_claim";
/// `install` adds them all if one is missing.
pub(super) const ROUTINES: [&str; 10] = [
    MARK_TOKEN,
    INSTALLATION_ID,
    FINISH_MARKER,
    TAKE_CLAIM,
    FILL_CLAIM,
    "check_key",
    "claim_key",
    "store_result",
    "look_up_key",
    "resolve_ticket",
];

/// Those of format 1 that format 2 lacks. They resolve names through their caller's `search_path`.
const RETIRED: [&str; 4] = [
    "record_commit(bigint, uuid)",
    "mark_commit(bigint, uuid, uuid, bigint, boolean, text)",
    "take_key(bytea, bytea, text, uuid, bigint, text, uuid, boolean, boolean)",
    "fill_key(bytea, bytea, text, uuid, bigint, bytea, boolean)",
];

/// Their definitions, without a last semicolon.
pub(super) fn create_routines_sql(schema: &str) -> String {
    SOURCE
        .trim_end()
        .trim_end_matches(';')
        .replace(":current_durability", &Durability::current_sql())
        .replace(":is_default_durability", &Durability::is_default_sql())
        .replace(":key_columns", KEY_COLUMNS)
        .replace(":claim_values", &key_values_sql("$1", "$2", Engine::Postgres))
        .replace(":fill_on_conflict", &fill_on_conflict_sql("$7"))
        .replace(":local_durability", &Durability::Local.to_sql())
        .replace(":sufficient_for_asked", &Durability::sufficient_sql("asked"))
        .replace("\"pgretry\".", &format!("\"{schema}\"."))
}

/// It needs a secure `search_path`.
pub(super) fn drop_retired_sql(schema: &str) -> String {
    let routines = RETIRED.map(|signature| format!("\"{schema}\".{signature}"));
    format!("DROP ROUTINE IF EXISTS\n    {}", routines.join(",\n    "))
}

/// Each routine's name and the types of its arguments, since the schema may hold the user's own
/// under the same name. They are read from the definitions, so that none can be forgotten.
pub(super) fn signatures() -> impl Iterator<Item = String> {
    let signature = |definition: &str| {
        let (name, parameters) = definition.split_once(')')?.0.split_once('(')?;
        let types = parameters.split(',').filter_map(|parameter| {
            let words = parameter.split_whitespace().take_while(|word| *word != "DEFAULT");
            words.last().filter(|_| !parameter.trim_start().starts_with("OUT "))
        });
        Some(format!("{}({})", name.rsplit_once('.')?.1, Vec::from_iter(types).join(", ")))
    };
    SOURCE.split("\nCREATE OR REPLACE ").skip(1).filter_map(signature)
}
