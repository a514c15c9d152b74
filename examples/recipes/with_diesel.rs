//! diesel-async, pooled by deadpool; bb8 works alike. pgretry's feature is `diesel-async`.

use diesel::{ExpressionMethods, QueryDsl};
use diesel_async::pooled_connection::AsyncDieselConnectionManager;
use diesel_async::pooled_connection::deadpool::Pool;
use diesel_async::{AsyncPgConnection, RunQueryDsl};
use pgretry::Db;

diesel::table! {
    recipes_example.payment {
        id -> BigInt,
        amount -> BigInt,
    }
}

pub(crate) async fn run(url: &str) -> anyhow::Result<()> {
    let manager = AsyncDieselConnectionManager::<AsyncPgConnection>::new(url);
    let db = Db::new(Pool::builder(manager).build()?);

    let id: i64 = db
        .transaction(async |tx| {
            diesel::insert_into(payment::table)
                .values(payment::amount.eq(25))
                .returning(payment::id)
                .get_result(&mut **tx)
                .await
        })
        .await?;

    let paid: i64 = db
        .read(async |conn| payment::table.find(id).select(payment::amount).first(conn).await)
        .await?;
    println!("payment {id}: {paid}");
    Ok(())
}
