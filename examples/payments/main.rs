//! A payments service on axum and sqlx. A client may send a payment again at any time.

mod api;
mod bank;
mod error;
mod request_id;

use std::env;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::Context;
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use pgretry::{Db, Policy};
use sqlx::PgPool;
use tokio::net::TcpListener;

use crate::bank::Bank;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).init();
    let url = setting("DATABASE_URL").context("set DATABASE_URL to a database for the example")?;
    let port = setting("PORT").map_or(Ok(3000), |port| port.parse());
    let port: u16 = port.context("PORT is not a port number")?;
    // Before the `Db`, which describes its metrics when it is built.
    let metrics = install_metrics()?;

    let pool = PgPool::connect_lazy(&url).context("DATABASE_URL is not a PostgreSQL URL")?;
    let db = Db::builder(pool).name("payments").policy(policy()?).build()?;
    let bank = Bank::open(db.with_error()).await.context("cannot create the tables")?;

    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
    let listener = listener.with_context(|| format!("cannot listen on port {port}"))?;
    println!("listening on http://{}", listener.local_addr()?);
    axum::serve(listener, api::router(bank, metrics)).with_graceful_shutdown(stop_signal()).await?;
    // Tickets that are still unsettled after this are logged.
    let _ = tokio::time::timeout(Duration::from_secs(5), db.until_settled()).await;
    Ok(())
}

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn policy() -> anyhow::Result<Policy> {
    let Some(path) = setting("POLICY_FILE") else {
        // An HTTP client does not wait for as long as a failover takes. It sends again.
        return Ok(Policy::builder().deadline(Duration::from_secs(10)).build()?);
    };
    let text = std::fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
    Policy::from_toml(&text).with_context(|| format!("{path} is not a policy"))
}

fn install_metrics() -> anyhow::Result<PrometheusHandle> {
    let attempts = Matcher::Full("pgretry_call_attempts".into());
    let metrics = PrometheusBuilder::new()
        .set_buckets(&[0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1.0, 5.0, 10.0])?
        .set_buckets_for_metric(attempts, &[1.0, 2.0, 3.0, 5.0, 10.0, 20.0])?
        .install_recorder()?;
    // Without this, samples pile up while nobody scrapes.
    let upkeep = metrics.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });
    Ok(metrics)
}

async fn stop_signal() {
    #[cfg(unix)]
    if let Ok(mut term) = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())
    {
        return tokio::select! {
            _ = term.recv() => {}
            _ = tokio::signal::ctrl_c() => {}
        };
    }
    let _ = tokio::signal::ctrl_c().await;
}
