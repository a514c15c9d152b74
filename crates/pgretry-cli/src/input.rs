//! Reading files and standard input within a size limit, and the flags that commands share.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use pgretry_core::{Engine, Policy};

pub(crate) const KIB: usize = 1024;
pub(crate) const MIB: usize = 1024 * KIB;

/// The `--policy` flag.
#[derive(clap::Args)]
pub(crate) struct PolicyArgs {
    /// A TOML file of retry settings and rules of your own
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
}

impl PolicyArgs {
    pub(crate) fn load(&self) -> anyhow::Result<Policy> {
        let Some(path) = &self.policy else { return Ok(Policy::default()) };
        Policy::from_toml(&text_file(path, 64 * KIB)?).with_context(|| path.display().to_string())
    }
}

/// Reads to the end, or to just past `limit`.
pub(crate) fn bytes(source: impl Read, limit: usize) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    check_size(bytes.len(), limit)?;
    Ok(bytes)
}

pub(crate) fn check_size(size: usize, limit: usize) -> anyhow::Result<()> {
    let (amount, unit) = if limit >= MIB { (limit / MIB, "MiB") } else { (limit / KIB, "KiB") };
    ensure!(size <= limit, "longer than the limit of {amount} {unit}");
    Ok(())
}

/// Reads UTF-8, and drops its byte order mark.
pub(crate) fn text(source: impl Read, limit: usize) -> anyhow::Result<String> {
    let bytes = bytes(source, limit)?;
    let not_text = |at: usize| {
        let line = bytes.iter().take(at).filter(|byte| **byte == b'\n').count() + 1;
        anyhow!("line {line} is not UTF-8 text; save it as UTF-8")
    };
    let text = str::from_utf8(&bytes).map_err(|error| not_text(error.valid_up_to()))?;
    match text.find('\0') {
        Some(at) => Err(not_text(at)),
        None => Ok(text.trim_start_matches('\u{feff}').to_owned()),
    }
}

pub(crate) fn text_file(path: &Path, limit: usize) -> anyhow::Result<String> {
    let file = File::open(path).map_err(anyhow::Error::from);
    file.and_then(|file| text(file, limit)).with_context(|| path.display().to_string())
}

/// Parses a flag such as `--deadline 30s`.
pub(crate) fn duration(text: &str) -> Result<Duration, &'static str> {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 60 * 60);
    // To humantime, a capital M is a month.
    let parsed = humantime::parse_duration(text).ok().filter(|_| !text.contains('M'));
    parsed
        .filter(|duration| (Duration::from_millis(1)..=YEAR).contains(duration))
        .ok_or("expected a duration from 1ms to a year, such as 250ms, 30s or 5m")
}

/// Parses an `--engine` flag.
pub(crate) fn engine() -> impl TypedValueParser<Value = Engine> {
    const ALL: [Engine; 4] = [Engine::Postgres, Engine::Yugabyte, Engine::Cockroach, Engine::Pgd];
    PossibleValuesParser::new(ALL.map(Engine::as_str))
        .map(|name| ALL.into_iter().find(|engine| engine.as_str() == name).unwrap_or_default())
}

/// Parses a `--sqlstate` flag.
pub(crate) fn sqlstate(text: &str) -> Result<String, &'static str> {
    let code = text.trim().to_ascii_uppercase();
    let is_code = code.len() == 5 && code.bytes().all(|byte| byte.is_ascii_alphanumeric());
    is_code.then_some(code).ok_or("a SQLSTATE is five letters and digits, such as 40P01")
}
