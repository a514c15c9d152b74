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
    let mut rest = without_noise(statement.get(1..).unwrap_or_default());
    loop {
        let length;
        match rest {
            [] => return Ok(modes),
            [",", _, ..] if modes != Modes::default() => length = 1,
            ["ISOLATION", "LEVEL", "SERIALIZABLE", ..] => {
                (modes.isolation, length) = (Some(Level::Serializable), 3);
            }
            ["ISOLATION", "LEVEL", "REPEATABLE", "READ", ..] => {
                (modes.isolation, length) = (Some(Level::RepeatableRead), 4);
            }
            // PostgreSQL runs the two alike.
            ["ISOLATION", "LEVEL", "READ", "COMMITTED" | "UNCOMMITTED", ..] => {
                (modes.isolation, length) = (Some(Level::ReadCommitted), 4);
            }
            ["READ", "ONLY", ..] => (modes.read_only, length) = (Some(true), 2),
            ["READ", "WRITE", ..] => (modes.read_only, length) = (Some(false), 2),
            ["DEFERRABLE", ..] => (modes.deferrable, length) = (Some(true), 1),
            ["NOT", "DEFERRABLE", ..] => (modes.deferrable, length) = (Some(false), 2),
            _ => {
                return Err("BEGIN takes only ISOLATION LEVEL, READ ONLY, READ WRITE and \
                            [NOT] DEFERRABLE; is its semicolon missing?");
            }
        }
        rest = &rest[length..];
    }
}

/// Skips the optional word after BEGIN or COMMIT.
pub(super) fn without_noise<'a>(words: &'a [&'a str]) -> &'a [&'a str] {
    match words {
        ["WORK" | "TRANSACTION", rest @ ..] => rest,
        all => all,
    }
}
