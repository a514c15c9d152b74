//! Keeps DDL from the servers on which its outcome cannot be promised. YugabyteDB rolls back
//! neither DDL nor TRUNCATE, and PGD takes a transaction with DDL out of CAMO.

use std::sync::{Arc, OnceLock};

use deadpool_postgres::{Hook, HookError, Pool};
use pgretry::{Db, Engine, Witness};
use pgretry_core::capabilities::Ddl;
use pgretry_sql::{Effects, Statement, StatementInfo};
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Error};

use super::script::Script;
use crate::connect::Node;
use crate::database::DatabaseArgs;

/// For a script that has DDL or TRUNCATE.
pub(super) struct DdlCheck {
    /// The line of the first of either.
    first_change: usize,
    first_ddl: Option<usize>,
    /// Set once the engine is known to be YugabyteDB or PGD.
    engine: Arc<OnceLock<Engine>>,
    /// It finds a CAMO scope whichever witness the work has.
    inspector: Db<Pool>,
}

impl DdlCheck {
    pub(super) fn of(
        script: &Script,
        database: &DatabaseArgs,
        nodes: &[Node],
        witness: Witness,
    ) -> anyhow::Result<Option<Self>> {
        let runs_ddl = |statement: &Statement<'_>| {
            let text = script.text().as_bytes();
            let effects = StatementInfo::of(statement, text, &mut |_| Effects::empty()).effects;
            statement.changes_schema() || effects.contains(Effects::RUNS_DDL)
        };
        let mut changes = script.statements().filter(|s| runs_ddl(&s.lexed)).peekable();
        let Some(first_change) = changes.peek().map(|first| first.line) else { return Ok(None) };
        let first_ddl = changes.find(|s| !s.lexed.first.is("TRUNCATE")).map(|ddl| ddl.line);
        let named = database.engine.filter(may_refuse_ddl);
        let engine = Arc::new(named.map_or_else(OnceLock::new, OnceLock::from));
        let witness = if witness == Witness::Camo { witness } else { Witness::Auto };
        let inspector = database.builder(nodes.iter().map(Node::pool))?.witness(witness).build()?;
        Ok(Some(Self { first_change, first_ddl, engine, inspector }))
    }

    /// Asks each new session. After BEGIN, the query would take the script's snapshot too early.
    pub(super) fn engine_hook(&self) -> Hook {
        let engine = self.engine.clone();
        Hook::async_fn(move |client, _| {
            let engine = engine.clone();
            Box::pin(async move {
                let found = ask_engine(client).await.map_err(HookError::Backend)?;
                if let Some(found) = found.filter(may_refuse_ddl) {
                    engine.get_or_init(|| found);
                }
                Ok(())
            })
        })
    }

    /// Why the script must not run on the servers that have been seen.
    pub(super) async fn refusal(&self) -> Option<String> {
        if commits_ddl_at_once(*self.engine.get()?) {
            return Some(format!(
                "line {}: YugabyteDB does not roll back DDL or TRUNCATE, so a failure could leave \
                 it done; run DDL with your migration tool, and use DELETE for TRUNCATE",
                self.first_change
            ));
        }
        let line = self.first_ddl?;
        let nodes: Vec<_> = self.inspector.inspect().await.into_iter().flatten().collect();
        let why = if nodes.is_empty() {
            "no node would say whether the commit scope is CAMO; see `pgretry doctor`"
        } else if nodes.iter().any(|node| node.witness == Ok(Witness::Camo)) {
            "run it with your migration tool, or under another --commit-scope"
        } else {
            return None;
        };
        Some(format!("line {line}: CAMO does not cover a transaction with DDL; {why}"))
    }
}

/// `Db::inspect` tells the engine too, but waits for every node. PostgreSQL is spared that.
pub(super) async fn ask_engine(client: &Client) -> Result<Option<Engine>, Error> {
    let sql = format!("SELECT pg_catalog.version(), {}", Engine::EXTENSION_SQL);
    let row = match client.query_typed_one(&sql, &[]).await {
        // The library, too, then goes by --engine.
        Err(error) if error.code() == Some(&SqlState::INSUFFICIENT_PRIVILEGE) => return Ok(None),
        row => row?,
    };
    Ok(Some(Engine::recognise(row.try_get(0)?, row.try_get(1)?)))
}

fn may_refuse_ddl(engine: &Engine) -> bool {
    commits_ddl_at_once(*engine) || engine.capabilities().ddl == Ddl::LeavesCommitScope
}

/// CockroachDB does not, since the library turns its `autocommit_before_ddl` off after BEGIN.
fn commits_ddl_at_once(engine: Engine) -> bool {
    engine.capabilities().ddl == Ddl::CommitsAtOnce
}
