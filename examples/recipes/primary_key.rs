//! A primary key that the caller chooses makes an INSERT safe to repeat. That needs no witness,
//! no table of pgretry's and no BEGIN.

use pgretry::Db;
use sqlx::PgPool;
use uuid::Uuid;

pub(crate) async fn run(url: &str) -> anyhow::Result<()> {
    let db = Db::new(PgPool::connect_lazy(url)?);
    // Outside the closure: an id made inside it would differ in each attempt.
    let id = Uuid::new_v4().to_string();

    // `idempotent` covers all that the closure does. To change a balance as well, use `keyed`.
    db.with()
        .idempotent()
        .statement(async |conn| {
            let sql = "INSERT INTO recipes_example.refund (id, amount) VALUES ($1::uuid, $2) \
                       ON CONFLICT (id) DO NOTHING";
            sqlx::query(sql).bind(&id).bind(25_i64).execute(conn).await
        })
        .await?;

    // No row affected is a success too: an earlier attempt made it, and its reply was lost.
    println!("refund {id}");
    Ok(())
}
