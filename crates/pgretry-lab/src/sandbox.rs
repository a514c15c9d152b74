//! A temporary folder and one process at a time in it, neither of which outlives the owner.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Mutex;

use crate::error::{Context, Error, Result};
use crate::programs::output_of;
use crate::support::{lock, wait_until};

#[derive(Debug)]
pub(crate) struct Sandbox {
    dir: PathBuf,
    /// User and group to run as, because the servers refuse to run as root.
    user: Option<(u32, u32)>,
    processes: Mutex<Processes>,
}

#[derive(Debug)]
struct Processes {
    watchdog: Child,
    current: Option<Child>,
    last_exit: Option<ExitStatus>,
}

impl Processes {
    fn set_current(&mut self, child: Option<Child>) {
        let line = child.as_ref().map_or("\n".into(), |child| format!("{}\n", child.id()));
        if let Some(pipe) = &mut self.watchdog.stdin {
            let _ = pipe.write_all(line.as_bytes());
        }
        self.current = child;
    }
}

impl Sandbox {
    pub(crate) fn new() -> Result<Self> {
        let user = unprivileged_user()?;
        let folder = tempfile::Builder::new()
            .prefix("pgretry-lab-")
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir_in(temp_root(user.is_some()))
            .context("cannot create a temporary folder")?;
        let watchdog = Command::new("/bin/sh")
            .args(["-c", include_str!("watchdog.sh"), "pgretry-lab-watchdog"])
            .arg(folder.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .context("cannot start /bin/sh")?;
        let processes = Mutex::new(Processes { watchdog, current: None, last_exit: None });
        let sandbox = Self { dir: folder.keep(), user, processes };
        sandbox.hand_over(&sandbox.dir).context("cannot give the folder to the user nobody")?;
        Ok(sandbox)
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    fn hand_over(&self, path: &Path) -> std::io::Result<()> {
        self.user.map_or(Ok(()), |(uid, gid)| chown(path, Some(uid), Some(gid)))
    }

    /// Writes a file that only the server's user can read.
    pub(crate) fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let path = self.dir.join(name);
        let file =
            OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&path);
        file.and_then(|mut file| file.write_all(bytes))
            .and_then(|()| self.hand_over(&path))
            .context(format_args!("cannot write {}", path.display()))
    }

    pub(crate) fn log_path(&self) -> PathBuf {
        self.dir.join("log")
    }

    /// What the processes have printed.
    pub(crate) fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path()).unwrap_or_default()).into_owned()
    }

    /// An error that ends with the last lines of the log.
    pub(crate) fn failure(&self, what: impl std::fmt::Display) -> Error {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        Error::new(format!("{what}:\n{}", lines[lines.len().saturating_sub(12)..].join("\n")))
    }

    /// Starts `command`, unless a process is running already.
    pub(crate) fn spawn(&self, command: &mut Command) -> Result<()> {
        let log = || {
            let file = OpenOptions::new().create(true).append(true).open(self.log_path());
            file.context("cannot open the log")
        };
        // The user's PGPORT, PGOPTIONS and the like are meant for another server.
        for (name, _) in std::env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"PG") {
                command.env_remove(name);
            }
        }
        command.env("LC_ALL", "C").current_dir(&self.dir).process_group(0);
        command.stdin(Stdio::null()).stdout(log()?).stderr(log()?);
        if let Some((uid, gid)) = self.user {
            command.uid(uid).gid(gid);
        }
        self.pid();
        let mut processes = lock(&self.processes);
        if processes.current.is_none() {
            let who = if self.user.is_some() { " as the user nobody" } else { "" };
            let what = format!("cannot run {}{who}", command.get_program().display());
            processes.set_current(Some(command.spawn().context(what)?));
        }
        Ok(())
    }

    /// Runs `command` to its end.
    pub(crate) async fn run(&self, command: &mut Command) -> Result<()> {
        self.spawn(command)?;
        self.exited().await?;
        let succeeded = lock(&self.processes).last_exit.is_some_and(|status| status.success());
        if succeeded {
            return Ok(());
        }
        Err(self.failure(format_args!("{} failed", command.get_program().display())))
    }

    /// The id of the process, while it runs.
    pub(crate) fn pid(&self) -> Option<u32> {
        let mut processes = lock(&self.processes);
        let child = processes.current.as_mut()?;
        let Some(status) = child.try_wait().transpose() else { return Some(child.id()) };
        processes.last_exit = status.ok();
        processes.set_current(None);
        None
    }

    async fn exited(&self) -> Result<()> {
        wait_until("the process has ended", || async { self.pid().is_none() }).await
    }

    /// Signals the process, if there is one, and waits for its end.
    pub(crate) async fn end(&self, name: &str) -> Result<()> {
        let Some(pid) = self.pid() else { return Ok(()) };
        signal(name, &[pid])?;
        wait_until("the process has ended", || async { self.pid() != Some(pid) }).await
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let mut processes = lock(&self.processes);
        // `wait` closes the pipe first, which sets the watchdog to work.
        let _ = processes.watchdog.wait();
        if let Some(child) = &mut processes.current {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

/// Sends a signal through the shell's own `kill`. A process that has ended already is no error.
pub(crate) fn signal(name: &str, pids: &[u32]) -> Result<()> {
    Command::new("/bin/sh")
        .args(["-c", r#"kill -s "$0" "$@""#, name])
        .args(pids.iter().map(u32::to_string))
        .output()
        .map(drop)
        .context("cannot start /bin/sh")
}

fn unprivileged_user() -> Result<Option<(u32, u32)>> {
    let id = |args: &[&str]| {
        output_of(Command::new("id").args(args))
            .and_then(|id| id.parse::<u32>().ok())
            .ok_or_else(|| Error::new(format!("`id {}` failed", args.join(" "))))
    };
    if id(&["-u"])? != 0 {
        return Ok(None);
    }
    Ok(Some((id(&["-u", "nobody"])?, id(&["-g", "nobody"])?)))
}

/// The usual temporary folder, unless it is too long for a socket's path or closed to the server.
fn temp_root(for_another_user: bool) -> PathBuf {
    let open = |dir: &Path| dir.metadata().is_ok_and(|meta| meta.permissions().mode() & 1 != 0);
    std::env::temp_dir()
        .canonicalize()
        .ok()
        .filter(|dir| dir.as_os_str().len() <= 64)
        .filter(|dir| !for_another_user || dir.ancestors().all(open))
        .unwrap_or_else(|| "/tmp".into())
}
