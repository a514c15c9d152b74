//! Finding the installed programs.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::error::{Error, Result};

/// Where packages put their versions: a folder, and how the name of a version in it starts.
const PACKAGE_FOLDERS: [(&str, &str); 6] = [
    ("/usr/lib/postgresql", ""),
    ("/usr", "pgsql-"),
    ("/opt/homebrew/opt", "postgresql"),
    ("/usr/local/opt", "postgresql"),
    ("/Applications/Postgres.app/Contents/Versions", ""),
    ("/usr/local", "pgsql"),
];

/// The folder with PostgreSQL's server programs.
///
/// It is `PGRETRY_LAB_BINDIR` if that is set. Otherwise the search goes through `PATH`,
/// `pg_config --bindir`, and the folders of Debian, RPM, Homebrew and Postgres.app, newest first.
///
/// # Errors
/// If there is none, or the variable names a folder without them. The message says what to install.
pub fn bindir() -> Result<PathBuf> {
    if let Some(dir) = env::var_os("PGRETRY_LAB_BINDIR").filter(|dir| !dir.is_empty()) {
        let dir = PathBuf::from(dir);
        return dir.canonicalize().ok().filter(|dir| has_server(dir)).ok_or_else(|| {
            let dir = dir.display();
            Error::new(format!("PGRETRY_LAB_BINDIR is {dir}, which lacks initdb or postgres"))
        });
    }
    // Following the link leads to the folder that has the other programs too.
    let beside_initdb =
        |dir: PathBuf| Some(dir.join("initdb").canonicalize().ok()?.parent()?.to_owned());
    path()
        .filter_map(beside_initdb)
        .chain(std::iter::once_with(from_pg_config).flatten())
        .chain(PACKAGE_FOLDERS.into_iter().flat_map(versions))
        .find(|dir| has_server(dir))
        .ok_or_else(|| {
            Error::new(
                "PostgreSQL's server (initdb, postgres) was not found. Install it with \
                 `apt-get install postgresql`, `dnf install postgresql-server` or \
                 `brew install postgresql@18`, or set PGRETRY_LAB_BINDIR to its folder",
            )
        })
}

pub(crate) fn path() -> impl Iterator<Item = PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect::<Vec<_>>().into_iter()
}

fn has_server(dir: &Path) -> bool {
    dir.join("initdb").is_file() && dir.join("postgres").is_file()
}

fn from_pg_config() -> Option<PathBuf> {
    output_of(Command::new("pg_config").arg("--bindir")).map(PathBuf::from)
}

/// What a command printed, if it succeeded.
pub(crate) fn output_of(command: &mut Command) -> Option<String> {
    let output = command.output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn versions((folder, prefix): (&str, &str)) -> Vec<PathBuf> {
    let mut found: Vec<(Option<u32>, PathBuf)> = std::fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| {
            let name = entry.file_name().into_string().ok()?;
            let major = name.strip_prefix(prefix)?.trim_start_matches('@').split('.').next()?;
            Some((major.parse().ok(), entry.path().join("bin")))
        })
        .collect();
    found.sort();
    found.into_iter().rev().map(|(_, dir)| dir).collect()
}
