//! Whether memory and the ledger level off.

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use pgretry::{Db, Witness};

use crate::server;

const CALLERS: u32 = 16;
const STEP: u32 = 100_000;
const STEPS: u32 = 10;

pub async fn run(fsync: bool) -> Result<()> {
    let cluster = server::start(fsync).await?;
    let admin = cluster.connect().await?;
    admin.batch_execute("CREATE TABLE payment (amount int)").await?;
    let builder = Db::builder(server::deadpool(&cluster.url())?).witness(Witness::Ledger);
    let db = server::install(&admin, "endurance", builder).await?;
    println!("\n## Endurance\n\n| Calls | Resident memory | Ledger rows | Ledger on disk |");
    println!("|--:|--:|--:|--:|");
    for step in 1..=STEPS {
        let callers = (0..CALLERS).map(|_| tokio::spawn(pay(db.clone(), STEP / CALLERS)));
        try_join_all(callers).await?.into_iter().collect::<Result<()>>()?;
        let memory = memory_stats::memory_stats().context("cannot read this process's memory")?;
        let sql =
            "SELECT count(*), pg_size_pretty(pg_total_relation_size('endurance.commit_ledger'))
                   FROM endurance.commit_ledger";
        let ledger = admin.query_one(sql, &[]).await?;
        let (rows, size): (i64, &str) = (ledger.get(0), ledger.get(1));
        println!("| {} | {} kB | {rows} | {size} |", step * STEP, memory.physical_mem / 1024);
    }
    Ok(())
}

async fn pay(db: Db<deadpool_postgres::Pool>, calls: u32) -> Result<()> {
    for _ in 0..calls {
        db.transaction(async |tx| tx.batch_execute("INSERT INTO payment VALUES (1)").await).await?;
    }
    Ok(())
}
