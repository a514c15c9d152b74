//! An effect after commit, such as sending a receipt.
//!
//! It cannot go in the closure, which may run again. Nor is "send unless replayed" enough: if the
//! first call commits and yet ends unknown, the second is a replay, and nobody sends. So the message
//! commits with the payment, as a row, and a sender works through those rows.

use pgretry::Db;
use sqlx::PgPool;

pub(crate) async fn run(url: &str, key: &str) -> anyhow::Result<()> {
    let db = Db::new(PgPool::connect_lazy(url)?);
    db.install().await?;

    let paid = db
        .keyed(key, async |tx| {
            let pay = "INSERT INTO recipes_example.payment (amount) VALUES (25) RETURNING id";
            let id: i64 = sqlx::query_scalar(pay).fetch_one(&mut **tx).await?;
            let post = "INSERT INTO recipes_example.outbox (message) VALUES ($1)";
            sqlx::query(post).bind(format!("receipt for payment {id}")).execute(&mut **tx).await?;
            Ok(id)
        })
        .await?;
    println!("payment {}, replayed: {}", paid.value, paid.replayed);

    // A service also runs this on a timer, for the client that never comes back.
    send_pending(&db).await
}

/// Sends each message at least once. After a crash between the sending and the DELETE, or with two
/// senders, one goes out again, so its receiver drops an id that it has seen.
async fn send_pending(db: &Db<PgPool>) -> anyhow::Result<()> {
    let oldest = "SELECT id, message FROM recipes_example.outbox ORDER BY id LIMIT 1";
    let delete = "DELETE FROM recipes_example.outbox WHERE id = $1";
    loop {
        let next: Option<(i64, String)> =
            db.read(async |conn| sqlx::query_as(oldest).fetch_optional(conn).await).await?;
        let Some((id, message)) = next else { return Ok(()) };

        println!("sent message {id}: {message}");

        let sent = db.with().idempotent();
        sent.statement(async |conn| sqlx::query(delete).bind(id).execute(conn).await).await?;
    }
}
