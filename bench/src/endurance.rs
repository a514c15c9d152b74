//! Whether memory and the ledger level off.

use anyhow::Result;
use futures_util::future::try_join_all;
use pgretry::{Db, Witness};

use crate::meter::Subject;
use crate::server::{POOL_SIZE, Server, deadpool};
use crate::table::Table;

const CALLERS: u32 = 16;
const STEP: u32 = 100_000;
const STEPS: u32 = 10;

pub async fn run(fsync: bool) -> Result<Vec<Table>> {
    let server = Server::start(fsync).await?;
    let admin = &server.admin;
    // Shortened along with the tokens' life.
    admin.batch_execute("ALTER SYSTEM SET autovacuum_naptime = '5s'").await?;
    admin.batch_execute("SELECT pg_reload_conf(); CREATE TABLE payment (amount int)").await?;
    let builder = Db::builder(deadpool(&server.url(), POOL_SIZE)?).witness(Witness::Ledger);
    let db = server.install_short_lived("endurance", builder).await?;
    let mut table = Table::new("endurance", "Calls");
    for step in 1..=STEPS {
        let callers = (0..CALLERS).map(|_| tokio::spawn(pay(db.clone(), STEP / CALLERS)));
        try_join_all(callers).await?.into_iter().collect::<Result<()>>()?;
        let memory = Subject::Myself.memory()?.resident;
        let sql =
            "SELECT count(*), pg_size_pretty(pg_total_relation_size('endurance.commit_ledger'))
                   FROM endurance.commit_ledger";
        let ledger = admin.query_one(sql, &[]).await?;
        let (rows, size): (i64, &str) = (ledger.get(0), ledger.get(1));
        let calls = (step * STEP).to_string();
        table.set(&calls, "Resident MB", format!("{memory:.1}"));
        table.set(&calls, "Ledger rows", rows.to_string());
        table.set(&calls, "Ledger on disk", size.to_owned());
    }
    Ok(vec![table])
}

async fn pay(db: Db<deadpool_postgres::Pool>, calls: u32) -> Result<()> {
    for _ in 0..calls {
        db.transaction(async |tx| tx.batch_execute("INSERT INTO payment VALUES (1)").await).await?;
    }
    Ok(())
}
