//! The real PgBouncer, in transaction mode.

use std::fmt;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use tokio::net::TcpStream;

use crate::error::{Context, Error, Result};
use crate::port::Port;
use crate::programs::{output_of, path};
use crate::sandbox::Sandbox;
use crate::support::wait_until;
use crate::url::{host_and_port, with_addr};

/// The installed PgBouncer in transaction mode on loopback. It is cleaned up as a
/// [`Cluster`](crate::Cluster) is.
///
/// ```no_run
/// # async fn example(cluster: pgretry_lab::Cluster) -> Result<(), pgretry_lab::Error> {
/// let pooler = pgretry_lab::PgBouncer::start(&cluster.url()).await?;
/// pgretry_lab::connect(&pooler.url()).await?.batch_execute("SELECT 1").await?;
/// pooler.kill().await?;
/// pooler.restart().await?;
/// # Ok(()) }
/// ```
pub struct PgBouncer {
    sandbox: Sandbox,
    port: Port,
    program: PathBuf,
    url: String,
    keeps_prepared_statements: bool,
}

impl PgBouncer {
    /// Starts it before the server in `upstream_url`. It serves any database there, and lets that
    /// URL's user in without a password.
    ///
    /// # Errors
    /// If the URL lacks a user or one TCP host, or PgBouncer is not installed or does not start.
    pub async fn start(upstream_url: &str) -> Result<Self> {
        Self::start_with(upstream_url, &[]).await
    }

    /// As [`start`](Self::start), with more lines for the `[pgbouncer]` section of its settings.
    ///
    /// # Errors
    /// As [`start`](Self::start).
    pub async fn start_with(upstream_url: &str, settings: &[(&str, &str)]) -> Result<Self> {
        Self::launch(upstream_url, settings, "").await
    }

    /// As [`start`](Self::start), with names that lead to the database `postgres` of other servers.
    ///
    /// # Errors
    /// As [`start`](Self::start).
    pub async fn start_with_aliases(
        upstream_url: &str,
        aliases: &[(&str, SocketAddr)],
    ) -> Result<Self> {
        let line = |(name, to): &(&str, SocketAddr)| {
            format!("{name} = host={} port={} dbname=postgres\n", to.ip(), to.port())
        };
        Self::launch(upstream_url, &[], &String::from_iter(aliases.iter().map(line))).await
    }

    async fn launch(upstream_url: &str, settings: &[(&str, &str)], aliases: &str) -> Result<Self> {
        let (host, upstream_port) = host_and_port(upstream_url)?;
        let users = user_list(upstream_url)?;
        let program = program()?;
        let keeps_prepared_statements = version(&program).is_some_and(|version| version >= (1, 21));
        let (sandbox, port) = (Sandbox::new()?, Port::reserve()?);

        let listen_port = port.addr.port().to_string();
        let lines: String = [
            ("listen_addr", "127.0.0.1"),
            ("listen_port", &listen_port),
            ("unix_socket_dir", ""),
            ("pool_mode", "transaction"),
            ("auth_type", "trust"),
            ("auth_file", "users.txt"),
            ("max_client_conn", "500"),
            ("server_login_retry", "1"),
            // sqlx and JDBC send it.
            ("ignore_startup_parameters", "extra_float_digits"),
        ]
        .into_iter()
        .chain(keeps_prepared_statements.then_some(("max_prepared_statements", "200")))
        .chain(settings.iter().copied())
        .map(|(name, value)| format!("{name} = {value}\n"))
        .collect();
        let ini = format!(
            "[databases]\n{aliases}* = host={host} port={upstream_port}\n[pgbouncer]\n{lines}"
        );
        sandbox.write("pgbouncer.ini", ini.as_bytes())?;
        sandbox.write("users.txt", users.as_bytes())?;

        let url = with_addr(upstream_url, port.addr);
        let pooler = Self { sandbox, port, program, url, keeps_prepared_statements };
        pooler.restart().await?;
        Ok(pooler)
    }

    /// The upstream's URL, pointed at PgBouncer.
    pub fn url(&self) -> String {
        self.url.clone()
    }

    /// Where it listens.
    pub fn addr(&self) -> SocketAddr {
        self.port.addr
    }

    /// Whether a named prepared statement outlives its transaction, as it does from version 1.21.
    pub fn keeps_prepared_statements(&self) -> bool {
        self.keeps_prepared_statements
    }

    /// Everything that it has logged.
    pub fn log(&self) -> String {
        self.sandbox.log()
    }

    /// Kills it with SIGKILL. Does nothing if it is down.
    ///
    /// # Errors
    /// If it does not end.
    pub async fn kill(&self) -> Result<()> {
        self.sandbox.end("KILL").await
    }

    /// Starts it again on the same port, after killing it if it runs.
    ///
    /// # Errors
    /// If it does not start; the message ends with its log.
    pub async fn restart(&self) -> Result<()> {
        self.kill().await?;
        self.sandbox.spawn(Command::new(&self.program).arg("pgbouncer.ini"))?;
        wait_until("PgBouncer listens", || async {
            self.sandbox.pid().is_none() || TcpStream::connect(self.addr()).await.is_ok()
        })
        .await?;
        self.sandbox.pid().map(drop).ok_or_else(|| self.sandbox.failure("PgBouncer did not start"))
    }
}

// The URL may hold a password.
impl fmt::Debug for PgBouncer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PgBouncer").field("addr", &self.addr()).finish_non_exhaustive()
    }
}

fn program() -> Result<PathBuf> {
    let folders = path().chain(["/usr/sbin".into()]);
    folders.map(|dir| dir.join("pgbouncer")).find(|file| file.is_file()).ok_or_else(|| {
        Error::new(
            "pgbouncer was not found on PATH or in /usr/sbin. Install it with \
             `apt-get install pgbouncer`, `dnf install pgbouncer` or `brew install pgbouncer`",
        )
    })
}

fn version(program: &Path) -> Option<(u32, u32)> {
    let text = output_of(Command::new(program).arg("--version"))?;
    let mut numbers = text.split_whitespace().nth(1)?.split('.').map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

fn user_list(url: &str) -> Result<String> {
    let without_parameters = url.split('?').next().unwrap_or(url);
    let config: tokio_postgres::Config = without_parameters.parse().context("bad URL")?;
    let user = config.get_user().ok_or_else(|| Error::new("the URL must name a user"))?;
    let password = String::from_utf8_lossy(config.get_password().unwrap_or_default());
    Ok(format!("\"{}\" \"{}\"\n", user.replace('"', "\"\""), password.replace('"', "\"\"")))
}
