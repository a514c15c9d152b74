//! The proxy's log, on standard error.

use std::io;

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::output::{self, Format};
use crate::streams::Stream;

/// Of the command's own events, which are logged without `--verbose` too.
pub(crate) const TARGET: &str = "command";

#[derive(clap::Args)]
pub(crate) struct LogArgs {
    /// Log each retry and each witness's answer too
    #[arg(long, short)]
    verbose: bool,

    /// Log each change of each session's state, which slows the proxy down
    #[arg(long)]
    trace: bool,

    /// Write each line of the log as a JSON object
    #[arg(long)]
    json_logs: bool,

    /// Log the messages of unfamiliar errors as they are, with any values in them
    #[arg(long)]
    pub(super) log_error_text: bool,
}

impl LogArgs {
    pub(crate) fn start(&self) {
        let level = if self.verbose { LevelFilter::INFO } else { LevelFilter::WARN };
        let steps = if self.trace { LevelFilter::TRACE } else { level };
        let filter = Targets::new()
            .with_default(level)
            .with_target(TARGET, LevelFilter::INFO)
            .with_target("pgretry_session", steps);
        let log = tracing_subscriber::registry().with(filter);
        let lines = tracing_subscriber::fmt::layer();
        let lines = lines.with_target(false);
        if self.json_logs {
            log.with(
                lines
                    .json()
                    .flatten_event(true)
                    .with_span_list(false)
                    .with_writer(|| Log(Format::Json)),
            )
            .init()
        } else {
            log.with(lines.with_writer(|| Log(Format::Text))).init()
        }
    }
}

/// Takes one whole line at a time. Traffic must not wait for its reader.
struct Log(Format);

impl io::Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        match self.0 {
            _ if Stream::Error.is_backed_up() => {}
            Format::Text => output::note(String::from_utf8_lossy(line).trim_end()),
            Format::Json => output::json_note(serde_json::from_slice(line)?),
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
