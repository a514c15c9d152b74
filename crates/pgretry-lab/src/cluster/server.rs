//! Running a cluster, and reaching it.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use postgres_protocol::escape::escape_identifier;
use tokio_postgres::Client;

use super::recipe::{DEFAULTS, Recipe, quoted};
use crate::error::{Context, Result};
use crate::port::Port;
use crate::programs::bindir;
use crate::sandbox::Sandbox;
use crate::support::{connect, wait_until};

/// A throwaway PostgreSQL server on loopback, with trust authentication and the superuser
/// `postgres`.
///
/// It belongs to no runtime, so many tests can share one in a `static`. Its processes and files go
/// when it is dropped or its owner ends, even by SIGKILL. Its port stays the same over restarts.
/// It runs with `fsync = off`, and as the user `nobody` if its owner is root.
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
    pub(super) sandbox: Sandbox,
    port: Port,
    pub(super) bindir: PathBuf,
    pub(super) recipe: Recipe,
}

impl Cluster {
    pub(super) fn allocate(recipe: Recipe) -> Result<Self> {
        let bindir = bindir()?;
        Ok(Self { sandbox: Sandbox::new()?, port: Port::reserve()?, bindir, recipe })
    }

    pub(super) fn configure(&self, extra: &[(&str, &str)]) -> Result<()> {
        let (port, dir) = (self.addr().port().to_string(), self.socket_dir().to_string_lossy());
        let config: String = DEFAULTS
            .into_iter()
            .chain(self.recipe.settings.iter().map(|(name, value)| (&**name, &**value)))
            .chain([("port", &*port), ("unix_socket_directories", &*dir)])
            .chain(extra.iter().copied())
            .map(|(name, value)| format!("{name} = {}\n", quoted(value)))
            .collect();
        self.sandbox.write("data/postgresql.conf", config.as_bytes())?;
        for (name, bytes) in &self.recipe.files {
            self.sandbox.write(&format!("data/{name}"), bytes)?;
        }
        // From here on the log is the server's alone.
        self.sandbox.write("log", b"")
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

    pub(super) fn conninfo(&self) -> String {
        let host = quoted(&self.socket_dir().to_string_lossy());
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
        self.thaw()?;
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

    pub(super) async fn accepting(&self) -> Result<()> {
        let settled = || async { self.sandbox.pid().is_none() || self.connect().await.is_ok() };
        match wait_until("PostgreSQL accepts connections", settled).await {
            Ok(()) if self.sandbox.pid().is_some() => Ok(()),
            Ok(()) => Err(self.sandbox.failure("PostgreSQL did not start")),
            Err(error) => Err(self.sandbox.failure(error)),
        }
    }
}
