//! Runs one recipe. Each does its work once, also if its COMMIT or the reply is lost.

#[cfg(feature = "blocking")]
mod blocking_diesel;
mod outbox;
mod primary_key;
mod replica;
mod tenants;
mod with_diesel;
mod with_sea_orm;
mod with_tokio_postgres;

use std::env;

use anyhow::{Context, bail};
use sqlx::{Connection, Executor, PgConnection};

const USAGE: &str = "usage: recipes tokio-postgres | diesel | sea-orm | blocking-diesel | \
    primary-key | tenants | outbox KEY | replica";

const SCHEMA: &str = "
    CREATE SCHEMA IF NOT EXISTS recipes_example;
    CREATE TABLE IF NOT EXISTS recipes_example.payment (id bigserial PRIMARY KEY, amount bigint NOT NULL);
    CREATE TABLE IF NOT EXISTS recipes_example.refund (id uuid PRIMARY KEY, amount bigint NOT NULL);
    CREATE TABLE IF NOT EXISTS recipes_example.outbox (id bigserial PRIMARY KEY, message text NOT NULL)";

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).init();
    let recipe = env::args_os().nth(1).unwrap_or_default();
    match recipe.to_str() {
        Some("tokio-postgres") => with_tokio_postgres::run(&database().await?).await,
        Some("diesel") => with_diesel::run(&database().await?).await,
        Some("sea-orm") => with_sea_orm::run(&database().await?).await,
        Some("primary-key") => primary_key::run(&database().await?).await,
        Some("tenants") => tenants::run(&database().await?).await,
        Some("outbox") => {
            let key =
                env::args_os().nth(2).and_then(|key| key.into_string().ok()).context(USAGE)?;
            outbox::run(&database().await?, &key).await
        }
        Some("replica") => {
            let replica =
                setting("REPLICA_URL").context("set REPLICA_URL to a replica of the database")?;
            replica::run(&database().await?, &replica).await
        }
        #[cfg(feature = "blocking")]
        Some("blocking-diesel") => {
            let url = database().await?;
            tokio::task::spawn_blocking(move || blocking_diesel::run(&url)).await?
        }
        #[cfg(not(feature = "blocking"))]
        Some("blocking-diesel") => bail!("this recipe needs libpq, and `--features blocking`"),
        _ => bail!(USAGE),
    }
}

/// Creates the recipes' tables, and returns the URL.
async fn database() -> anyhow::Result<String> {
    let url = setting("DATABASE_URL").context("set DATABASE_URL to a database for the example")?;
    let mut conn = PgConnection::connect(&url).await.context("cannot connect to DATABASE_URL")?;
    conn.execute(SCHEMA).await.context("cannot create the tables")?;
    conn.close().await?;
    Ok(url)
}

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}
