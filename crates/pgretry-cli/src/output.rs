//! Everything that reaches the terminal. Print through here: `println!` panics on a closed pipe,
//! and passes on the control characters in a server's error.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::builder::styling::{AnsiColor, Style};
use regex::Regex;
use serde::Serialize;
use serde_json::json;

/// What `--json` chooses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Text,
    Json,
}

pub(crate) const PLAIN: Style = Style::new().bold();
pub(crate) const GOOD: Style = AnsiColor::Green.on_default().bold();
pub(crate) const DOUBTFUL: Style = AnsiColor::Yellow.on_default().bold();
pub(crate) const BAD: Style = AnsiColor::Red.on_default().bold();

static LOST: AtomicBool = AtomicBool::new(false);

/// Prints a line, or several, on standard output.
pub(crate) fn line(text: impl Display) {
    write(&printable(&text.to_string()));
}

/// Prints `label` in `style`, unless colour is off, and then `text`.
pub(crate) fn labelled(style: Style, label: impl Display, text: impl Display) {
    let (label, text) = (printable(&label.to_string()), printable(&text.to_string()));
    write(&format!("{style}{label}{style:#}{text}"));
}

/// Prints `value` as one line of JSON.
pub(crate) fn json(value: &impl Serialize) {
    match serde_json::to_string(value) {
        // serde_json escapes only the control characters below the space.
        Ok(text) => write(&escape(&text, |c| format!("\\u{:04x}", u32::from(c)))),
        Err(error) => lose(&error),
    }
}

/// Prints on standard error, without passwords.
pub(crate) fn note(text: impl Display) {
    drop(writeln!(io::stderr(), "{}", printable(&without_passwords(&text.to_string()))));
}

/// Reports why a command could not do its job.
pub(crate) fn error(format: Format, error: &anyhow::Error) {
    let message = without_passwords(&format!("{error:#}"));
    note(format_args!("error: {message}"));
    if format == Format::Json {
        json(&json!({ "error": { "message": message } }));
    }
}

/// Whether standard output failed for another reason than that its reader had seen enough.
pub(crate) fn was_lost() -> bool {
    LOST.load(Ordering::Relaxed)
}

/// Hides the password of each connection string in `text`.
pub(crate) fn without_passwords(text: &str) -> String {
    static PASSWORD: LazyLock<Regex> = LazyLock::new(|| {
        let in_url = r"(://[^:/\s]*:)\S*(@)";
        let in_pairs = r"((?i-u:password) ?= ?)(?:'(?:[^'\\]|\\.)*'|(?:[^\s\\]|\\.)+)";
        Regex::new(&format!("{in_url}|{in_pairs}")).expect("a constant pattern")
    });
    PASSWORD.replace_all(text, "${1}${3}***${2}").into_owned()
}

/// Spells out line breaks and tabs too, for text that must keep to its line.
pub(crate) fn one_line(text: &str) -> String {
    printable(text).replace('\n', "\\n").replace('\t', "\\t")
}

fn write(text: &str) {
    match writeln!(anstream::stdout().lock(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => lose(&error),
        _ => {}
    }
}

fn lose(error: &dyn Display) {
    if !LOST.swap(true, Ordering::Relaxed) {
        note(format_args!("error: cannot write to standard output: {error}"));
    }
}

fn printable(text: &str) -> String {
    escape(text, |c| c.escape_default().to_string())
}

/// Spells out each character that could move the cursor, start a command or reorder the line.
fn escape(text: &str, spell: fn(char) -> String) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if reorders || (c.is_control() && c != '\n' && c != '\t') {
            safe.push_str(&spell(c));
        } else {
            safe.push(c);
        }
    }
    safe
}
