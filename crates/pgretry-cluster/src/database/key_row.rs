//! The SQL that writes a key's row, in a routine or in a statement of its own.

use pgretry_core::Engine;

use super::protection::CLAIM_SECRET;
use crate::sql::{CLOCK, Durability, EQ, NE};

pub(crate) const KEY_COLUMNS: &str = "(key, scope, fingerprint, token, bucket, expires)";

/// The values of [`KEY_COLUMNS`]. Those after the key and the scope come from the texts `$3` to `$6`.
///
/// Only distributed engines need the bucket, and only the others have standbys. So there it also
/// holds the commit's [`Durability`], times 16.
pub(crate) fn key_values_sql(key: &str, scope: &str, engine: Engine) -> String {
    let mut bucket = "$5::smallint".to_owned();
    if !engine.capabilities().has_own_storage {
        let durability = Durability::current_sql();
        bucket += &format!(" OPERATOR(pg_catalog.+) (16 OPERATOR(pg_catalog.*) {durability})");
    }
    format!(
        "{key}, {scope}, CASE WHEN $3 {NE} '' THEN $3 END, $4::pg_catalog.uuid, {bucket}, \
         pg_catalog.ceil({CLOCK})::bigint OPERATOR(pg_catalog.+) $6::bigint"
    )
}

/// Stores `result` in the row `k`, if that is the claim whose secret is `$8`.
pub(crate) fn fill_on_conflict_sql(result: &str) -> String {
    format!(
        "ON CONFLICT (key, scope) DO UPDATE \
         SET result = {result}, expires = excluded.expires, bucket = excluded.bucket \
         WHERE k.token {EQ} excluded.token \
         AND pg_catalog.set_config('{CLAIM_SECRET}', $8, true) {NE} ''"
    )
}
