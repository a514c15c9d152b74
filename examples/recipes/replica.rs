//! Reads on a replica. One `Db` sends every call to the node that accepts writes, so the replica
//! gets a `Db` of its own, and with it a circuit breaker of its own.

use pgretry::{Db, Error, Policy};
use sqlx::PgPool;

pub(crate) async fn run(url: &str, replica_url: &str) -> anyhow::Result<()> {
    let primary = Db::new(PgPool::connect_lazy(url)?);
    // There is somewhere else to go, so it does not wait for an outage to end.
    let brief = Policy::builder().transient_attempts(2).build()?;
    let replica =
        Db::builder(PgPool::connect_lazy(replica_url)?).name("replica").policy(brief).build()?;

    let pay = "INSERT INTO recipes_example.payment (amount) VALUES (25) RETURNING id";
    let id =
        primary.transaction(async |tx| sqlx::query_scalar(pay).fetch_one(&mut **tx).await).await?;

    let (amount, source) = match amount(&replica, id).await {
        Ok(Some(amount)) => (Some(amount), "replica"),
        // A replica lags, so a row that it lacks may still exist. And it may be down.
        Ok(None) | Err(Error::Failure(_)) => (amount(&primary, id).await?, "primary"),
        Err(error) => return Err(error.into()),
    };
    println!("payment {id}: {amount:?}, from the {source}");
    Ok(())
}

/// A query that the replica cancels, to replay the primary's changes, is a conflict and runs again.
async fn amount(db: &Db<PgPool>, id: i64) -> Result<Option<i64>, Error<sqlx::Error>> {
    let sql = "SELECT amount FROM recipes_example.payment WHERE id = $1";
    db.read(async |conn| sqlx::query_scalar(sql).bind(id).fetch_optional(conn).await).await
}
