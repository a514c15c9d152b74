//! tokio-postgres, pooled by deadpool. pgretry's feature is `tokio-postgres`.

use deadpool_postgres::{Manager, Pool};
use pgretry::Db;
use tokio_postgres::NoTls;

pub(crate) async fn run(url: &str) -> anyhow::Result<()> {
    let db = Db::new(Pool::builder(Manager::new(url.parse()?, NoTls)).build()?);
    let amount = 25_i64;

    let id: i64 = db
        .transaction(async |tx| {
            let sql = "INSERT INTO recipes_example.payment (amount) VALUES ($1) RETURNING id";
            tx.query_one(sql, &[&amount]).await?.try_get(0)
        })
        .await?;

    let sql = "SELECT amount FROM recipes_example.payment WHERE id = $1";
    let paid: i64 = db.read(async |conn| conn.query_one(sql, &[&id]).await?.try_get(0)).await?;
    println!("payment {id}: {paid}");
    Ok(())
}
