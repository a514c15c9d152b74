//! Where the SQL comes from.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Context, ensure};

use super::script::{self, Script};
use crate::input::{self, MIB};

const MAX_SQL: usize = 16 * MIB;

#[derive(clap::Args)]
pub(super) struct Source {
    /// The SQL; given several times, all of it runs in the one transaction
    #[arg(short, long, value_name = "SQL", allow_hyphen_values = true, conflicts_with = "file")]
    command: Vec<String>,

    /// A file of SQL; with - or with neither flag, standard input is read
    #[arg(short, long)]
    file: Option<PathBuf>,
}

impl Source {
    pub(super) fn read(&self) -> anyhow::Result<Script> {
        if !self.command.is_empty() {
            // The line break ends a comment, and numbers the pieces as lines.
            return script::parse(self.command.join("\n;"));
        }
        match self.file.as_deref().filter(|path| path.as_os_str() != "-") {
            Some(path) => {
                parse_saved(input::text_file(path, MAX_SQL)?).context(path.display().to_string())
            }
            None => {
                let waits_for_keys = self.file.is_none() && io::stdin().is_terminal();
                ensure!(!waits_for_keys, "give the SQL with -c, with -f or on standard input");
                input::text(io::stdin(), MAX_SQL).and_then(parse_saved).context("standard input")
            }
        }
    }
}

/// If every line ends in CRLF, that is how the file was saved, and its key is that of the same file
/// with LF. The server gets the text as it is, as it does from psql.
fn parse_saved(text: String) -> anyhow::Result<Script> {
    let is_crlf = text.matches('\n').count() == text.matches("\r\n").count();
    let mut script = script::parse(text)?;
    script.is_crlf = is_crlf;
    Ok(script)
}
