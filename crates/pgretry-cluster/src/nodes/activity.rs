//! Asking the server what our other connections have been doing. No driver tells us.

use std::ops::Range;
use std::time::Duration;

use pgretry_core::watch::{Backend, BackendState};
use serde_json::Value;
use tokio::time::Instant;

use crate::error::Fault;
use crate::sql::{Sql, json, literal};

/// Covers the difference between the server's clock and ours over a short time.
const SLACK: Duration = Duration::from_millis(5);

const AGE: &str = "date_part('epoch', clock_timestamp() - query_start)";
const OURS: &str = "FROM pg_catalog.pg_stat_activity WHERE usename = session_user \
    AND datname = current_database() AND pid <> pg_backend_pid()";

/// A session of our login role, and its latest statement.
pub struct BackendActivity {
    pub pid: String,
    /// It has our `application_name`.
    pub same_application: bool,
    /// At most the first kilobyte.
    pub sql: String,
}

pub struct Recent {
    pub backends: Vec<BackendActivity>,
    /// The names of the procedures that occur in the text that was given.
    pub procedures: Vec<String>,
}

/// The sessions whose latest statement began after `since`.
pub async fn since(
    sql: &mut dyn Sql,
    since: Instant,
    max_round_trip: Duration,
    text: &str,
) -> Result<Recent, Fault> {
    let query = format!(
        "json_build_array((SELECT json_agg(json_build_array({AGE}, pid, query, \
         application_name = current_setting('application_name'))) {OURS} AND {AGE} < {}), \
         (SELECT json_agg(proname) FROM pg_catalog.pg_proc WHERE {text} <> '' \
         AND prokind = 'p' AND strpos({text}, proname::text) > 0), \
         current_setting('track_activities', true))::text",
        since.elapsed().saturating_add(max_round_trip).as_secs_f64(),
        text = literal(text)
    );
    let reply = ask_as_login(sql, &query).await?;
    if reply[2] == "off" {
        return Err(Fault::setup("track_activities is off"));
    }
    let oldest = (since.elapsed() + SLACK).as_secs_f64();
    let recent = items(&reply[0]).filter(|row| row[0].as_f64().is_some_and(|age| age <= oldest));
    let backend = |row: &Value| BackendActivity {
        pid: row[1].to_string(),
        sql: row[2].as_str().unwrap_or_default().to_owned(),
        same_application: row[3] == true,
    };
    Ok(Recent {
        backends: recent.map(backend).collect(),
        procedures: items(&reply[1]).filter_map(Value::as_str).map(str::to_owned).collect(),
    })
}

/// How far a statement has come, as far as the server shows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum StatementStage {
    Absent,
    Running,
    AwaitingStandby,
}

/// The furthest stage among the running statements that began in `period`.
pub(super) async fn stage_of_those_begun_in(
    sql: &mut dyn Sql,
    period: &Range<Instant>,
) -> Result<StatementStage, Fault> {
    let youngest = period.end.elapsed().saturating_sub(SLACK).as_secs_f64();
    let query =
        format!("json_agg(json_build_array({AGE}, wait_event))::text {OURS} AND state = 'active'");
    let rows = ask_as_login(sql, &query).await?;
    let ages = youngest..=(period.start.elapsed() + SLACK).as_secs_f64();
    let begun = items(&rows).filter(|row| row[0].as_f64().is_some_and(|age| ages.contains(&age)));
    let stage = |row: &Value| {
        if row[1] == "SyncRep" { StatementStage::AwaitingStandby } else { StatementStage::Running }
    };
    Ok(begun.map(stage).max().unwrap_or(StatementStage::Absent))
}

/// What each other session of our login does, for the watch.
pub(super) async fn backends(sql: &mut dyn Sql) -> Result<Vec<Backend>, Fault> {
    let query = format!(
        "coalesce(json_agg(json_build_array(pid, state, wait_event, \
         date_part('epoch', clock_timestamp() - state_change), \
         date_part('epoch', clock_timestamp() - xact_start))), '[]')::text {OURS}"
    );
    let rows = ask_as_login(sql, &query).await?;
    let age = |age: &Value| Duration::try_from_secs_f64(age.as_f64()?.max(0.0)).ok();
    let backend = |row: &Value| {
        let state = match (row[1].as_str(), row[2].as_str()) {
            (_, Some("SyncRep")) => BackendState::AwaitingStandby,
            (Some(state), Some("ClientRead")) if state.starts_with("idle") => BackendState::Idle,
            (None | Some("disabled"), _) => BackendState::Hidden,
            _ => BackendState::Active,
        };
        let pid = row[0].as_u64()?.try_into().ok()?;
        Some(Backend {
            pid,
            state,
            state_age: age(&row[3]).unwrap_or_default(),
            transaction_age: age(&row[4]),
        })
    };
    // A backend that is left out would count as gone.
    let backends = rows.as_array().and_then(|rows| rows.iter().map(backend).collect());
    backends.ok_or_else(|| Fault::odd_reply("its sessions"))
}

pub const LATEST_RECOVERY: &str =
    "SELECT CASE WHEN NOT pg_is_in_recovery() THEN pg_last_wal_replay_lsn()::text END";

/// Changes each time that the server recovers from a crash; `None` after a clean start.
pub async fn latest_recovery(sql: &mut dyn Sql) -> Result<Option<String>, Fault> {
    sql.secure_text(LATEST_RECOVERY).await
}

/// Selects JSON outside a transaction. The view hides the login's sessions from a role that it has
/// taken, so the statement leaves that role first, for its own duration.
async fn ask_as_login(sql: &mut dyn Sql, selection: &str) -> Result<Value, Fault> {
    let query = format!(
        "SELECT CASE WHEN CASE WHEN current_user = session_user THEN '' \
         ELSE set_config('role', 'none', true) END IS NOT NULL THEN (SELECT {selection}) END"
    );
    sql.secure_text(&query).await.map(json)
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}
