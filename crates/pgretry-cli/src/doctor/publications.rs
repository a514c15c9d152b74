//! Publications that would carry pgretry's tables to a subscriber or to change-data-capture.

use deadpool_postgres::Pool;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Error};

use super::finding::{Finding, problem, warning};
use crate::connect::with_secure_path;
use crate::output;

const TOPIC: &str = "publication";
const OURS: &str = "'installation', 'commit_ledger', 'idempotency_keys'";

/// PostgreSQL 15 brought FOR TABLES IN SCHEMA.
const KNOWS_SCHEMAS: &str = "SELECT to_regclass('pg_catalog.pg_publication_namespace') IS NOT NULL";
const HAS_SCHEMA: &str = "EXISTS (SELECT 1 FROM pg_catalog.pg_publication_namespace \
    WHERE pnpubid = p.oid AND pnnspid = n.oid)";

pub(super) struct Publication {
    name: String,
    reach: Reach,
    /// Those of its tables on which the server now refuses UPDATE or DELETE.
    without_identity: Vec<String>,
}

enum Reach {
    AllTables,
    Schema,
    Named(Vec<String>),
}

/// Also those that will take the tables in once they are installed. The caller has set a secure
/// `search_path`.
pub(super) async fn read(client: &Client, schema: &str) -> Result<Vec<Publication>, Error> {
    let knows_schemas = client.query_typed_one(KNOWS_SCHEMAS, &[]).await?.try_get(0)?;
    let has_schema = if knows_schemas { HAS_SCHEMA } else { "false" };
    let tables = format!(
        "SELECT format('%I.%I', n.nspname, c.relname) FROM pg_catalog.pg_class c \
         WHERE c.relnamespace = n.oid AND c.relname IN ({OURS}) AND (p.puballtables OR {has_schema} \
         OR EXISTS (SELECT 1 FROM pg_catalog.pg_publication_rel WHERE prpubid = p.oid AND prrelid = c.oid))"
    );
    let sql = format!(
        "SELECT quote_ident(p.pubname), p.puballtables, {has_schema}, ARRAY({tables} ORDER BY 1), \
         ARRAY({tables} AND (p.pubupdate OR p.pubdelete) AND c.relreplident <> 'f' AND NOT EXISTS \
         (SELECT 1 FROM pg_catalog.pg_index WHERE indrelid = c.oid AND CASE c.relreplident \
         WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END) ORDER BY 1) \
         FROM pg_catalog.pg_publication p LEFT JOIN pg_catalog.pg_namespace n ON n.nspname = $1 \
         ORDER BY p.pubname"
    );
    let mut found = Vec::new();
    for row in client.query_typed(&sql, &[(&schema, Type::TEXT)]).await? {
        let reach = match (row.try_get(1)?, row.try_get(2)?, row.try_get::<_, Vec<_>>(3)?) {
            (true, ..) => Reach::AllTables,
            (_, true, _) => Reach::Schema,
            (.., tables) if tables.is_empty() => continue,
            (.., tables) => Reach::Named(tables),
        };
        found.push(Publication { name: row.try_get(0)?, reach, without_identity: row.try_get(4)? });
    }
    Ok(found)
}

/// For `ledger install`, which creates them only if told to, but may find them there. It says nothing if it cannot ask.
pub(crate) async fn warn(pool: &Pool, schema: &str) {
    let Ok(client) = pool.get().await else { return };
    let publications = with_secure_path(&client, read(&client, schema)).await.unwrap_or_default();
    for Finding { message, remedy, .. } in publications.iter().flat_map(|p| p.findings(schema)) {
        output::note(format_args!("warning: {message}"));
        output::note(format_args!("Remedy: {}", remedy.unwrap_or_default()));
    }
}

impl Publication {
    pub(super) fn findings(&self, schema: &str) -> impl Iterator<Item = Finding> {
        let name = &self.name;
        let (how, remedy) = match &self.reach {
            Reach::AllTables => (
                "FOR ALL TABLES",
                format!(
                    "publish only your own schemas or tables, or have the consumer skip schema \
                     {schema}; a subscriber goes on once it has the tables too"
                ),
            ),
            Reach::Schema => (
                "FOR TABLES IN SCHEMA",
                format!(
                    "ALTER PUBLICATION {name} DROP TABLES IN SCHEMA \"{schema}\", if that schema has \
                     no table of yours"
                ),
            ),
            Reach::Named(tables) => {
                ("by name", format!("ALTER PUBLICATION {name} DROP TABLE {}", tables.join(", ")))
            }
        };
        let carries = format!(
            "{name} takes in pgretry's tables ({how}): its consumers would get a row for each commit \
             and each key's result, and a subscriber that lacks the tables would stop"
        );
        let refused = self.without_identity.iter().map(move |table| {
            problem(
                TOPIC,
                format!(
                    "{table} is in {name} and has no replica identity, so the server refuses to \
                     update or delete its rows, as settling, keys and pruning must"
                ),
                &format!("ALTER TABLE {table} REPLICA IDENTITY DEFAULT"),
            )
        });
        [warning(TOPIC, carries, &remedy)].into_iter().chain(refused)
    }
}
