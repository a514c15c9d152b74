//! Everything that reaches the terminal. Print through here: `println!` panics on a closed pipe,
//! blocks on a full one, and passes on the control characters in a server's error.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use clap::builder::styling::{AnsiColor, Style};
use futures_util::FutureExt;
use regex::Regex;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::streams::{self, Stream};

/// How long each stream still gets after a signal, or past the deadline.
const GRACE: Duration = Duration::from_secs(2);
/// The most bytes that are shown of a server's message.
const MAX_MESSAGE: usize = 1 << 20;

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

static LAST_WORDS: OnceLock<String> = OnceLock::new();

/// Standard output, inside [`lines`].
pub(crate) struct Lines<'a>(&'a mut dyn Write);

impl Lines<'_> {
    pub(crate) fn line(&mut self, text: impl Display) -> io::Result<()> {
        writeln!(self.0, "{}", printable(&text.to_string()))
    }
}

/// Prints a line, or several, on standard output.
pub(crate) fn line(text: impl Display) {
    write(Stream::Output, printable(&text.to_string()));
}

/// Prints lines that are made only as fast as they are read.
pub(crate) fn lines(print: impl FnOnce(&mut Lines<'_>) -> io::Result<()> + Send + 'static) {
    Stream::Output.send(0, |out| print(&mut Lines(out)));
}

/// Prints `label` in `style`, unless colour is off, and then `text`.
pub(crate) fn labelled(style: Style, label: impl Display, text: impl Display) {
    let (label, text) = (printable(&label.to_string()), printable(&text.to_string()));
    write(Stream::Output, format!("{style}{label}{style:#}{text}"));
}

/// Prints `value` as one line of JSON.
pub(crate) fn json(value: &impl Serialize) {
    write_json(Stream::Output, value);
}

/// Prints a flat object as one line of JSON on standard error, without passwords.
pub(crate) fn json_note(mut object: Value) {
    remove_passwords(&mut object);
    write_json(Stream::Error, &object);
}

fn remove_passwords(value: &mut Value) {
    match value {
        Value::String(text) => *text = without_passwords(text).into_owned(),
        Value::Object(fields) => fields.values_mut().for_each(remove_passwords),
        _ => {}
    }
}

fn write_json(stream: Stream, value: &impl Serialize) {
    match serde_json::to_string(value) {
        // serde_json escapes only the control characters below the space.
        Ok(text) => write(stream, escape(&text, |c| format!("\\u{:04x}", u32::from(c)))),
        Err(error) => stream.send(0, |_| Err(error.into())),
    }
}

/// Prints on standard error, without passwords.
pub(crate) fn note(text: impl Display) {
    write(Stream::Error, printable(&without_passwords(&text.to_string())));
}

/// Reports why a command could not do its job.
pub(crate) fn error(format: Format, error: &anyhow::Error) {
    let message = without_passwords(&format!("{error:#}")).into_owned();
    note(format_args!("error: {message}"));
    if format == Format::Json {
        json(&json!({ "error": { "message": message } }));
    }
}

/// Keeps `text` for standard error, in case standard output does not get through.
pub(crate) fn if_lost(text: String) {
    LAST_WORDS.get_or_init(|| text);
}

/// Waits for the readers, but not for long once `impatience` has ended. Says whether standard
/// output failed for another reason than that its reader had seen enough.
pub(crate) async fn finish(impatience: impl Future<Output = ()>) -> bool {
    let impatience = impatience.shared();
    let is_written = async |stream: Stream| {
        tokio::select! {
            biased;
            () = stream.until_written() => true,
            () = impatience.clone().then(|()| sleep(GRACE)) => false,
        }
    };
    let stuck = io::Error::other("it was not read in time");
    let is_stuck = !is_written(Stream::Output).await;
    let failure = is_stuck.then_some(&stuck).or(streams::output_failure());
    let loss = failure.filter(|error| error.kind() != io::ErrorKind::BrokenPipe);
    if let Some(error) = loss {
        note(format_args!("error: cannot write to standard output: {error}"));
    }
    if let Some(text) = failure.and(LAST_WORDS.get()) {
        note(text);
    }
    is_written(Stream::Error).await;
    loss.is_some()
}

/// A server's message, without passwords and cut to a size that can be shown.
pub(crate) fn excerpt(message: &str) -> String {
    let message = without_passwords(message);
    let (shown, rest) = message.split_at(message.floor_char_boundary(MAX_MESSAGE));
    if rest.is_empty() { shown.to_owned() } else { format!("{shown} [{} more bytes]", rest.len()) }
}

/// Hides the password of each connection string in `text`.
pub(crate) fn without_passwords(text: &str) -> Cow<'_, str> {
    static PASSWORD: LazyLock<Regex> = LazyLock::new(|| {
        let in_url = r"(://[^:/\s]*:)\S*(@)";
        let in_pairs = r"((?i-u:password) ?= ?)(?:'(?:[^'\\]|\\.)*'|(?:[^\s\\]|\\.)+)";
        Regex::new(&format!("{in_url}|{in_pairs}")).expect("a constant pattern")
    });
    PASSWORD.replace_all(text, "${1}${3}***${2}")
}

/// Spells out line breaks and tabs too, for text that must keep to its line.
pub(crate) fn one_line(text: &str) -> String {
    printable(text).replace('\n', "\\n").replace('\t', "\\t")
}

fn write(stream: Stream, text: String) {
    stream.send(text.len(), move |out| writeln!(out, "{text}"));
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
