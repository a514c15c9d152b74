//! Keeping other roles' code out of pgretry's own SQL.
//!
//! Whoever may create objects in a schema on the `search_path` can plant a function, operator or
//! type that a bare name resolves to. So a statement either runs after [`SECURE_PATH`], as all of an
//! `AdminConn`'s do, or qualifies every name. `IN`, `NULLIF`, `BETWEEN`, `LIKE` and `CASE x WHEN`
//! hide a bare operator. Types that are keywords, such as `bigint`, always mean the built-in one.

/// It ends with the transaction, so that it reaches neither the application nor a pooler's next client.
pub(crate) const SECURE_PATH: &str = "SET LOCAL search_path = pg_catalog, pg_temp";

/// One message that runs `sql` under a secure `search_path`.
pub fn secured(sql: &str) -> String {
    format!("{SECURE_PATH}; {sql}")
}

// In this form all operators have the same precedence, so a compound operand needs parentheses.
pub(crate) const EQ: &str = "OPERATOR(pg_catalog.=)";
pub(crate) const NE: &str = "OPERATOR(pg_catalog.<>)";
pub(crate) const LT: &str = "OPERATOR(pg_catalog.<)";

/// The server's clock in seconds, as a `float8`.
pub(crate) const CLOCK: &str = "pg_catalog.date_part('epoch', pg_catalog.clock_timestamp())";
