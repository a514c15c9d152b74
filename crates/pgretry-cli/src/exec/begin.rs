//! The options of a script's outer BEGIN.

use clap::ValueEnum;
use pgretry::Isolation;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Level {
    ReadCommitted,
    RepeatableRead,
    Serializable,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Modes {
    pub(super) isolation: Option<Level>,
    pub(super) read_only: Option<bool>,
    pub(super) deferrable: Option<bool>,
}

impl From<Level> for Isolation {
    fn from(level: Level) -> Self {
        match level {
            Level::ReadCommitted => Self::ReadCommitted,
            Level::RepeatableRead => Self::RepeatableRead,
            Level::Serializable => Self::Serializable,
        }
    }
}

impl Modes {
    /// SQL for the modes that the library has no option for. DEFERRABLE matters only to a reader.
    pub(super) fn beyond_the_librarys(self) -> Option<&'static str> {
        match (self.read_only?, self.deferrable) {
            (false, _) => Some("SET TRANSACTION READ WRITE"),
            (true, Some(true)) => Some("SET TRANSACTION DEFERRABLE"),
            (true, Some(false)) => Some("SET TRANSACTION NOT DEFERRABLE"),
            (true, None) => None,
        }
    }
}

/// Reads BEGIN or START TRANSACTION, given as words in upper case.
pub(super) fn modes(statement: &[&str]) -> Result<Modes, &'static str> {
    let mut modes = Modes::default();
    let mut rest = match statement {
        [_, "WORK" | "TRANSACTION", rest @ ..] | [_, rest @ ..] => rest,
        [] => statement,
    };
    loop {
        rest = match rest {
            [] => return Ok(modes),
            [",", rest @ ..] if !rest.is_empty() && modes != Modes::default() => rest,
            ["ISOLATION", "LEVEL", "SERIALIZABLE", rest @ ..] => {
                modes.isolation = Some(Level::Serializable);
                rest
            }
            ["ISOLATION", "LEVEL", "REPEATABLE", "READ", rest @ ..] => {
                modes.isolation = Some(Level::RepeatableRead);
                rest
            }
            // PostgreSQL runs the two alike.
            ["ISOLATION", "LEVEL", "READ", "COMMITTED" | "UNCOMMITTED", rest @ ..] => {
                modes.isolation = Some(Level::ReadCommitted);
                rest
            }
            ["READ", access @ ("ONLY" | "WRITE"), rest @ ..] => {
                modes.read_only = Some(*access == "ONLY");
                rest
            }
            ["DEFERRABLE", rest @ ..] => {
                modes.deferrable = Some(true);
                rest
            }
            ["NOT", "DEFERRABLE", rest @ ..] => {
                modes.deferrable = Some(false);
                rest
            }
            _ => {
                return Err("BEGIN takes only ISOLATION LEVEL, READ ONLY, READ WRITE and \
                            [NOT] DEFERRABLE; is its semicolon missing?");
            }
        };
    }
}
