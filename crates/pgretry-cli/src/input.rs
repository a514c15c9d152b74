//! Reading files and standard input within a size limit, and the flags that commands share.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::builder::{PossibleValuesParser, TypedValueParser};
pub(crate) use pgretry_connect::read::{KIB, MIB, bytes, check_size, text, text_file};
use pgretry_core::{Engine, Policy, PolicyBuilder};

/// The `--policy` flag.
#[derive(clap::Args)]
pub(crate) struct PolicyArgs {
    /// A TOML file of retry settings and rules of your own
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
}

impl PolicyArgs {
    pub(crate) fn load(&self) -> anyhow::Result<Policy> {
        self.load_over(Policy::builder())
    }

    pub(crate) fn load_over(&self, defaults: PolicyBuilder) -> anyhow::Result<Policy> {
        let Some(path) = &self.policy else { return Ok(defaults.build()?) };
        Policy::from_toml_over(defaults, &text_file(path, 64 * KIB)?)
            .with_context(|| path.display().to_string())
    }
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

/// Parses a flag such as `--replay-memory 256MiB`. As in PostgreSQL, `MB` means the same.
pub(crate) fn size(text: &str) -> Result<usize, &'static str> {
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = match unit.trim().to_ascii_lowercase().as_str() {
        "kib" | "kb" | "ki" => Some(KIB),
        "mib" | "mb" | "mi" => Some(MIB),
        "gib" | "gb" | "gi" => Some(KIB * MIB),
        _ => None,
    };
    let size = unit.zip(number.parse().ok()).and_then(|(unit, number)| unit.checked_mul(number));
    size.filter(|size| *size > 0)
        .ok_or("expected a whole number and a unit, such as 512KiB, 64MiB or 1GiB")
}

/// Parses an `--engine` flag.
pub(crate) fn engine() -> impl TypedValueParser<Value = Engine> {
    PossibleValuesParser::new(Engine::ALL.map(Engine::as_str)).map(|name| {
        Engine::ALL.into_iter().find(|engine| engine.as_str() == name).unwrap_or_default()
    })
}

/// Parses a `--sqlstate` flag.
pub(crate) fn sqlstate(text: &str) -> Result<String, &'static str> {
    let code = text.trim().to_ascii_uppercase();
    let is_code = code.len() == 5 && code.bytes().all(|byte| byte.is_ascii_alphanumeric());
    is_code.then_some(code).ok_or("a SQLSTATE is five letters and digits, such as 40P01")
}

/// Parses a `--listen` flag.
pub(crate) fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let on_loopback = text.parse().map(|port: u16| (Ipv4Addr::LOCALHOST, port).into());
    let address = on_loopback.ok().or_else(|| text.parse().ok());
    address.ok_or("expected a port, or an IP address and a port such as 127.0.0.1:6543")
}
