//! One thing that `doctor` has to say.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Level {
    Ok,
    /// Calls work, with a weaker guarantee or a slower recovery than they could have.
    Warning,
    /// Calls fail or hang.
    Problem,
}

#[derive(Debug, Serialize)]
pub(super) struct Finding {
    pub(super) level: Level,
    pub(super) topic: &'static str,
    pub(super) message: String,
    pub(super) remedy: Option<String>,
}

pub(super) fn ok(topic: &'static str, message: impl Into<String>) -> Finding {
    Finding { level: Level::Ok, topic, message: message.into(), remedy: None }
}

pub(super) fn warning(topic: &'static str, message: impl Into<String>, remedy: &str) -> Finding {
    Finding { level: Level::Warning, remedy: Some(remedy.to_owned()), ..ok(topic, message) }
}

pub(super) fn problem(topic: &'static str, message: impl Into<String>, remedy: &str) -> Finding {
    Finding { level: Level::Problem, ..warning(topic, message, remedy) }
}
