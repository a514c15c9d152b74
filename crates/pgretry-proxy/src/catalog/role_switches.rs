//! Whether a trigger, view or policy can switch roles, which no statement of a client's would show.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pgretry_cluster::database::Database;
use pgretry_cluster::nodes::AdminConn;
use pgretry_cluster::plumbing::{lock, spawn};
use pgretry_cluster::sql::{Sql, literal};
use tokio::time::Instant;

const TRUSTED_FOR: Duration = Duration::from_secs(60);

/// In a stored expression, `set_config` stands as its number.
const SWITCHES: &str = "set_config|:funcid 2078 |(set|local|session)[[:space:]]+\"*role";

#[derive(Default)]
pub(crate) struct HiddenRoleSwitches {
    are_ruled_out: Arc<AtomicBool>,
    asked: Mutex<Option<Instant>>,
}

impl HiddenRoleSwitches {
    /// True until the catalog says otherwise. It is searched in the background, so no commit waits.
    pub(crate) fn are_possible(&self, database: &Arc<Database>, node: usize) -> bool {
        let mut asked = lock(&self.asked);
        if asked.is_none_or(|at| at.elapsed() >= TRUSTED_FOR) && database.routes.to(node).has_room()
        {
            *asked = Some(Instant::now());
            let database = database.clone();
            let are_ruled_out = self.are_ruled_out.clone();
            spawn(async move {
                let sql = search_sql(&database.tables.schema);
                let route = database.routes.to(node);
                let found = async { AdminConn::separate(route).await?.text(&sql, &[]).await }.await;
                are_ruled_out
                    .store(found.is_ok_and(|row| row.as_deref() == Some("false")), Relaxed);
            });
        }
        !self.are_ruled_out.load(Relaxed)
    }
}

/// pgretry's own routines only give a role back.
fn search_sql(own_schema: &str) -> String {
    let not_ours = format!(
        "AND pronamespace NOT IN (SELECT oid FROM pg_catalog.pg_namespace WHERE nspname = {})",
        literal(own_schema)
    );
    format!("SELECT ({})::text", pgretry_sql::any_expression_matches_sql(SWITCHES, &not_ours))
}
