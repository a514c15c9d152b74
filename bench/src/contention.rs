//! Retry policies while 64 callers move money between a few accounts, under SERIALIZABLE.

use std::time::Duration;

use anyhow::{Result, ensure};
use deadpool_postgres::{Pool, Transaction};
use pgretry::{Db, Error, FailureKind, Options, Policy, PolicyBuilder};
use tokio::time::sleep;

use crate::race::{Contender, Ended, Lap, race};
use crate::schedule::Schedule;
use crate::server::{POOL_SIZE, Server, deadpool};
use crate::stats::quantile;
use crate::table::Table;

const CALLERS: usize = 64;
const MILLISECOND: Duration = Duration::from_millis(1);

type Bank = (Db<Pool>, i32);

pub async fn run(fsync: bool, schedule: Schedule) -> Result<Vec<Table>> {
    let server = Server::start(fsync).await?;
    let admin = &server.admin;
    // A scan reads every row, so all transfers would conflict, however many rows there are.
    admin.batch_execute("ALTER DATABASE postgres SET enable_seqscan = off").await?;
    server.install().await?;
    let pool = deadpool(&server.url(), POOL_SIZE)?;
    let mut table = Table::new("contention", "Policy");
    for rows in [4, 32] {
        let accounts = format!(
            "DROP TABLE IF EXISTS account;
             CREATE TABLE account (id int PRIMARY KEY, balance bigint NOT NULL);
             INSERT INTO account SELECT id, 0 FROM generate_series(1, {rows}) id"
        );
        admin.batch_execute(&accounts).await?;
        let contenders = contenders(&pool, rows)?;
        let laps = race(&contenders, CALLERS, schedule).await?;
        for (contender, laps) in contenders.iter().zip(&laps) {
            for (column, cell) in figures(laps, schedule) {
                table.set(contender.name, &format!("{rows} rows, {column}"), cell);
            }
        }
        let total = admin.query_one("SELECT sum(balance)::bigint FROM account", &[]).await?;
        ensure!(total.get::<_, i64>(0) == 0, "money was lost");
    }
    Ok(vec![table])
}

fn contenders(pool: &Pool, rows: i32) -> Result<Vec<Contender>> {
    let bank = |policy: PolicyBuilder| {
        anyhow::Ok((Db::builder(pool.clone()).policy(policy.build()?).build()?, rows))
    };
    let plain = async |(db, rows): Bank| transfer(db.with(), rows).await;
    let policy = Policy::builder;
    let short = policy().conflict_attempts(3).conflict_first_delay(MILLISECOND);
    Ok(vec![
        Contender::new("no sleep", bank(policy().conflict_first_delay(Duration::ZERO))?, plain),
        Contender::new("3 attempts from 1 ms", bank(short)?, plain),
        Contender::new("full jitter", bank(policy().conflict_attempts(1))?, with_full_jitter),
        Contender::new("default", bank(policy())?, plain),
        Contender::new("default, taking turns", bank(policy())?, async |(db, rows): Bank| {
            transfer(db.with().take_turns(), rows).await
        }),
    ])
}

async fn with_full_jitter((db, rows): Bank) -> Result<Ended> {
    for doublings in 1..10 {
        if let Ended::Committed = transfer(db.with(), rows).await? {
            return Ok(Ended::Committed);
        }
        sleep((MILLISECOND * (1 << doublings)).mul_f64(fastrand::f64())).await;
    }
    transfer(db.with(), rows).await
}

async fn transfer(options: Options<'_, Pool>, rows: i32) -> Result<Ended> {
    let one = fastrand::i32(1..=rows);
    let other = (one + fastrand::i32(0..rows - 1)) % rows + 1;
    // In a fixed order, since PostgreSQL takes a second to find a deadlock.
    let accounts = [one.min(other), one.max(other)];
    let call = options.name("transfer").serializable();
    match call.transaction(async |tx| move_money(tx, accounts).await).await {
        Ok(()) => Ok(Ended::Committed),
        Err(Error::Failure(f)) if f.kind() == FailureKind::Exhausted => Ok(Ended::GaveUp),
        Err(error) => Err(error.into()),
    }
}

async fn move_money(
    tx: &Transaction<'_>,
    [from, to]: [i32; 2],
) -> Result<(), tokio_postgres::Error> {
    let read = tx.prepare_cached("SELECT balance FROM account WHERE id = $1").await?;
    let write = tx.prepare_cached("UPDATE account SET balance = $2 WHERE id = $1").await?;
    let payer: i64 = tx.query_one(&read, &[&from]).await?.get(0);
    let payee: i64 = tx.query_one(&read, &[&to]).await?.get(0);
    tx.execute(&write, &[&from, &(payer - 1)]).await?;
    tx.execute(&write, &[&to, &(payee + 1)]).await.map(drop)
}

/// Rates count the commits within the slice, so that the sleeps of the last calls lower none.
fn figures(laps: &[Lap], schedule: Schedule) -> [(&'static str, String); 3] {
    let Lap { latencies, in_slice, gave_up, .. } = Lap::sum(laps);
    let rate = in_slice as f64 / (schedule.slice * schedule.rounds).as_secs_f64();
    let share = 100.0 * gave_up as f64 / (gave_up + latencies.len()) as f64;
    let p99 = quantile(latencies.iter().map(Duration::as_secs_f64), 0.99) * 1e3;
    [
        ("commits/s", format!("{rate:.0}")),
        ("gave up", if gave_up == 0 { "none".into() } else { format!("{share:.2}%") }),
        ("p99 ms", format!("{p99:.0}")),
    ]
}
