//! Runs the real binary, with an empty environment, against the lab.

use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use pgretry_lab::{Cluster, connect, wait_until};
use serde_json::Value;
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio::sync::OnceCell;
use tokio_postgres::Client;

pub(crate) const MAX_WAIT: Duration = Duration::from_secs(120);

/// A folder of this test run in which no server has a socket.
pub(crate) const NOWHERE: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/no-server");

/// The command. Unless the test names a host, it can reach no server.
pub(crate) fn pgretry(args: &[&str]) -> Command {
    isolated(Command::new(env!("CARGO_BIN_EXE_pgretry")), args)
}

/// The command, in a process that a line of shell has prepared.
pub(crate) fn pgretry_after(shell: &str, args: &[&str]) -> Command {
    let mut command = Command::new("/bin/sh");
    let script = format!(r#"{shell}; exec "$0" "$@""#);
    command.args(["-c", &script, env!("CARGO_BIN_EXE_pgretry")]);
    isolated(command, args)
}

fn isolated(mut command: Command, args: &[&str]) -> Command {
    command.args(args).env_clear().env("HOME", NOWHERE).env("PGHOST", NOWHERE);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

/// A process that has ended.
#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Ran {
    #[track_caller]
    pub(crate) fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{self:#?}");
        self
    }

    #[track_caller]
    pub(crate) fn says(self, text: &str) -> Self {
        assert!(
            self.stdout.contains(text) || self.stderr.contains(text),
            "no {text:?} in {self:#?}"
        );
        self
    }

    #[track_caller]
    pub(crate) fn hides(self, text: &str) -> Self {
        assert!(
            !self.stdout.contains(text) && !self.stderr.contains(text),
            "{text:?} in {self:#?}"
        );
        self
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }
}

pub(crate) async fn finish(child: Child) -> Ran {
    let output = tokio::time::timeout(MAX_WAIT, child.wait_with_output()).await;
    let Output { status, stdout, stderr } = output.expect("the process hangs").unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Ran { code: status.code(), stdout, stderr }
}

pub(crate) async fn run(command: &mut Command) -> Ran {
    finish(command.spawn().unwrap()).await
}

pub(crate) async fn run_with_input(command: &mut Command, input: impl AsRef<[u8]>) -> Ran {
    let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    // The command may refuse the input before it has read all of it.
    let feed = async move { drop(stdin.write_all(input.as_ref()).await) };
    tokio::join!(feed, finish(child)).1
}

/// Sends a signal, such as `INT` for Ctrl-C.
pub(crate) async fn signal(child: &Child, name: &str) {
    let kill = format!("kill -{name} {}", child.id().unwrap());
    assert!(Command::new("sh").args(["-c", &kill]).status().await.unwrap().success());
}

/// Writes a file that only its owner can read, and gives its path.
pub(crate) fn write(folder: &TempDir, name: &str, content: impl AsRef<[u8]>) -> String {
    use std::os::unix::fs::PermissionsExt;
    let path = folder.path().join(name);
    std::fs::write(&path, content).unwrap();
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
    path.to_str().unwrap().to_owned()
}

pub(crate) fn docs(page: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs").join(page)
}

pub(crate) async fn shared_cluster() -> &'static Cluster {
    static CLUSTER: OnceCell<Cluster> = OnceCell::const_new();
    CLUSTER.get_or_init(async || Cluster::start().await.unwrap()).await
}

/// A database of one test's own, with an empty table `payment (id int, note text)`.
pub(crate) struct Database {
    pub(crate) url: String,
    pub(crate) judge: Client,
}

impl Database {
    pub(crate) async fn major_version(&self) -> i32 {
        let sql = "SELECT current_setting('server_version_num')::int / 10000";
        self.judge.query_one(sql, &[]).await.unwrap().get(0)
    }

    pub(crate) async fn new() -> Self {
        Self::on(shared_cluster().await).await
    }

    pub(crate) async fn on(cluster: &Cluster) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!("test_{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let url = cluster.create_database(&name).await.unwrap();
        let judge = connect(&url).await.unwrap();
        judge.batch_execute("CREATE TABLE payment (id int, note text)").await.unwrap();
        Self { url, judge }
    }

    pub(crate) async fn with_ledger() -> Self {
        let database = Self::new().await;
        run(&mut database.pgretry(&["ledger", "install"])).await.exits(0);
        database
    }

    pub(crate) fn pgretry(&self, args: &[&str]) -> Command {
        let mut command = pgretry(args);
        command.env("DATABASE_URL", &self.url);
        command
    }

    pub(crate) async fn count(&self, rows: &str) -> i64 {
        self.judge.query_one(&format!("SELECT count(*) FROM {rows}"), &[]).await.unwrap().get(0)
    }

    /// Waits until this many of the database's sessions have this `wait_event_type`.
    pub(crate) async fn until_waiting(&self, event: &str, sessions: i64) {
        let waiting = format!(
            "pg_stat_activity WHERE datname = current_database() AND wait_event_type = '{event}'"
        );
        let reached = async || {
            self.judge.batch_execute("SELECT pg_stat_clear_snapshot()").await.unwrap();
            self.count(&waiting).await == sessions
        };
        wait_until(event, reached).await.unwrap();
    }

    pub(crate) async fn add_expired_tokens(&self, count: u32) {
        let rows = format!("SELECT 1, gen_random_uuid(), true FROM generate_series(1, {count})");
        self.judge
            .batch_execute(&format!("INSERT INTO pgretry.commit_ledger {rows}"))
            .await
            .unwrap();
    }

    pub(crate) fn name(&self) -> &str {
        self.url.rsplit('/').next().unwrap().split('?').next().unwrap()
    }

    pub(crate) async fn payments(&self) -> i64 {
        self.count("payment").await
    }
}
