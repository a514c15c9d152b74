//! The routines for keys, markers and tickets on PostgreSQL: pgretry's own, and those built on them
//! that any language may call. The server keeps their plans.
//!
//! Processes of several releases share them, so what a routine takes and does must never change.
//! A new behaviour needs a new name.
//!
//! They read the installation's row by its key, `only_row`. A plan that had to scan the table would
//! look so dear under `enable_seqscan = off` that the server would compile it at every call.

const SOURCE: &str = include_str!("routines.sql");

pub(super) const MARK_TOKEN: &str = "mark_token";
pub(super) const TAKE_KEY: &str = "take_key";
pub(super) const FILL_KEY: &str = "fill_key";
/// `install` adds them all if one is missing.
pub(super) const ROUTINES: [&str; 8] = [
    MARK_TOKEN,
    TAKE_KEY,
    FILL_KEY,
    "check_key",
    "claim_key",
    "store_result",
    "look_up_key",
    "resolve_ticket",
];

/// What [`TAKE_KEY`] fails with if the key is another call's, and it was told to win.
pub(crate) const KEY_TAKEN: &str = "pgretry_key_taken";
/// What [`FILL_KEY`] fails with if the key has become another call's.
pub(crate) const KEY_LOST: &str = "pgretry_key_lost";

/// Their definitions, without a last semicolon.
pub(super) fn create_routines_sql(schema: &str) -> String {
    SOURCE.trim_end().trim_end_matches(';').replace("\"pgretry\".", &format!("\"{schema}\"."))
}
