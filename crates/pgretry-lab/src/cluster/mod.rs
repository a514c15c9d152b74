//! A throwaway PostgreSQL server.

mod builder;
mod crash;
mod standby;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use postgres_protocol::escape::escape_identifier;
use tokio_postgres::Client;

pub use builder::ClusterBuilder;
pub use standby::Replication;

use crate::error::{Context, Result};
use crate::port::Port;
use crate::sandbox::Sandbox;
use crate::support::{connect, wait_until};

/// A throwaway PostgreSQL server on loopback, with trust authentication and the superuser
/// `postgres`.
///
/// It belongs to no runtime, so many tests can share one in a `static`. Its processes and files go
/// when it is dropped or its owner ends, even by SIGKILL. Its port stays the same over restarts.
///
/// ```no_run
/// # async fn example() -> Result<(), pgretry_lab::Error> {
/// let cluster = pgretry_lab::Cluster::start().await?;
/// cluster.connect().await?.batch_execute("CREATE TABLE payment (id int)").await?;
/// cluster.crash().await?;
/// cluster.restart().await?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Cluster {
    sandbox: Sandbox,
    port: Port,
    bindir: PathBuf,
    recipe: ClusterBuilder,
}

impl Cluster {
    /// Starts a cluster with the default settings.
    ///
    /// # Errors
    /// As [`ClusterBuilder::start`].
    pub async fn start() -> Result<Self> {
        Self::builder().start().await
    }

    /// Begins a cluster with settings or files of its own.
    pub fn builder() -> ClusterBuilder {
        ClusterBuilder::default()
    }

    /// Where the server listens.
    pub fn addr(&self) -> SocketAddr {
        self.port.addr
    }

    /// The URL of the database `postgres`.
    pub fn url(&self) -> String {
        self.database_url("postgres")
    }

    /// The folder of the server's Unix socket.
    pub fn socket_dir(&self) -> &Path {
        self.sandbox.dir()
    }

    /// The URL of a database, which need not exist.
    pub fn database_url(&self, name: &str) -> String {
        const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-');
        format!("postgres://postgres@{}/{}", self.addr(), utf8_percent_encode(name, ESCAPED))
    }

    /// Creates an empty database and gives its URL.
    ///
    /// # Errors
    /// If it exists, or the server is down.
    pub async fn create_database(&self, name: &str) -> Result<String> {
        let sql = format!("CREATE DATABASE {} TEMPLATE template0", escape_identifier(name));
        let created = self.connect().await?.batch_execute(&sql).await;
        created.context(format_args!("cannot create the database {name:?}"))?;
        Ok(self.database_url(name))
    }

    /// Connects to the database `postgres` as the superuser, by the Unix socket.
    ///
    /// # Errors
    /// If the server is down.
    pub async fn connect(&self) -> Result<Client> {
        connect(&self.conninfo()).await
    }

    fn conninfo(&self) -> String {
        let host = builder::quoted(&self.socket_dir().to_string_lossy());
        format!("host={host} port={} user=postgres", self.addr().port())
    }

    /// Everything that the server has logged, over all its restarts.
    pub fn log(&self) -> String {
        self.sandbox.log()
    }

    pub(crate) fn log_path(&self) -> PathBuf {
        self.sandbox.log_path()
    }

    /// Shuts the server down cleanly, in fast mode. Does nothing if it is down.
    ///
    /// # Errors
    /// If it does not end.
    pub async fn stop(&self) -> Result<()> {
        self.sandbox.end("INT").await
    }

    /// Starts the server again and waits until it accepts connections. One that is running is
    /// stopped first.
    ///
    /// # Errors
    /// If it does not start; the message ends with its log.
    pub async fn restart(&self) -> Result<()> {
        self.stop().await?;
        self.sandbox.spawn(Command::new(self.bindir.join("postgres")).args(["-D", "data"]))?;
        self.accepting().await
    }

    async fn accepting(&self) -> Result<()> {
        let settled = || async { self.sandbox.pid().is_none() || self.connect().await.is_ok() };
        match wait_until("PostgreSQL accepts connections", settled).await {
            Ok(()) if self.sandbox.pid().is_some() => Ok(()),
            Ok(()) => Err(self.sandbox.failure("PostgreSQL did not start")),
            Err(error) => Err(self.sandbox.failure(error)),
        }
    }
}
