//! The ways to run a load. The first is always the bare driver.

use anyhow::Result;
use backon::{ExponentialBuilder, Retryable};
use pgretry::{Db, Options, Witness};
use sqlx::PgPool;

use super::drivers::{Bare, sqlx_transaction};
use super::filter::{DriverName, Way};
use super::load::Load;
use crate::race::{Contender, Ended};
use crate::server;

pub const BARE: &str = "bare";
const AGAIN: &str = "bare again";

/// They share one new pool of `size` connections.
pub fn all(
    driver: DriverName,
    url: &str,
    size: u32,
    load: Load,
    ways: &[Way],
) -> Result<Vec<Contender>> {
    match driver {
        DriverName::Sqlx => {
            let pool = server::sqlx(url, size)?;
            let others = ways.iter().filter_map(|way| other_crate(&pool, load, *way));
            Ok(on_any_driver(&pool, load, ways)?.into_iter().chain(others).collect())
        }
        DriverName::TokioPostgres => on_any_driver(&server::deadpool(url, size)?, load, ways),
    }
}

fn committed<T, E: Into<anyhow::Error>>(result: Result<T, E>) -> Result<Ended> {
    result.map(|_| Ended::Committed).map_err(Into::into)
}

fn on_any_driver<D: Bare>(pool: &D, load: Load, ways: &[Way]) -> Result<Vec<Contender>> {
    let mut all = vec![bare(BARE, pool, load)];
    all.extend(ways.contains(&Way::Again).then(|| bare(AGAIN, pool, load)));
    if load.is_autocommit() {
        all.push(in_autocommit(Db::new(pool.clone()), load));
    } else {
        for &way in ways {
            all.extend(in_a_transaction(pool, load, way)?);
        }
    }
    Ok(all)
}

fn bare<D: Bare>(name: &'static str, pool: &D, load: Load) -> Contender {
    Contender::new(name, pool.clone(), move |pool| async move {
        match load.is_autocommit() {
            true => committed(pool.autocommit(load).await),
            false => committed(pool.transact(load, None).await),
        }
    })
}

fn in_autocommit<D: Bare>(db: Db<D>, load: Load) -> Contender {
    let name = if load == Load::Read { "`read`" } else { "`statement`" };
    Contender::new(name, (db, load), async |(db, load): (Db<D>, Load)| match load {
        Load::Read => committed(db.read(async |conn| D::on(conn, load).await).await),
        _ => committed(db.statement(async |conn| D::on(conn, load).await).await),
    })
}

fn in_a_transaction<D: Bare>(pool: &D, load: Load, way: Way) -> Result<Option<Contender>> {
    let db = |witness| Db::builder(pool.clone()).witness(witness).build();
    Ok(Some(match way {
        Way::Ledger => plain("ledger", db(Witness::Ledger)?, load),
        Way::Xid => plain("xid", db(Witness::Xid)?, load),
        Way::NoWitness => plain("no witness", db(Witness::None)?, load),
        Way::Keyed => keyed(db(Witness::Auto)?, load),
        Way::Idempotent => Contender::new("idempotent", db(Witness::Auto)?, move |db| async move {
            transaction(db.with().idempotent(), load).await
        }),
        Way::Turns => Contender::new("turns", db(Witness::Auto)?, move |db| async move {
            transaction(db.with().idempotent().name("load").take_turns(), load).await
        }),
        Way::ByHand => Contender::new("marker by hand", pool.clone(), move |pool| async move {
            committed(pool.transact(load, Some(fastrand::i64(..))).await)
        }),
        _ => return Ok(None),
    }))
}

pub fn plain<D: Bare>(name: &'static str, db: Db<D>, load: Load) -> Contender {
    Contender::new(name, db, move |db| async move { transaction(db.with(), load).await })
}

pub fn keyed<D: Bare>(db: Db<D>, load: Load) -> Contender {
    Contender::new("keyed", (db, load), async |(db, load): (Db<D>, Load)| {
        let key = format!("{:032x}", fastrand::u128(..));
        committed(db.keyed(&key, async |tx| D::in_tx(tx, load).await).await)
    })
}

async fn transaction<D: Bare>(options: Options<'_, D>, load: Load) -> Result<Ended> {
    committed(options.transaction(async |tx| D::in_tx(tx, load).await).await)
}

/// Other crates' retry loops. Neither can settle a commit in doubt.
fn other_crate(pool: &PgPool, load: Load, way: Way) -> Option<Contender> {
    match way {
        _ if load.is_autocommit() => None,
        Way::Backon => Some(Contender::new("backon", pool.clone(), move |pool| async move {
            committed((|| sqlx_transaction(&pool, load)).retry(ExponentialBuilder::new()).await)
        })),
        #[cfg(feature = "dsql")]
        Way::Dsql => Some(Contender::new("DSQL connector", pool.clone(), move |pool| async move {
            use aurora_dsql_sqlx_connector::{OCCRetryConfig, retry_on_occ};
            let config = OCCRetryConfig::default();
            committed(retry_on_occ(&config, || sqlx_transaction(&pool, load)).await)
        })),
        _ => None,
    }
}
