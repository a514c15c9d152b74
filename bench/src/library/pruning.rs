//! What a call costs later, when its row has expired.

use std::time::Duration;

use anyhow::Result;
use pgretry::{Db, Policy, Witness};

use super::contenders::{keyed, plain};
use super::load::Load;
use super::stage::Stage;
use crate::server::{POOL_SIZE, SHORT_LIFE, deadpool};
use crate::table::Table;

/// Over before pgretry would start to prune by itself.
const SLICE: Duration = Duration::from_millis(1500);

pub async fn run(fsync: bool) -> Result<Vec<Table>> {
    let Stage { server, .. } = Stage::start(fsync).await?;
    server.admin.batch_execute("ALTER SYSTEM SET autovacuum = off").await?;
    server.admin.batch_execute("SELECT pg_reload_conf()").await?;
    let pool = deadpool(&server.url(), POOL_SIZE)?;
    let policy = Policy::builder().key_retention(SHORT_LIFE).build()?;
    let builder = || Db::builder(pool.clone()).witness(Witness::Ledger).policy(policy.clone());
    let tokens = server.install_short_lived("tokens", builder()).await?;
    let keys = server.install_short_lived("keys", builder()).await?;
    let mut table = Table::new("pruning", "For each call");
    for (contender, db, schema) in [
        (plain("ledger", tokens.clone(), Load::Insert), tokens, "tokens"),
        (keyed(keys.clone(), Load::Insert), keys, "keys"),
    ] {
        let calls = contender.lap(16, SLICE).await?.latencies.len() as f64;
        let tables = "SELECT string_agg(format('%I.%I', schemaname, tablename), ', ')
                      FROM pg_tables WHERE schemaname = $1";
        let tables: String = server.admin.query_one(tables, &[&schema]).await?.get(0);
        // An expiry is rounded up to a whole second, and must then have passed.
        tokio::time::sleep(SHORT_LIFE + Duration::from_secs(3)).await;
        let before = server.processes.cpu()?;
        let rows = db.prune().await? as f64;
        server.admin.batch_execute(&format!("VACUUM {tables}")).await?;
        let used = server.processes.cpu()? - before;
        table.set(contender.name, "Rows", format!("{:.1}", rows / calls));
        table.set(contender.name, "Pruning and VACUUM, CPU µs", format!("{:.0}", used / calls));
    }
    Ok(vec![table])
}
