//! COPY both ways, and a dump and its restore.

use anyhow::{Result, ensure};

use super::pair::{Pair, time_program};
use crate::proxy::filter::Filter;
use crate::proxy::ours;
use crate::proxy::routes::url;
use crate::schedule::Length;
use crate::server::Server;
use crate::table::Table;

const COPIED_ROWS: [i64; 2] = [10_000, 1_000_000];
const DUMPED_TABLES: [i64; 2] = [20, 200];
const ROWS_IN_EACH: i64 = 2000;

/// Rows of about 100 bytes.
fn rows_sql(count: i64) -> String {
    format!("SELECT id, repeat(md5(id::text), 3) AS filler FROM generate_series(1, {count}) id")
}

async fn count(server: &Server, from: &str) -> Result<i64> {
    Ok(server.admin.query_one(&format!("SELECT count(*) FROM {from}"), &[]).await?.get(0))
}

pub async fn copy(fsync: bool, length: Length, filter: &Filter) -> Result<Vec<Table>> {
    let server = Server::start(fsync).await?;
    server.install().await?;
    let (_proxy, port) = ours::start(&filter.binary, server.port(), &[]).await?;
    let routes = [server.port(), port].map(url);
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("rows").display().to_string();
    let psql = |url: &str, sql: &str| time_program("psql", &["--no-psqlrc", "--command", sql, url]);
    let mut pair = Pair::new("copy", "Rows of 100 bytes", length, 9);
    for rows in COPIED_ROWS {
        let create = format!("DROP TABLE IF EXISTS bulk; CREATE TABLE bulk AS {}", rows_sql(rows));
        server.admin.batch_execute(&create).await?;
        let read = async |url: &String| psql(url, &format!("\\copy bulk TO '{file}'"));
        pair.race(&format!("COPY TO, {rows}"), &routes, read).await?;
        let write = async |url: &String| {
            server.admin.batch_execute("TRUNCATE bulk").await?;
            let time = psql(url, &format!("\\copy bulk FROM '{file}'"))?;
            ensure!(count(&server, "bulk").await? == rows, "COPY lost rows");
            Ok(time)
        };
        pair.race(&format!("COPY FROM, {rows}"), &routes, write).await?;
    }
    Ok(vec![pair.table])
}

pub async fn dump(fsync: bool, length: Length, filter: &Filter) -> Result<Vec<Table>> {
    const DROP: &str = "DROP SCHEMA IF EXISTS app CASCADE";
    let server = Server::start(fsync).await?;
    server.install().await?;
    let (_proxy, port) = ours::start(&filter.binary, server.port(), &[]).await?;
    let routes = [server.port(), port].map(url);
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("dump").display().to_string();
    let mut pair = Pair::new("dump", "Tables of 2,000 rows", length, 7);
    for tables in DUMPED_TABLES {
        server.admin.batch_execute(&format!("{DROP}; CREATE SCHEMA app")).await?;
        for number in 0..tables {
            let (table, rows) = (format!("app.t{number}"), rows_sql(ROWS_IN_EACH));
            let sql =
                format!("CREATE TABLE {table} AS {rows}; ALTER TABLE {table} ADD PRIMARY KEY (id)");
            server.admin.batch_execute(&sql).await?;
        }
        // Compression would hide the proxy's share.
        let flags =
            ["--format=custom", "--compress=0", "--no-sync", "--schema=app", "--file", &file];
        let dump = async |url: &String| time_program("pg_dump", &[&flags[..], &[url]].concat());
        pair.race(&format!("`pg_dump`, {tables}"), &routes, dump).await?;
        let restore = async |url: &String| {
            server.admin.batch_execute(DROP).await?;
            let time = time_program("pg_restore", &["--dbname", url, &file])?;
            let restored = count(&server, "pg_indexes WHERE schemaname = 'app'").await?;
            ensure!(restored == tables, "the restore lost tables");
            Ok(time)
        };
        pair.race(&format!("`pg_restore`, {tables}"), &routes, restore).await?;
    }
    Ok(vec![pair.table])
}
