//! Keeps SQL from running again if it can have had an effect that no rollback undoes.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use deadpool_postgres::{Hook, HookError};
use pgretry::Engine;
use pgretry_proxy::CatalogQuery;
use pgretry_sql::{Effects, Reach, StatementInfo, UsedNames};
use tokio_postgres::error::{DbError, Severity};
use tokio_postgres::{Client, Error, SimpleQueryMessage};

use super::ddl::ask_engine;
use super::script::Script;

/// Each attempt has a new session, so only effects outside the database's transaction count.
#[derive(Clone, Default)]
pub(super) struct RerunCheck(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// How many statements the furthest attempt has sent.
    sent: usize,
    /// Read since the latest statement was sent.
    reach: Option<(Reach, Engine)>,
}

impl RerunCheck {
    /// The statement at this index is about to be sent.
    pub(super) fn note_sent(&self, index: usize) {
        let mut state = self.state();
        *state = State { sent: state.sent.max(index + 1), reach: None };
    }

    /// Reads the catalog on a session that is opened after a failure. After BEGIN, the query would
    /// take the script's snapshot too early.
    pub(super) fn hook(&self, declared: Option<Engine>) -> Hook {
        let check = self.clone();
        Hook::async_fn(move |client, _| {
            let check = check.clone();
            Box::pin(async move {
                if matches!(*check.state(), State { sent: 1.., reach: None }) {
                    let is_refusal =
                        |error: &DbError| error.parsed_severity() == Some(Severity::Error);
                    match read(client, declared).await {
                        Ok(reach) => check.state().reach = reach,
                        Err(error) if error.as_db_error().is_some_and(is_refusal) => {}
                        Err(error) => return Err(HookError::Backend(error)),
                    }
                }
                Ok(())
            })
        })
    }

    /// Why what has been sent of `script` must not be sent again.
    pub(super) fn refusal(&self, script: &Script) -> Option<String> {
        let state = self.state();
        if state.sent == 0 {
            return None;
        }
        let Some((reach, engine)) = &state.reach else {
            return Some("the catalog, which says what else it runs, could not be read".to_owned());
        };
        let (mut names, mut effects) = (UsedNames::default(), Effects::empty());
        for statement in script.statements().take(state.sent) {
            let text = script.text().as_bytes();
            effects |= StatementInfo::of(&statement.lexed, text, &mut |_| Effects::empty()).effects;
            names.add_sql(statement.sql.as_bytes(), statement.strings);
        }
        let effects = effects | names.effects(reach, Duration::ZERO);
        effects.intersects(Effects::EXTERNAL | Effects::committing_on(*engine)).then(|| {
            "it can have had an effect that no rollback undoes, as through dblink, a foreign table or \
             dynamic SQL; a comment with `pgretry:plain` marks a routine as harmless"
                .to_owned()
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn read(client: &Client, declared: Option<Engine>) -> Result<Option<(Reach, Engine)>, Error> {
    let engine = match declared {
        Some(engine) => engine,
        None => ask_engine(client).await?.unwrap_or_default(),
    };
    let sql =
        format!("SET LOCAL search_path = pg_catalog, pg_temp; {}", CatalogQuery(engine).sql());
    let replies = client.simple_query(&sql).await?;
    Ok(replies.iter().find_map(|reply| match reply {
        SimpleQueryMessage::Row(row) => {
            Some((CatalogQuery::parse(row.try_get(0).ok()??)?.build(), engine))
        }
        _ => None,
    }))
}
