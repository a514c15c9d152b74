//! A program that ends when it is dropped.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::process::{self, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::meter::Subject;

const PATIENCE: Duration = Duration::from_secs(120);

pub struct Child {
    process: process::Child,
    program: String,
    /// Where it runs.
    pub folder: TempDir,
}

/// Without the user's PG* variables, which are meant for another server.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"PG") {
            command.env_remove(name);
        }
    }
    command.env("LC_ALL", "C").env("PGSSLMODE", "disable");
    command
}

impl Child {
    pub fn spawn(command: &mut Command, folder: TempDir) -> Result<Self> {
        let program = command.get_program().display().to_string();
        let output = File::create(folder.path().join("output"))?;
        command
            .current_dir(&folder)
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output);
        let process = command.spawn().with_context(|| format!("cannot run {program}"))?;
        Ok(Self { process, program, folder })
    }

    pub fn processes(&self) -> Subject {
        Subject::Family(self.process.id() as i32)
    }

    pub fn output(&self) -> String {
        fs::read_to_string(self.folder.path().join("output")).unwrap_or_default()
    }

    /// Fails if it ends first.
    pub async fn wait_for<T>(&mut self, found: impl Fn(&Self) -> Option<T>) -> Result<T> {
        let started = Instant::now();
        while self.process.try_wait()?.is_none() && started.elapsed() < PATIENCE {
            match found(self) {
                Some(found) => return Ok(found),
                None => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
        bail!("{} did not start:\n{}", self.program, self.output())
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        if self.process.try_wait()?.is_none() {
            kill_process(Pid::from_child(&self.process), signal)?;
        }
        Ok(())
    }

    /// Waits for it to succeed.
    pub fn finish(&mut self) -> Result<()> {
        let status = tokio::task::block_in_place(|| self.process.wait())?;
        ensure!(status.success(), "{} failed ({status}):\n{}", self.program, self.output());
        Ok(())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.signal(Signal::INT).is_ok() {
            drop(self.process.wait());
        }
    }
}
