//! A call's error, for people and as the `error` of a JSON report.

use std::error::Error;
use std::{fmt, iter};

use clap::builder::styling::Style;
use pgretry::{Failure, Outcome};
use serde::Serialize;
use tokio_postgres::error::DbError;

use crate::output::{self, BAD, DOUBTFUL, Format, GOOD, excerpt, labelled, without_passwords};

#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Problem {
    pub(crate) kind: &'static str,
    pub(crate) message: String,
    pub(crate) sqlstate: Option<String>,
    detail: Option<String>,
    hint: Option<String>,
    pub(crate) line: Option<usize>,
    /// What to check, where no connection could be made.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) remedy: Option<&'static str>,
}

impl Problem {
    pub(crate) fn new(kind: &'static str, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), ..Self::default() }
    }

    pub(crate) fn remedy(self, remedy: &'static str) -> Self {
        Self { remedy: Some(remedy), ..self }
    }

    /// Prints it on standard error.
    pub(crate) fn note(&self) {
        output::note(format_args!("error: {self}"));
        if let Some(remedy) = self.remedy {
            output::note(format_args!("Remedy: {remedy}"));
        }
    }

    /// Reads an error and its sources.
    pub(crate) fn of(kind: &'static str, error: &(dyn Error + 'static)) -> Self {
        let mut problem = Self::new(kind, "");
        let mut parts = Vec::new();
        for cause in iter::successors(Some(error), |&error| error.source()) {
            let driver = cause.downcast_ref::<tokio_postgres::Error>();
            let Some(server) =
                driver.and_then(|e| e.as_db_error()).or(cause.downcast_ref::<DbError>())
            else {
                parts.push(cause.to_string());
                continue;
            };
            let code = server.code().code();
            parts.push(format!("{} {code}: {}", server.severity(), excerpt(server.message())));
            problem.sqlstate = Some(code.to_owned());
            problem.detail = server.detail().map(excerpt);
            problem.hint = server.hint().map(excerpt);
            break;
        }
        Self { message: without_passwords(&parts.join(": ")).into_owned(), ..problem }
    }
}

impl From<&Failure> for Problem {
    fn from(failure: &Failure) -> Self {
        Self::of(failure.kind().as_str(), failure)
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        for (label, text) in [("DETAIL", &self.detail), ("HINT", &self.hint)] {
            if let Some(text) = text {
                write!(f, "\n{label}: {text}")?;
            }
        }
        Ok(())
    }
}

/// Prints the line with which `exec` and `resolve` end: the outcome and its remark, or else `json`.
pub(crate) fn print_outcome(
    outcome: Outcome,
    remark: Option<&str>,
    json: &impl Serialize,
    format: Format,
) {
    let remark = remark.map(|remark| format!(": {remark}")).unwrap_or_default();
    output::if_lost(format!("{outcome}{remark}"));
    match format {
        Format::Text => labelled(style(outcome), outcome, remark),
        Format::Json => output::json(json),
    }
}

pub(crate) fn style(outcome: Outcome) -> Style {
    match outcome {
        Outcome::Committed => GOOD,
        Outcome::NotCommitted => BAD,
        Outcome::Unknown => DOUBTFUL,
    }
}
