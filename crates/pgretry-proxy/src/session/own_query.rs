//! Lending a session's connection to its action, one query at a time. The session sends each, so an
//! action that is dropped leaves the connection usable.

use std::sync::Mutex;

use pgretry_cluster::error::Fault;
use pgretry_cluster::plumbing::lock;
use pgretry_cluster::sql::{Sql, StepFuture};
use pgretry_session::Session;
use tokio::sync::oneshot;

/// The query that an action waits for. The driver polls both in one task, so neither wakes the other.
#[derive(Default)]
pub(super) struct OwnQuery(Mutex<Option<Asked>>);

struct Asked {
    /// Until the session has taken it.
    sql: Option<String>,
    answer: oneshot::Sender<Option<String>>,
}

impl OwnQuery {
    /// Passes the query on, or its answer back. Returns whether it did.
    pub(super) fn relay(&self, session: &mut Session<'_>) -> bool {
        let mut place = lock(&self.0);
        let Some(asked) = place.as_mut().filter(|asked| !asked.answer.is_closed()) else {
            return false;
        };
        if asked.sql.is_some() {
            return asked.sql.take_if(|sql| session.ask(sql)).is_some();
        }
        let Some(answer) = session.take_answer() else { return false };
        place.take().is_some_and(|asked| asked.answer.send(answer).is_ok())
    }
}

/// It takes only queries that have no parameter and give a value.
impl Sql for &OwnQuery {
    fn batch<'a>(&'a mut self, sql: &'a str) -> StepFuture<'a, ()> {
        Box::pin(async move { self.text(sql, &[]).await.map(drop) })
    }

    fn text<'a>(&'a mut self, sql: &'a str, _: &'a [&'a str]) -> StepFuture<'a, Option<String>> {
        let (answer, answered) = oneshot::channel();
        *lock(&self.0) = Some(Asked { sql: Some(sql.to_owned()), answer });
        Box::pin(async {
            let value = answered.await.ok().flatten();
            value.map(Some).ok_or_else(|| Fault::odd_reply("the catalog"))
        })
    }

    fn reads_batches(&self) -> bool {
        true
    }
}
