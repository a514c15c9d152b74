//! Runs one recipe. Each makes one payment, also if its COMMIT or the reply is lost.

mod primary_key;
mod with_diesel;
mod with_sea_orm;
mod with_tokio_postgres;

use std::env;

use anyhow::{Context, bail};
use sqlx::{Connection, Executor, PgConnection};

const USAGE: &str = "usage: recipes tokio-postgres | diesel | sea-orm | primary-key";

const SCHEMA: &str = "
    CREATE SCHEMA IF NOT EXISTS recipes_example;
    CREATE TABLE IF NOT EXISTS recipes_example.payment (id bigserial PRIMARY KEY, amount bigint NOT NULL);
    CREATE TABLE IF NOT EXISTS recipes_example.refund (id uuid PRIMARY KEY, amount bigint NOT NULL)";

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).init();
    let recipe = env::args_os().nth(1).unwrap_or_default();
    match recipe.to_str() {
        Some("tokio-postgres") => with_tokio_postgres::run(&database().await?).await,
        Some("diesel") => with_diesel::run(&database().await?).await,
        Some("sea-orm") => with_sea_orm::run(&database().await?).await,
        Some("primary-key") => primary_key::run(&database().await?).await,
        _ => bail!(USAGE),
    }
}

/// Creates the recipes' tables, and returns the URL.
async fn database() -> anyhow::Result<String> {
    let url = env::var("DATABASE_URL").ok().filter(|url| !url.trim().is_empty());
    let url = url.context("set DATABASE_URL to a database for the example")?;
    let mut conn = PgConnection::connect(&url).await.context("cannot connect to DATABASE_URL")?;
    conn.execute(SCHEMA).await.context("cannot create the tables")?;
    conn.close().await?;
    Ok(url)
}
