//! The ways to run a load. The first is always the bare driver.

use std::time::Duration;

use anyhow::Result;
use backon::{ExponentialBuilder, Retryable};
use pgretry::{Db, Options, Policy, Witness};
use sqlx::PgPool;
use tokio_postgres::Client;

use super::drivers::{Bare, sqlx_transaction};
use super::load::Load;
use crate::race::{Contender, Ended};
use crate::server::install;

pub const BARE: &str = "bare driver";
const AGAIN: &str = "bare driver again";

fn committed<T, E: Into<anyhow::Error>>(result: Result<T, E>) -> Result<Ended> {
    result.map(|_| Ended::Committed).map_err(Into::into)
}

pub async fn on_any_driver<D: Bare>(
    pool: &D,
    load: Load,
    admin: &Client,
) -> Result<Vec<Contender>> {
    match load {
        Load::Read | Load::Statement => Ok(in_autocommit(pool, load)),
        Load::Insert | Load::TpcB => in_a_transaction(pool, load, admin).await,
    }
}

fn in_autocommit<D: Bare>(pool: &D, load: Load) -> Vec<Contender> {
    let bare = async |(pool, load): (D, Load)| committed(pool.autocommit(load).await);
    let pgretry = async |(db, load): (Db<D>, Load)| match load {
        Load::Read => committed(db.read(async |conn| D::on(conn, load).await).await),
        _ => committed(db.statement(async |conn| D::on(conn, load).await).await),
    };
    vec![
        Contender::new(BARE, (pool.clone(), load), bare),
        Contender::new(AGAIN, (pool.clone(), load), bare),
        Contender::new("pgretry", (Db::new(pool.clone()), load), pgretry),
    ]
}

async fn in_a_transaction<D: Bare>(pool: &D, load: Load, admin: &Client) -> Result<Vec<Contender>> {
    let with = |witness| Db::builder(pool.clone()).witness(witness);
    let short_keys = Policy::builder().key_retention(Duration::from_secs(4)).build()?;
    let keyed = install(admin, "keyed", with(Witness::Auto).policy(short_keys)).await?;
    let ledger = install(admin, "ledger", with(Witness::Ledger)).await?;
    let (none, xid) = (with(Witness::None).build()?, with(Witness::Xid).build()?);

    let bare = async |(pool, load): (D, Load)| committed(pool.transact(load, None).await);
    let plain = async |(db, load): (Db<D>, Load)| transaction(db.with(), load).await;
    Ok(vec![
        Contender::new(BARE, (pool.clone(), load), bare),
        Contender::new(AGAIN, (pool.clone(), load), bare),
        Contender::new("marker by hand", (pool.clone(), load), async |(pool, load): (D, Load)| {
            committed(pool.transact(load, Some(fastrand::i64(..))).await)
        }),
        Contender::new(
            "pgretry, idempotent",
            (ledger.clone(), load),
            async |(db, load): (Db<D>, Load)| transaction(db.with().idempotent(), load).await,
        ),
        Contender::new(
            "pgretry, idempotent, turns",
            (ledger.clone(), load),
            async |(db, load): (Db<D>, Load)| {
                transaction(db.with().idempotent().name("load").take_turns(), load).await
            },
        ),
        Contender::new("pgretry, no witness", (none, load), plain),
        Contender::new("pgretry, ledger", (ledger, load), plain),
        Contender::new("pgretry, xid", (xid, load), plain),
        Contender::new("pgretry, keyed", (keyed, load), async |(db, load): (Db<D>, Load)| {
            let key = format!("{:032x}", fastrand::u128(..));
            committed(db.keyed(&key, async |tx| D::in_tx(tx, load).await).await)
        }),
    ])
}

async fn transaction<D: Bare>(options: Options<'_, D>, load: Load) -> Result<Ended> {
    committed(options.transaction(async |tx| D::in_tx(tx, load).await).await)
}

/// Other crates' retry loops. Neither can settle a commit in doubt.
pub fn only_on_sqlx(pool: &PgPool, load: Load) -> Vec<Contender> {
    if let Load::Read | Load::Statement = load {
        return Vec::new();
    }
    vec![
        Contender::new(
            "sqlx + backon",
            (pool.clone(), load),
            async |(pool, load): (PgPool, Load)| {
                committed((|| sqlx_transaction(&pool, load)).retry(ExponentialBuilder::new()).await)
            },
        ),
        #[cfg(feature = "dsql")]
        Contender::new(
            "Aurora DSQL connector",
            (pool.clone(), load),
            async |(pool, load): (PgPool, Load)| {
                use aurora_dsql_sqlx_connector::{OCCRetryConfig, retry_on_occ};
                committed(
                    retry_on_occ(&OCCRetryConfig::default(), || sqlx_transaction(&pool, load))
                        .await,
                )
            },
        ),
    ]
}
