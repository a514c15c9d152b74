//! One attempt: the script's statements, in the transaction that the library opened.

use std::pin::pin;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{error, fmt};

use futures_util::TryStreamExt;
use pgretry_connect::SessionDefault;
use postgres_protocol::escape::escape_literal;
use tokio_postgres::error::ErrorPosition;
use tokio_postgres::{CancelToken, Client, Error, SimpleQueryMessage, Transaction};

use super::bound::{self, Started};
use super::cells::Cells;
use super::ddl::DdlCheck;
use super::params::{Bound, Params};
use super::rerun::RerunCheck;
use super::rows::{Reply, Results};
use super::script::Script;

/// The script, and how far it has come, for when the call is dropped.
pub(super) struct Work<'a> {
    script: &'a Script,
    params: &'a Params,
    defaults: Vec<SessionDefault>,
    ddl: Option<DdlCheck>,
    rerun: RerunCheck,
    room: usize,
    progress: Mutex<Progress>,
}

#[derive(Default)]
pub(super) struct Progress {
    /// Set while a statement runs.
    pub(super) running: Option<CancelToken>,
    /// Set once the last statement has run, from when on COMMIT may have been sent.
    pub(super) finished: Option<Results>,
}

/// Why an attempt did not reach COMMIT.
#[derive(Debug)]
pub(super) enum Failed {
    /// The script cannot run safely on this server, and none of it has.
    Refused(String),
    /// An earlier attempt has failed, and this is why the script is not run again.
    NotRerun(String),
    /// What comes before the script, named as the user knows it.
    Preparation(&'static str, Error),
    /// With its line in the script.
    Statement(usize, Error),
}

impl<'a> Work<'a> {
    /// Keeps up to `room` bytes of results.
    pub(super) fn new(
        script: &'a Script,
        params: &'a Params,
        ddl: Option<DdlCheck>,
        rerun: RerunCheck,
        room: usize,
    ) -> anyhow::Result<Self> {
        let defaults = pgretry_connect::session_defaults()?;
        Ok(Self { script, params, defaults, ddl, rerun, room, progress: Mutex::default() })
    }

    pub(super) fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) async fn attempt(&self, tx: &Transaction<'_>) -> Result<Results, Failed> {
        *self.progress() = Progress { running: Some(tx.cancel_token()), finished: None };
        let results = self.run_all(tx).await;
        *self.progress() = Progress { running: None, finished: results.as_ref().ok().cloned() };
        results
    }

    async fn run_all(&self, tx: &Transaction<'_>) -> Result<Results, Failed> {
        if let Some(why) = self.rerun.refusal(self.script) {
            return Err(Failed::NotRerun(why));
        }
        self.prepare(tx.client()).await?;
        let mut results = Results::with_room(self.room);
        for (index, statement) in self.script.statements().enumerate() {
            self.rerun.note_sent(index);
            let bound = self.params.bind(&statement);
            let ran = run(tx, &bound, statement.command(), &mut results).await;
            ran.map_err(|error| {
                Failed::Statement(statement.line + lines_before(&error, &bound.sql), error)
            })?;
        }
        Ok(results)
    }

    async fn prepare(&self, client: &Client) -> Result<(), Failed> {
        if let Some(check) = &self.ddl
            && let Some(why) = check.refusal().await
        {
            return Err(Failed::Refused(why));
        }
        if let Some(sql) = self.script.modes.beyond_the_librarys() {
            client.batch_execute(sql).await.map_err(|error| Failed::Preparation("BEGIN", error))?;
        }
        for SessionDefault { variable, setting, value } in &self.defaults {
            let sql = format!("SET LOCAL {setting} = {}", escape_literal(value));
            client
                .batch_execute(&sql)
                .await
                .map_err(|error| Failed::Preparation(variable, error))?;
        }
        Ok(())
    }
}

async fn run(
    tx: &Transaction<'_>,
    bound: &Bound<'_>,
    command: String,
    results: &mut Results,
) -> Result<(), Error> {
    let mut reply = Reply { command, ..Reply::default() };
    let is_kept = results.admits(&reply);
    if bound.values.is_empty() {
        // Only a simple query returns every type as text, but it would also run a second command
        // that the lexer, not knowing the session's settings, took for part of a string. The server
        // refuses to prepare two.
        if bound.sql.contains(';') {
            tx.prepare(&bound.sql).await?;
        }
        read_rows(tx.client(), &bound.sql, &mut reply, results).await?;
    } else {
        match bound::start(tx, bound).await? {
            Started::Done(count) if bound.shows_rows => reply.count = count,
            Started::Done(_) => {}
            Started::Fetch(sql, _portal) => {
                read_rows(tx.client(), &sql, &mut reply, results).await?
            }
        }
    }
    results.results.extend(is_kept.then_some(reply));
    Ok(())
}

async fn read_rows(
    client: &Client,
    sql: &str,
    reply: &mut Reply,
    results: &mut Results,
) -> Result<(), Error> {
    let mut messages = pin!(client.simple_query_raw(sql).await?);
    while let Some(message) = messages.try_next().await? {
        match message {
            SimpleQueryMessage::RowDescription(columns) => {
                let names = Cells::of(columns.iter().map(|column| Some(column.name())));
                reply.columns = results.admits(&names).then_some(names);
            }
            SimpleQueryMessage::Row(row) => {
                reply.count += 1;
                if !results.truncated {
                    let cells = (0..row.len()).map(|index| row.try_get(index));
                    let cells = cells.collect::<Result<Vec<_>, Error>>()?;
                    if results.admits(&cells) {
                        reply.rows.push(&cells);
                    }
                }
            }
            SimpleQueryMessage::CommandComplete(count) => reply.count = reply.count.max(count),
            _ => {}
        }
    }
    Ok(())
}

/// How many lines of `sql` come before the one that the server points at, if it points at one.
fn lines_before(error: &Error, sql: &str) -> usize {
    let before = match error.as_db_error().and_then(|error| error.position()) {
        Some(ErrorPosition::Original(position)) => position.saturating_sub(1) as usize,
        _ => 0,
    };
    sql.chars().take(before).filter(|c| *c == '\n').count()
}

impl fmt::Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(why) => f.write_str(why),
            Self::NotRerun(why) => write!(f, "the SQL is not run again, since {why}"),
            Self::Preparation(what, _) => f.write_str(what),
            Self::Statement(line, _) => write!(f, "line {line}"),
        }
    }
}

impl error::Error for Failed {
    fn source(&self) -> Option<&(dyn error::Error + 'static)> {
        match self {
            Self::Refused(_) | Self::NotRerun(_) => None,
            Self::Preparation(_, error) | Self::Statement(_, error) => Some(error),
        }
    }
}
