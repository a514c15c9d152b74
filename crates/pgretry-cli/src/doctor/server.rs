//! What the library's report leaves out: the role, and the settings that bear on the promise.

use std::collections::HashMap;
use std::time::Duration;

use pgretry::Engine;
use tokio_postgres::{Client, Error};

use super::dumps;
use super::publications::{self, Publication};
use crate::connect::{Node, with_secure_path};
use crate::problem::Problem;

/// For the TCP settings, `setting` would describe this connection's socket.
const SETTINGS: &str = "\
    SELECT name, CASE WHEN name LIKE 'tcp%' THEN reset_val ELSE setting END \
    FROM pg_catalog.pg_settings WHERE name IN ('server_version', 'fsync', 'synchronous_commit', \
    'synchronous_standby_names', 'idle_in_transaction_session_timeout', 'transaction_timeout', \
    'statement_timeout', 'client_connection_check_interval', 'tcp_keepalives_idle', \
    'tcp_user_timeout')";

pub(super) const BATCH_DETECTION: &str = "yb_pg_batch_detection_mechanism";

/// Without pg_read_all_stats a role sees that a standby is there, but not its state.
const STANDBYS: &str = "\
    SELECT count(*), count(*) FILTER (WHERE coalesce(sync_state, 'sync') IN ('sync', 'quorum')) \
    FROM pg_catalog.pg_stat_replication";

pub(super) struct Server {
    pub(super) role: String,
    pub(super) database: String,
    settings: HashMap<String, String>,
    /// The connected standbys, and how many of them may be synchronous. Only on PostgreSQL.
    pub(super) standbys: Option<(i64, i64)>,
    /// Of pgretry's tables.
    pub(super) schema: String,
    pub(super) publications: Vec<Publication>,
    pub(super) shut_out_of_dumps: Vec<String>,
}

impl Server {
    pub(super) async fn read(
        node: &Node,
        engine: Engine,
        schema: &str,
        limit: Duration,
    ) -> Result<Self, Problem> {
        let read = async {
            let (client, _) = node.open().await?;
            with_secure_path(&client, Self::ask(&client, engine, schema)).await
        };
        match tokio::time::timeout(limit, read).await {
            Ok(read) => read.map_err(|error| Problem::of("rejected", &error)),
            Err(elapsed) => Err(Problem::of("deadline_exceeded", &elapsed)),
        }
    }

    async fn ask(client: &Client, engine: Engine, schema: &str) -> Result<Self, Error> {
        let who = "SELECT current_user::text, current_database()::text";
        let who = client.query_typed_one(who, &[]).await?;
        let rows = client.query_typed(SETTINGS, &[]).await?;
        let settings = rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?)));
        let mut settings: HashMap<_, _> = settings.collect::<Result<_, Error>>()?;
        let can = engine.capabilities();
        let batches = can.has_single_row_path.then_some(BATCH_DETECTION);
        for name in can.early_commit_setting.into_iter().chain(batches) {
            let sql = format!("SELECT coalesce(current_setting('{name}', true), '')");
            settings.insert(name.to_owned(), client.query_typed_one(&sql, &[]).await?.try_get(0)?);
        }
        let mut standbys = None;
        if can.is_postgres_server {
            let row = client.query_typed_one(STANDBYS, &[]).await?;
            standbys = Some((row.try_get(0)?, row.try_get(1)?));
        }
        Ok(Self {
            role: who.try_get(0)?,
            database: who.try_get(1)?,
            settings,
            standbys,
            schema: schema.to_owned(),
            publications: if can.has_postgres_catalog {
                publications::read(client, schema).await?
            } else {
                Vec::new()
            },
            // Last, since a server that hides its roles aborts the transaction here.
            shut_out_of_dumps: dumps::shut_out_roles(client, schema).await.unwrap_or_default(),
        })
    }

    /// Empty if this server has no such setting.
    pub(super) fn setting(&self, name: &str) -> &str {
        self.settings.get(name).map_or("", String::as_str)
    }

    /// `name = value`, if that time limit is in force.
    pub(super) fn limit(&self, name: &str) -> Option<String> {
        let amount = self.setting(name).parse().ok().filter(|amount| *amount > 0)?;
        let unit =
            if name == "tcp_keepalives_idle" { Duration::from_secs } else { Duration::from_millis };
        Some(format!("{name} = {}", humantime::format_duration(unit(amount))))
    }
}
