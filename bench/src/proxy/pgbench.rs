//! The real pgbench, watched for a while in the middle of its run.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use tokio::time::sleep;

use super::child::{Child, command};
use super::routes::url;
use crate::library::load::HISTORY;
use crate::meter::Subject;
use crate::server::Server;

/// New backends are slow until they have mapped the shared buffers, and PgBouncer reuses warm ones.
/// That hardly shows with inserts alone, or with few clients.
const WARM_UP: Duration = Duration::from_millis(1500);

const INSERT: &str = "\\set account random(1, 100000)
BEGIN;
INSERT INTO history VALUES (:account, 1, now());
END;
";

#[derive(Clone, Copy, PartialEq)]
pub enum Script {
    Select,
    Insert,
    TpcB,
}

impl Script {
    pub fn name(self) -> &'static str {
        match self {
            Self::Select => "Select-only",
            Self::Insert => "INSERT",
            Self::TpcB => "TPC-B",
        }
    }
}

#[derive(Clone, Copy)]
pub struct Load<'a> {
    pub script: Script,
    pub clients: u16,
    pub protocol: &'a str,
}

fn pgbench(port: u16) -> Result<Command> {
    let mut command = command(pgretry_lab::bindir()?.join("pgbench"));
    command.arg(url(port));
    Ok(command)
}

/// A server with pgbench's tables and pgretry's.
pub async fn start_server(fsync: bool, branches: u16) -> Result<Server> {
    let server = Server::start(fsync).await?;
    let mut command = pgbench(server.port())?;
    command.args(["--initialize", "--quiet", "--scale", &branches.to_string()]);
    Child::spawn(&mut command, tempfile::tempdir()?)?.finish()?;
    server.admin.batch_execute(HISTORY).await?;
    server.install().await?;
    Ok(server)
}

impl Load<'_> {
    fn spawn(self, port: u16, arguments: &[&str]) -> Result<Child> {
        let mut command = pgbench(port)?;
        command.args(["--no-vacuum", "--protocol", self.protocol]).args(arguments);
        command.args(["--client", &self.clients.to_string(), "--jobs", "2"]);
        let folder = tempfile::tempdir()?;
        fs::write(folder.path().join("insert.sql"), INSERT)?;
        command.arg(match self.script {
            Script::Select => "--builtin=select-only",
            Script::Insert => "--file=insert.sql",
            Script::TpcB => "--builtin=tpcb-like",
        });
        Child::spawn(&mut command, folder)
    }

    /// Each client runs this many.
    pub fn run(self, port: u16, transactions: u32) -> Result<()> {
        self.spawn(port, &["--transactions", &transactions.to_string()])?.finish()
    }

    /// Returns once it is past its logins and warm, as behind a pooler it would be from the start.
    pub async fn start(self, port: u16) -> Result<Running> {
        let mut child = self.spawn(port, &["--time", "3600", "--log"])?;
        let is_written = |log: PathBuf| log.metadata().is_ok_and(|log| log.len() > 0);
        child.wait_for(|child| logs(child).any(is_written).then_some(())).await?;
        sleep(if self.script == Script::Insert || self.clients <= 4 {
            WARM_UP / 5
        } else {
            WARM_UP
        })
        .await;
        Ok(Running(child))
    }
}

fn logs(child: &Child) -> impl Iterator<Item = PathBuf> {
    let files = fs::read_dir(&child.folder).into_iter().flatten().flatten();
    let logs = files.filter(|file| file.file_name().as_encoded_bytes().starts_with(b"pgbench_log"));
    logs.map(|log| log.path())
}

pub struct Running(Child);

/// A stretch of a run.
pub struct Window {
    /// In microseconds, of the transactions that ended in it.
    pub latencies: Vec<f64>,
    /// Transactions a second.
    pub rate: f64,
    /// How far each gauge rose for each transaction.
    pub each: Vec<f64>,
}

impl Running {
    pub fn processes(&self) -> Subject {
        self.0.processes()
    }

    /// Reads the gauges at both ends of `slice`, and ends the run.
    pub async fn watch(
        mut self,
        slice: Duration,
        mut gauges: impl FnMut() -> Result<Vec<f64>>,
    ) -> Result<Window> {
        let now = || SystemTime::UNIX_EPOCH.elapsed().map(|time| time.as_secs_f64());
        let (start, before) = (now()?, gauges()?);
        sleep(slice).await;
        let (end, after) = (now()?, gauges()?);
        // This is how its own timer ends a run: it finishes the open transactions and its log.
        self.0.signal(Signal::ALARM)?;
        self.0.finish()?;
        let mut latencies = Vec::new();
        for log in logs(&self.0) {
            for line in fs::read_to_string(log)?.lines() {
                let (latency, ended) =
                    read_line(line).with_context(|| format!("pgbench logged {line:?}"))?;
                latencies.extend((start..end).contains(&ended).then_some(latency));
            }
        }
        let count = latencies.len() as f64;
        ensure!(count > 0.0, "no transaction ended in {slice:?}; give a longer --slice");
        let each = after.iter().zip(before).map(|(after, before)| (after - before) / count);
        Ok(Window { latencies, rate: count / (end - start), each: each.collect() })
    }
}

/// A transaction's latency and its end. One that failed has a word in place of the latency.
fn read_line(line: &str) -> Option<(f64, f64)> {
    let mut fields = line.split(' ').skip(2).map(|field| field.parse::<f64>().ok());
    let (latency, seconds, micros) = (fields.next()??, fields.nth(1)??, fields.next()??);
    Some((latency, seconds + micros / 1e6))
}
