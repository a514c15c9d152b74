//! Finding the server as psql would.

mod contact;
mod node;

use anyhow::Context;
use deadpool_postgres::{Manager, ManagerConfig, Pool, PoolBuilder, Runtime};
use pgretry::Failure;
use pgretry_connect::Settings;
use tokio_postgres::error::DbError;
use tokio_postgres::{Client, Error};

pub(crate) use node::Node;

use crate::problem::Problem;

/// The `--url` flag.
#[derive(clap::Args)]
pub(crate) struct ServerArgs {
    /// The server, as postgres://user@host:port/dbname or as key=value pairs; each of several
    /// hosts is a node. PG* variables and ~/.pgpass fill in the rest
    #[arg(long, env = "DATABASE_URL", hide_env_values = true)]
    url: Option<String>,
}

impl ServerArgs {
    pub(crate) fn settings(&self) -> anyhow::Result<Settings> {
        Settings::gather(self.url.as_deref().unwrap_or_default())
    }

    /// Whether the flag was given, and not only its variable.
    pub(crate) fn has_url_flag(&self) -> bool {
        self.url != std::env::var("DATABASE_URL").ok()
    }

    pub(crate) fn nodes(&self) -> anyhow::Result<Vec<Node>> {
        nodes(self.url.as_deref().unwrap_or_default())
    }
}

/// One node for each host of a connection string, and at least one. Nothing is connected yet.
pub(crate) fn nodes(connection_string: &str) -> anyhow::Result<Vec<Node>> {
    Settings::gather(connection_string)
        .and_then(|settings| Node::all(&settings))
        .context("connection settings")
}

/// The failure of a call over `nodes`, naming each to which no connection could be made.
pub(crate) fn problem(failure: &Failure, nodes: &[Node]) -> Problem {
    let mut problem = Problem::from(failure);
    let obstacles: Vec<_> = nodes.iter().filter_map(Node::obstacle).collect();
    let Some(first) = obstacles.first() else { return problem };
    let mut sentences: Vec<_> = obstacles.iter().map(|why| why.message.as_str()).collect();
    if nodes.iter().any(|node| node.contact.was_made()) {
        sentences.insert(0, &problem.message);
    } else {
        problem.remedy = first.remedy;
    }
    problem.message = sentences.join("; ");
    problem
}

/// Runs `queries` where no other role's function, operator or type can stand in for a built-in one.
/// The setting ends with their transaction, so that it does not reach a pooler's next client.
pub(crate) async fn with_secure_path<T>(
    client: &Client,
    queries: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    client.batch_execute("BEGIN; SET LOCAL search_path = pg_catalog, pg_temp").await?;
    let result = queries.await;
    let ended = client.batch_execute("ROLLBACK").await;
    result.and_then(|value| ended.map(|()| value))
}

impl Node {
    /// Passes on what the server says with RAISE NOTICE and the like.
    pub(crate) fn on_notice(mut self, on_notice: fn(&DbError)) -> Self {
        self.on_notice = on_notice;
        self
    }

    pub(crate) fn pool(&self) -> PoolBuilder {
        let config = self.config.clone();
        let manager = Manager::from_connect(config, self.clone(), ManagerConfig::default());
        Pool::builder(manager).runtime(Runtime::Tokio1)
    }
}
