//! Killing a process while commits are in doubt.

use anyhow::Context;
use pgretry_lab::{Fault, Injection, Point, wait_until};

use super::kinds::Kill;
use super::queue::Queue;
use super::stage::LabNode;

/// A held commit may be a witness's own. Holding many would stall every resolver, and the kill too.
const MAX_REPLIES_HELD: u32 = 4;

/// Spreads the kills evenly over the payments, and gives the commits that they caught in doubt.
pub(super) async fn strike_all(
    kills: &[Kill],
    nodes: &mut [LabNode],
    queue: &Queue,
    (payments, callers): (u32, u32),
) -> anyhow::Result<u64> {
    let mark =
        |index: usize| (u64::from(payments) * index as u64 / (kills.len() as u64 + 1)) as u32;
    let mut in_doubt = 0;
    for (index, kill) in kills.iter().enumerate() {
        queue.allow(mark(index + 2));
        queue.until_finished(mark(index + 1)).await;
        in_doubt += strike(*kill, nodes, queue, callers).await?;
    }
    Ok(in_doubt)
}

/// Left to chance, a kill often falls between commits. So first some commits of each kind are
/// held: those that took effect, and those that will not survive.
async fn strike(
    kill: Kill,
    nodes: &mut [LabNode],
    queue: &Queue,
    callers: u32,
) -> anyhow::Result<u64> {
    let primary = &nodes[0];
    let mut held = Held { node: primary, queue, callers, commits: Vec::new() };
    for _ in 0..callers.div_ceil(4).min(MAX_REPLIES_HELD) {
        held.one_more(Fault::SilenceAfter).await;
    }
    // These come last, for they keep their locks, and the other callers may queue up behind them.
    let mut unreplicated = 0;
    match kill {
        Kill::Primary => unreplicated = held.cut_off(&nodes[1]).await?,
        Kill::Server | Kill::Pooler => held.one_more(Fault::Silence).await,
    }
    let in_doubt = u64::from(held.count()) + unreplicated;

    queue.set_outage(true);
    if kill == Kill::Pooler {
        let pooler = primary.pooler.as_ref().context("there is no PgBouncer")?;
        pooler.kill().await?;
        held.release().await;
        pooler.restart().await?;
    } else {
        primary.cluster.crash().await?;
        if kill == Kill::Server {
            held.release().await;
            primary.cluster.restart().await?;
        } else {
            // A PgBouncer there would keep its clients waiting for a server that never returns.
            primary.relay.set_down(true);
            nodes[1].cluster.promote().await?;
            nodes.swap(0, 1);
        }
    }
    queue.set_outage(false);
    Ok(in_doubt)
}

/// Commits whose callers are kept waiting for the reply.
struct Held<'a> {
    node: &'a LabNode,
    queue: &'a Queue,
    callers: u32,
    commits: Vec<Injection>,
}

impl Held<'_> {
    fn count(&self) -> u32 {
        self.commits.len() as u32
    }

    /// Returns when no caller is left to send another commit.
    async fn until_no_more(&self) {
        if self.count() < self.callers {
            self.queue.until_dry(self.count()).await;
        }
    }

    async fn one_more(&mut self, fault: Fault) {
        let commit = self.node.relay.inject(Point::Commit, fault);
        tokio::select! { () = commit.wait() => {}, () = self.until_no_more() => commit.cancel() }
        if commit.fired() > 0 {
            self.commits.push(commit);
        }
    }

    /// Stops replication, and gives the number of commits that then wait for the standby.
    async fn cut_off(&self, standby: &LabNode) -> anyhow::Result<u64> {
        let client = standby.cluster.connect().await?;
        client.batch_execute("ALTER SYSTEM SET primary_conninfo = ''").await?;
        client.batch_execute("SELECT pg_reload_conf()").await?;

        let client = self.node.cluster.connect().await?;
        let waiting = async || {
            let sql = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep' \
                       AND NOT EXISTS (SELECT FROM pg_stat_replication)";
            anyhow::Ok(client.query_one(sql, &[]).await?.try_get::<_, i64>(0)?.unsigned_abs())
        };
        let some_wait = async || !matches!(waiting().await, Ok(0));
        tokio::select! {
            waited = wait_until("a commit waits for the standby", some_wait) => waited?,
            () = self.until_no_more() => {}
        }
        waiting().await
    }

    async fn release(self) {
        for commit in self.commits {
            commit.release().await;
        }
    }
}
