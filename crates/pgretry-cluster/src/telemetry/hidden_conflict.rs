//! Noticing a conflict in a closure's error that offers no driver's error as a source.

use std::collections::BTreeMap;
use std::error::Error as StdError;
use std::fmt::{self, Write};
use std::sync::{LazyLock, Mutex};
use std::time::Instant;

use pgretry_core::notices::{Throttle, shows_a_conflict};
use tracing::warn;

use super::meters::TARGET;
use crate::plumbing::lock;

/// How many bytes of an error are looked at, displayed and then debugged.
const LOOKED_AT: usize = 4096;

/// The text is never logged, since it may hold anything.
pub fn warn_of_hidden_conflict<'e>(
    error_type: &'static str,
    mut chain: impl Iterator<Item = &'e (dyn StdError + 'static)>,
) {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    static BY_TYPE: Mutex<BTreeMap<&str, Throttle>> = Mutex::new(BTreeMap::new());
    if !chain.any(|error| shows(format_args!("{error}")) || shows(format_args!("{error:?}"))) {
        return;
    }
    let Some(times) = lock(&BY_TYPE).entry(error_type).or_default().admit(ORIGIN.elapsed()) else {
        return;
    };
    let remedy = "keep the driver's error as the source, with #[source], #[from] or context()";
    warn!(target: TARGET, error_type, times, remedy, "an error hides a conflict, which is not retried");
}

fn shows(text: fmt::Arguments<'_>) -> bool {
    let mut start = Start(String::new());
    // It fails once it has enough.
    let _ = start.write_fmt(text);
    shows_a_conflict(&start.0)
}

struct Start(String);

impl Write for Start {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let fits = text.floor_char_boundary(LOOKED_AT - self.0.len());
        self.0.push_str(&text[..fits]);
        if fits == text.len() { Ok(()) } else { Err(fmt::Error) }
    }
}
