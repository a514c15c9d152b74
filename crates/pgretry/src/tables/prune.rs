//! Deleting expired tokens and keys, in small batches, from any number of processes.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use super::{Installed, Tables};
use crate::call::{self, Attempt, Spec, Work};
use crate::drivers::Step;
use crate::fault::Fault;
use crate::nodes::{Look, Side};
use crate::shared::Shared;
use crate::{Engine, Failure, lock};

const BATCH: u64 = 1000;
const EVERY: Duration = Duration::from_secs(5);
/// Where the ledger's key is random, finding the expired rows takes a scan.
const EVERY_IF_SCANNING: Duration = Duration::from_secs(60);
const BUCKETS: &str = "bucket IN (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)";

/// Starts a round in the background when calls are coming in and rows may have expired.
#[derive(Default)]
pub(crate) struct Pruner(Mutex<Schedule>);

#[derive(Default)]
struct Schedule {
    first_call: Option<Instant>,
    latest_round: Option<Instant>,
    round: Option<tokio::task::JoinHandle<()>>,
}

impl Pruner {
    pub(crate) fn nudge(&self, shared: &Arc<Shared>, look: &Look) {
        let Some(installation) = look.installed.installation() else {
            return;
        };
        let now = Instant::now();
        let lifetime = installation.token_seconds.saturating_add(installation.grace_seconds);
        let every = if is_distributed(look.engine) { EVERY_IF_SCANNING } else { EVERY };
        let mut schedule = lock(&self.0);
        let in_use_for = now - *schedule.first_call.get_or_insert(now);
        let due = (look.installed.backlog || in_use_for.as_secs() > lifetime)
            && schedule.latest_round.is_none_or(|latest| now - latest >= every)
            && schedule.round.as_ref().is_none_or(|round| round.is_finished());
        if due {
            let shared = shared.clone();
            schedule.latest_round = Some(now);
            schedule.round = Some(tokio::spawn(async move {
                if let Err(fault) = round(&shared, &mut 0).await {
                    shared.telemetry.could_not_prune(&fault);
                }
            }));
        }
    }
}

pub(crate) async fn prune(shared: &Arc<Shared>, spec: Spec) -> Result<u64, Failure> {
    let mut prune = Prune { deleted: 0 };
    call::run(shared, &spec, &mut prune).await.map_err(|details| details.into_failure())?;
    Ok(prune.deleted)
}

struct Prune {
    deleted: u64,
}

impl Work for Prune {
    fn attempt<'a>(&'a mut self, mut attempt: Attempt<'a>) -> Step<'a, ()> {
        Box::pin(async move {
            let (_, look) = attempt.find_node().await?;
            if let (Err(why), Err(_)) = (&look.installed.ledger, &look.installed.keys) {
                return Err(Fault::setup(why));
            }
            round(attempt.shared, &mut self.deleted).await
        })
    }
}

async fn round(shared: &Shared, deleted: &mut u64) -> Result<(), Fault> {
    let node = shared.nodes.writer(shared, false).await?;
    let look = node.look(shared).await?;
    for target in targets(&shared.tables, &look.installed) {
        let sql = target.delete_sql(look.engine);
        loop {
            // The connection goes back to the pool between batches.
            let mut side = node.side(shared).await?;
            side.begin().await?;
            let count = match side.text(&sql, &[]).await {
                // Another process is at the same rows.
                Err(fault) if fault.sqlstate() == Some("55P03") => break,
                Err(fault) => return Err(fault.in_own_sql(&shared.tables.remedy("pruning failed"))),
                Ok(count) => number(count)?,
            };
            side.commit().await?;
            *deleted += count;
            if count < BATCH {
                break;
            }
        }
    }
    Ok(())
}

/// Counts up to `most` prunable rows in each table; `None` if this role can use neither. Calls wait
/// for this, so it must never scan a table.
pub(crate) async fn count_backlog(
    side: &mut Side<'_>,
    tables: &Tables,
    installed: &Installed,
    engine: Engine,
    most: u64,
) -> Result<Option<u64>, Fault> {
    let counts: Vec<_> =
        targets(tables, installed).map(|target| target.count_sql(engine, most)).collect();
    if counts.is_empty() {
        return Ok(None);
    }
    number(side.text(&format!("SELECT ({})::text", counts.join(" + ")), &[]).await?).map(Some)
}

struct Target<'t> {
    table: &'t str,
    key: &'static str,
    expired: String,
}

fn targets<'t>(tables: &'t Tables, installed: &Installed) -> impl Iterator<Item = Target<'t>> {
    // The grace covers clocks that disagree after a failover.
    let expired = format!(
        "expires < (SELECT floor(date_part('epoch', now()))::bigint - grace_seconds FROM {})",
        tables.installation
    );
    let keys = Target {
        table: &tables.keys,
        key: "key, scope",
        expired: format!("{BUCKETS} AND {expired}"),
    };
    let ledger = Target { table: &tables.ledger, key: "expires, token", expired };
    [installed.ledger.is_ok().then_some(ledger), installed.keys.is_ok().then_some(keys)]
        .into_iter()
        .flatten()
}

impl Target<'_> {
    fn count_sql(&self, engine: Engine, most: u64) -> String {
        let Self { table, expired, .. } = self;
        let rows = match is_distributed(engine) {
            // No index has the rows in order of expiry, so this is a sample.
            true => format!("(SELECT * FROM {table} LIMIT {most}) s WHERE {expired}"),
            // Without the order, the planner expects to find them soon in a scan.
            false => format!("{table} WHERE {expired} ORDER BY expires LIMIT {most}"),
        };
        format!("(SELECT count(*) FROM (SELECT 1 FROM {rows}) e)")
    }

    fn delete_sql(&self, engine: Engine) -> String {
        let Self { table, key, expired, .. } = self;
        let batch = match is_distributed(engine) {
            true => format!("({key}) IN (SELECT {key} FROM {table} WHERE {expired} LIMIT {BATCH})"),
            false => format!(
                "ctid = ANY (ARRAY(SELECT ctid FROM {table} WHERE {expired} \
                 ORDER BY expires LIMIT {BATCH}))"
            ),
        };
        // Checked again, since a key may have been pruned and claimed anew meanwhile.
        format!(
            "WITH gone AS (DELETE FROM {table} WHERE {batch} AND {expired} RETURNING 1) \
             SELECT count(*)::text FROM gone"
        )
    }
}

fn is_distributed(engine: Engine) -> bool {
    matches!(engine, Engine::Yugabyte | Engine::Cockroach)
}

fn number(reply: Option<String>) -> Result<u64, Fault> {
    reply.and_then(|count| count.parse().ok()).ok_or_else(|| Fault::odd_reply("expired rows"))
}
