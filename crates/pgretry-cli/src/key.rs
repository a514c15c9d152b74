//! `pgretry key`

use std::time::{Duration, SystemTime};

use anyhow::bail;
use pgretry::{FailureKind, KeyRecord};
use serde_json::json;

use crate::database::DatabaseArgs;
use crate::exit::Exit;
use crate::output::{self, BAD, DOUBTFUL, Format, GOOD};
use crate::{connect, input};

/// The end of the year 9999, after which a time has no RFC 3339 form.
const LAST_SECOND: Duration = Duration::from_secs(253_402_300_799);

/// Show what is stored under an idempotency key
///
/// It runs no work. "absent" does not prove that the work did not commit, or will not: a call
/// may be running with the key, and an expired key is pruned.
#[derive(clap::Args)]
#[command(after_help = "\
Example:
  pgretry key --url postgres://app@db/shop --key-scope 'customer 7' 'order 1042'

Exit codes: 0 committed, 1 absent, 2 wrong usage, 3 no result was stored, or no answer.")]
pub(crate) struct Args {
    /// The key, as it was given to `exec --key`, to the library or to claim_key
    key: String,

    /// The key's scope
    #[arg(long, value_name = "SCOPE")]
    key_scope: Option<String>,

    /// Give up after this long
    #[arg(long, value_name = "DURATION", value_parser = input::duration)]
    pub(crate) deadline: Option<Duration>,

    #[command(flatten)]
    database: DatabaseArgs,
}

pub(crate) async fn run(args: &Args, format: Format) -> anyhow::Result<Exit> {
    let (db, nodes) = args.database.db()?;
    let call = db.with().key_scope(args.key_scope.as_deref().unwrap_or_default());
    let call = args.deadline.into_iter().fold(call, |call, after| call.deadline(after));
    let (record, problem) = match call.look_up_key(&args.key).await {
        Ok(record) => (record, None),
        Err(failure) if failure.kind() == FailureKind::InvalidKey => bail!("{failure}"),
        Err(failure) => (None, Some(connect::problem(&failure, &nodes))),
    };
    let (exit, style, state, remark) = match &record {
        Some(KeyRecord { result: Some(_), .. }) => (Exit::Success, GOOD, "committed", ""),
        Some(_) => (
            Exit::Unknown,
            DOUBTFUL,
            "incomplete",
            ": its transaction ended without a result; look at the data",
        ),
        None if problem.is_some() => {
            (Exit::Unknown, DOUBTFUL, "unknown", ": the key could not be read")
        }
        None => (
            Exit::Failure,
            BAD,
            "absent",
            ": it is unused, still running, pruned, or in another --key-scope",
        ),
    };
    let expires = record.as_ref().map(|record| {
        let expires = record.expires.min(SystemTime::UNIX_EPOCH + LAST_SECOND);
        humantime::format_rfc3339_seconds(expires).to_string()
    });
    let (result, fingerprint) =
        record.map(|found| (found.result, found.fingerprint)).unwrap_or_default();
    if let Some(problem) = &problem {
        problem.note();
    }
    match format {
        // The result stays text, since its numbers may not fit those of whoever reads this.
        Format::Json => output::json(&json!({
            "state": state,
            "result": result,
            "fingerprint": fingerprint,
            "expires": expires,
            "error": problem,
        })),
        Format::Text => {
            output::labelled(style, state, remark);
            for (label, value) in
                [("Expires", expires), ("Fingerprint", fingerprint), ("Result", result)]
            {
                value.inspect(|value| output::line(format_args!("{label:13}{value}")));
            }
        }
    }
    Ok(exit)
}
