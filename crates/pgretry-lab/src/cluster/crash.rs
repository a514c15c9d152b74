//! Killing or freezing a server, or a part of it.

use std::fs;
use std::process::Command;

use super::server::Cluster;
use crate::error::{Context, Result};
use crate::programs::output_of;
use crate::sandbox::signal;
use crate::support::wait_until;

/// Lists the frozen processes, also for the watchdog.
const FROZEN: &str = "frozen";

impl Cluster {
    /// Kills all the server's processes at once, so that WAL which it has not written out is lost.
    /// It stays down until [`restart`](Self::restart). Does nothing if it is down.
    ///
    /// # Errors
    /// If the processes do not end.
    pub async fn crash(&self) -> Result<()> {
        let Some(postmaster) = self.sandbox.pid() else { return Ok(()) };
        let family = stop_and_list(postmaster)?;
        signal("KILL", &family)?;
        self.sandbox.write(FROZEN, b"")?;
        // A new server refuses to start while one of them is attached to the shared memory.
        wait_until("the server's processes have ended", || async {
            self.sandbox.pid() != Some(postmaster)
                && !processes().iter().any(|process| family.contains(&process.id))
        })
        .await
    }

    /// Stops all the server's processes where they stand. Its connections stay open, new ones are
    /// accepted by the system, and none is answered until [`thaw`](Self::thaw). Does nothing if it
    /// is down.
    ///
    /// # Errors
    /// If the processes cannot be signalled.
    pub fn freeze(&self) -> Result<()> {
        let Some(postmaster) = self.sandbox.pid() else { return Ok(()) };
        let family = stop_and_list(postmaster)?;
        let lines: String = family.iter().map(|pid| format!("{pid}\n")).collect();
        self.sandbox.write(FROZEN, lines.as_bytes())?;
        signal("STOP", &family)
    }

    /// Lets a frozen server go on. Does nothing if it is not frozen.
    ///
    /// # Errors
    /// If the processes cannot be signalled.
    pub fn thaw(&self) -> Result<()> {
        let lines = fs::read_to_string(self.sandbox.dir().join(FROZEN)).unwrap_or_default();
        let family: Vec<u32> = lines.lines().filter_map(|pid| pid.parse().ok()).collect();
        if family.is_empty() {
            return Ok(());
        }
        signal("CONT", &family)?;
        self.sandbox.write(FROZEN, b"")
    }

    /// Kills one backend with SIGKILL. The postmaster survives, ends every session and runs crash
    /// recovery. Returns once the server accepts connections again.
    ///
    /// # Errors
    /// If the server is down, or does not recover.
    pub async fn crash_backend(&self) -> Result<()> {
        let (victim, witness) = (self.connect().await?, self.connect().await?);
        let pid: i32 = victim.query_one("SELECT pg_backend_pid()", &[]).await?.try_get(0)?;
        signal("KILL", &[pid.try_into().context("the server gave a bad process id")?])?;
        // Until the postmaster has noticed, it still lets clients in.
        wait_until("the server has ended its sessions", || async { witness.is_closed() }).await?;
        self.accepting().await
    }
}

/// Each child leads a process group of its own, so they have to be listed. A stopped postmaster
/// starts no more of them, and does not react to their deaths.
fn stop_and_list(postmaster: u32) -> Result<Vec<u32>> {
    signal("STOP", &[postmaster])?;
    let children = processes().into_iter().filter(|process| process.parent == postmaster);
    Ok(children.map(|process| process.id).chain([postmaster]).collect())
}

struct Process {
    id: u32,
    parent: u32,
}

impl Process {
    /// Gives nothing for a zombie.
    fn parse<'a>(id: &str, mut fields: impl Iterator<Item = &'a str>) -> Option<Self> {
        fields.next().filter(|state| !state.starts_with('Z'))?;
        Some(Self { id: id.parse().ok()?, parent: fields.next()?.parse().ok()? })
    }
}

/// The live processes. Small Linux images have no `ps`, and macOS has no `/proc`.
fn processes() -> Vec<Process> {
    if cfg!(target_os = "linux") {
        let read = |entry: fs::DirEntry| {
            let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
            Process::parse(entry.file_name().to_str()?, stat.rsplit_once(')')?.1.split_whitespace())
        };
        return fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(read).collect();
    }
    let table =
        output_of(Command::new("ps").args(["-A", "-o", "pid=", "-o", "state=", "-o", "ppid="]));
    let read = |line: &str| {
        let mut fields = line.split_whitespace();
        Process::parse(fields.next()?, fields)
    };
    table.unwrap_or_default().lines().filter_map(read).collect()
}
