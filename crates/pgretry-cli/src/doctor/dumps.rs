//! Backups that pgretry's schema would make fail.

use tokio_postgres::types::Type;
use tokio_postgres::{Client, Error};

use super::finding::{Finding, ok, warning};

const TOPIC: &str = "dumps";

/// The logins that can read every table but pgretry's, as a role for backups can. The caller has set
/// a secure `search_path`.
const SHUT_OUT: &str = "\
    WITH t AS (SELECT c.oid, n.oid AS schema, n.nspname = $1 \
        AND c.relname IN ('installation', 'commit_ledger', 'idempotency_keys') AS is_ours \
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
        WHERE c.relkind IN ('r', 'p') AND n.nspname !~ '^pg_|^information_schema$') \
    SELECT quote_ident(rolname) FROM pg_roles r WHERE rolcanlogin AND CASE \
    WHEN NOT EXISTS (SELECT 1 FROM t WHERE NOT is_ours) THEN false \
    WHEN EXISTS (SELECT 1 FROM t WHERE NOT is_ours AND NOT has_table_privilege(r.oid, t.oid, 'SELECT')) \
    THEN false ELSE EXISTS (SELECT 1 FROM t WHERE is_ours AND NOT \
    (has_schema_privilege(r.oid, schema, 'USAGE') AND has_table_privilege(r.oid, t.oid, 'SELECT'))) END \
    ORDER BY rolname LIMIT 20";

pub(super) async fn shut_out_roles(client: &Client, schema: &str) -> Result<Vec<String>, Error> {
    let rows = client.query_typed(SHUT_OUT, &[(&schema, Type::TEXT)]).await?;
    rows.iter().map(|row| row.try_get(0)).collect()
}

/// For `ledger install`, which has just added the schema.
pub(crate) fn advice(schema: &str) -> String {
    format!("pg_dump fails for a role that may not read schema {schema}; {}", remedy(schema))
}

fn remedy(schema: &str) -> String {
    format!(
        "grant that role USAGE on the schema and SELECT on its tables, or pass \
         --exclude-schema={schema} for a dump without the idempotency keys"
    )
}

pub(super) fn finding(schema: &str, shut_out: &[String]) -> Finding {
    if shut_out.is_empty() {
        return ok(TOPIC, advice(schema));
    }
    let roles = shut_out.join(", ");
    let message = format!("pg_dump fails for {roles}, who may read every table but pgretry's");
    warning(TOPIC, message, &remedy(schema))
}
