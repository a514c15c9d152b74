//! Creating a cluster's files.

use std::process::Command;

use super::Cluster;
use crate::error::{Error, Result};
use crate::port::Port;
use crate::programs::bindir;
use crate::sandbox::Sandbox;

const DEFAULTS: [(&str, &str); 8] = [
    ("listen_addresses", "127.0.0.1"),
    ("fsync", "off"),
    ("max_connections", "300"),
    ("shared_buffers", "64MB"),
    // Keeps these segments in the data folder, so that a killed server leaks none.
    ("dynamic_shared_memory_type", "mmap"),
    ("wal_keep_size", "256MB"),
    ("wal_retrieve_retry_interval", "100ms"),
    ("log_line_prefix", "%m [%p] %d "),
];

/// The settings and files of a [`Cluster`] that is yet to start.
#[derive(Clone, Default)]
#[must_use]
pub struct ClusterBuilder {
    settings: Vec<(String, String)>,
    files: Vec<(String, Vec<u8>)>,
}

impl ClusterBuilder {
    /// Sets a parameter in `postgresql.conf`. Give the value without quotes.
    pub fn setting(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.push((name.into(), value.into()));
        self
    }

    /// Replaces the rules of `pg_hba.conf` for TCP connections. The lab keeps a line ahead of
    /// them that trusts `postgres` on the Unix socket, which it uses itself.
    pub fn hba(self, text: impl AsRef<str>) -> Self {
        let own = "local all postgres trust\nlocal replication postgres trust";
        self.file("pg_hba.conf", format!("{own}\n{}\n", text.as_ref()))
    }

    /// Puts a file with mode 0600 in the data folder, such as `server.key` for TLS.
    pub fn file(mut self, name: impl Into<String>, bytes: impl AsRef<[u8]>) -> Self {
        self.files.push((name.into(), bytes.as_ref().to_vec()));
        self
    }

    /// Creates the cluster, starts it and waits until it accepts connections.
    ///
    /// # Errors
    /// If PostgreSQL is not installed or does not start; the message ends with its log.
    pub async fn start(self) -> Result<Cluster> {
        if let Some((name, _)) = self.files.iter().find(|(name, _)| name.contains('/')) {
            return Err(Error::new(format!("the file name {name:?} must not contain a slash")));
        }
        let cluster = self.allocate()?;
        let mut initdb = Command::new(cluster.bindir.join("initdb"));
        initdb.args(["-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8"]);
        cluster.sandbox.run(initdb.args(["--no-locale", "--no-sync"])).await?;
        cluster.configure(&[])?;
        cluster.restart().await?;
        Ok(cluster)
    }

    pub(super) fn allocate(self) -> Result<Cluster> {
        let bindir = bindir()?;
        Ok(Cluster { sandbox: Sandbox::new()?, port: Port::reserve()?, bindir, recipe: self })
    }
}

// The files may be private keys.
impl std::fmt::Debug for ClusterBuilder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ClusterBuilder").field("settings", &self.settings).finish_non_exhaustive()
    }
}

impl Cluster {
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
}

/// Quotes as `postgresql.conf` and libpq's connection strings both understand.
pub(super) fn quoted(value: &str) -> String {
    format!("'{}'", value.replace('\\', r"\\").replace('\'', r"\'"))
}
