//! Searching the code that a database runs by itself: routines, defaults, views, policies and the like.

const CATALOGS: [&str; 6] =
    ["pg_proc", "pg_attrdef", "pg_rewrite", "pg_policy", "pg_constraint", "pg_trigger"];
/// What has a lower OID came with the server.
pub const FIRST_USER_OID: u32 = 16_384;

/// A condition that holds if any of that code matches `pattern`, a regular expression with no
/// apostrophe or backslash. `of_routines` continues the WHERE clause on `pg_proc`.
pub fn any_expression_matches_sql(pattern: &str, of_routines: &str) -> String {
    let matches = CATALOGS.map(|catalog| {
        format!(
            "EXISTS (SELECT FROM pg_catalog.{catalog} e \
             WHERE e.oid OPERATOR(pg_catalog.>=) {FIRST_USER_OID} \
             AND e::pg_catalog.text OPERATOR(pg_catalog.~*) '{pattern}' {})",
            if catalog == "pg_proc" { of_routines } else { "" }
        )
    });
    matches.join(" OR ")
}
