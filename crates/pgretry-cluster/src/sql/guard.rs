//! Making sure that COMMIT does not report success for a transaction that was rolled back.

use super::begin::Begin;
use super::search_path::EQ;

/// Fails in a transaction that is aborted (25P02) or over (25P01), where COMMIT would not.
pub const GUARD: &str = "SAVEPOINT pgretry_guard";
/// The guard, for when more statements follow.
pub(crate) const RELEASED_GUARD: &str = "SAVEPOINT pgretry_guard; RELEASE pgretry_guard";

/// What `Guard::Setting` fails with. Casting it to a number is the cheapest way to raise an error.
pub const TRANSACTION_ENDED: &str = "pgretry_transaction_ended";

/// How to find out, in COMMIT's message, that the transaction is aborted or over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Guard {
    Savepoint,
    /// A setting that ends with the transaction. CockroachDB may only warn about a stray
    /// savepoint, and YugabyteDB may refuse one after DDL.
    Setting,
}

impl Guard {
    pub fn prepare(self, begin: &mut Begin) {
        if self == Self::Setting {
            begin.locals += "SET LOCAL pgretry.open = 'on';";
        }
    }

    pub fn sql(self, more_follows: bool) -> String {
        match self {
            Self::Savepoint => if more_follows { RELEASED_GUARD } else { GUARD }.to_owned(),
            Self::Setting => format!(
                "SELECT (CASE WHEN pg_catalog.current_setting('pgretry.open', true) {EQ} 'on' \
                 THEN '0' ELSE '{TRANSACTION_ENDED}' END)::int"
            ),
        }
    }
}
