//! Writing pgretry's rows in a transaction that runs under a role with no grants on them.
//!
//! The session steps into the role that has the grants, and back before anything else runs:
//! deferred triggers and held cursors run at COMMIT, under whichever role is then in force.

use crate::sql::{NE, literal};

/// Where the caller's role is kept meanwhile.
const SAVED: &str = "pg_catalog.current_setting('pgretry.role', true)";
const PRESENT: &str = "pg_catalog.current_setting('role')";

/// It sets no role that is in force already, since YugabyteDB's pooler would then pin the connection.
pub(crate) fn assume_role_sql(role: &str) -> String {
    let role = literal(role);
    format!(
        "SELECT CASE WHEN pg_catalog.set_config('pgretry.role', {PRESENT}, true) {NE} {role} \
         THEN pg_catalog.set_config('role', {role}, true) END"
    )
}

/// As [`assume_role_sql`] at half the cost, in two statements, for inside a transaction block.
pub(crate) fn leave_role_sql(role: &str) -> String {
    format!(
        "SELECT pg_catalog.set_config('pgretry.role', {PRESENT}, true); SET LOCAL role = {}",
        literal(role)
    )
}

/// An expression that returns to the role that [`assume_role_sql`] found, if it ran.
pub(crate) fn restore_role_sql() -> String {
    format!(
        "CASE WHEN {SAVED} {NE} '' AND {SAVED} {NE} {PRESENT} \
         THEN pg_catalog.set_config('role', {SAVED}, true) END"
    )
}
