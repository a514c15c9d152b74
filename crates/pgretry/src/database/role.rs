//! Writing pgretry's rows in a transaction that runs under a role with no grants on them.
//!
//! The session steps into the role that has the grants, and back before anything else runs:
//! deferred triggers and held cursors run at COMMIT, under whichever role is then in force.

use crate::sql::literal;

/// An expression for the role that [`assume_role_sql`] found, or else the present one.
pub(crate) const CALLERS_ROLE: &str =
    "coalesce(nullif(current_setting('pgretry.role', true), ''), current_setting('role'))";

pub(crate) fn assume_role_sql(role: &str) -> String {
    format!(
        "SELECT set_config('role', CASE WHEN set_config('pgretry.role', current_setting('role'), \
         true) <> '' THEN {} END, true)",
        literal(role)
    )
}

/// As [`assume_role_sql`] at half the cost, in two statements, for inside a transaction block.
pub(crate) fn leave_role_sql(role: &str) -> String {
    format!(
        "SELECT set_config('pgretry.role', current_setting('role'), true); SET LOCAL role = {}",
        literal(role)
    )
}

/// An expression.
pub(crate) fn restore_role_sql() -> String {
    format!("set_config('role', {CALLERS_ROLE}, true)")
}
