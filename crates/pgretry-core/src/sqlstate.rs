//! Names for the SQLSTATEs that code outside the rule table looks for, after PostgreSQL's own.

#![allow(missing_docs)]

pub const CONNECTION_FAILURE: &str = "08006";
pub const TRANSACTION_RESOLUTION_UNKNOWN: &str = "08007";
pub const PROTOCOL_VIOLATION: &str = "08P01";
pub const FEATURE_NOT_SUPPORTED: &str = "0A000";
pub const INVALID_TEXT_REPRESENTATION: &str = "22P02";
pub const UNIQUE_VIOLATION: &str = "23505";
pub const READ_ONLY_SQL_TRANSACTION: &str = "25006";
pub const NO_ACTIVE_SQL_TRANSACTION: &str = "25P01";
pub const IN_FAILED_SQL_TRANSACTION: &str = "25P02";
pub const INVALID_SAVEPOINT: &str = "3B001";
pub const INVALID_SQL_STATEMENT_NAME: &str = "26000";
pub const INVALID_AUTHORIZATION: &str = "28000";
pub const INVALID_PASSWORD: &str = "28P01";
pub const NO_SUCH_SAVEPOINT: &str = "3B001";
pub const INVALID_SCHEMA_NAME: &str = "3F000";
pub const SERIALIZATION_FAILURE: &str = "40001";
pub const DEADLOCK_DETECTED: &str = "40P01";
pub const INSUFFICIENT_PRIVILEGE: &str = "42501";
pub const SYNTAX_ERROR: &str = "42601";
pub const DUPLICATE_OBJECT: &str = "42710";
pub const UNDEFINED_FUNCTION: &str = "42883";
pub const UNDEFINED_TABLE: &str = "42P01";
pub const DUPLICATE_PREPARED_STATEMENT: &str = "42P05";
pub const DUPLICATE_SCHEMA: &str = "42P06";
pub const DUPLICATE_TABLE: &str = "42P07";
pub const TOO_MANY_CONNECTIONS: &str = "53300";
pub const OBJECT_NOT_IN_PREREQUISITE_STATE: &str = "55000";
pub const LOCK_NOT_AVAILABLE: &str = "55P03";
pub const QUERY_CANCELED: &str = "57014";
pub const ADMIN_SHUTDOWN: &str = "57P01";
pub const INTERNAL_ERROR: &str = "XX000";
pub const YUGABYTE_TRANSACTION_ABORTED: &str = "YB001";

/// The first two characters of a code.
pub(crate) mod class {
    pub(crate) const CONNECTION_EXCEPTION: &str = "08";
    pub(crate) const FEATURE_NOT_SUPPORTED: &str = "0A";
    pub(crate) const CARDINALITY_VIOLATION: &str = "21";
    pub(crate) const DATA_EXCEPTION: &str = "22";
    pub(crate) const INTEGRITY_CONSTRAINT_VIOLATION: &str = "23";
    pub(crate) const INVALID_TRANSACTION_STATE: &str = "25";
    pub(crate) const INVALID_AUTHORIZATION: &str = "28";
    pub(crate) const INVALID_TRANSACTION_TERMINATION: &str = "2D";
    pub(crate) const SAVEPOINT_EXCEPTION: &str = "3B";
    pub(crate) const INVALID_CATALOG_NAME: &str = "3D";
    pub(crate) const SYNTAX_OR_ACCESS_RULE: &str = "42";
    pub(crate) const PLPGSQL_ERROR: &str = "P0";
}

/// Whether `code` belongs to one of `classes`.
pub(crate) fn in_class(code: &str, classes: &[&str]) -> bool {
    classes.iter().any(|class| code.starts_with(class))
}

/// Whether the server refused a name, a syntax or a privilege.
pub fn is_about_access(code: &str) -> bool {
    code == INVALID_SCHEMA_NAME || code.starts_with(class::SYNTAX_OR_ACCESS_RULE)
}

/// Whether a witness that fails with this code would fail again, however often it is asked.
pub fn ends_the_asking(code: &str) -> bool {
    use class::{INVALID_AUTHORIZATION, INVALID_CATALOG_NAME, SYNTAX_OR_ACCESS_RULE};
    in_class(code, &[INVALID_AUTHORIZATION, INVALID_CATALOG_NAME, SYNTAX_OR_ACCESS_RULE])
}
