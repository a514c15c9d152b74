//! One seeded workload, on the bare pool and through pgretry, under the same troubles at the same
//! time. Whatever the bare pool commits in good time, pgretry commits, with few more connections.

mod bare;
mod workload;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use pgretry::{Db, Outcome};
use pgretry_lab::{Fault, Plan, Point};
use pgretry_testkit::{
    BLOCKED, COUNT, EXTRA_CONNECTIONS, End, Fixture, STUCK, TABLES, Verb, on_each_driver, run,
};
use tokio::sync::Barrier;
use tokio::time::timeout;

use bare::Bare;
use workload::{Job, LONGEST_DEADLINE, POOL, Patience, Trouble};

const SEED: u64 = 9;

/// A job is in good time with this many ticks to spare. pgretry's own round trips are at most two.
const MARGIN: u32 = 3;

/// One of the two services.
struct Service<D: Bare> {
    fixture: Fixture,
    pool: D,
    /// With the default policy. The bare service has none.
    db: Option<Db<D>>,
    tick: Duration,
}

/// What a caller was told, if it stayed to hear it, and how long that took.
type Told = (Option<Outcome>, Duration);

impl<D: Bare> Service<D> {
    /// With every connection of its pool open, and a `Db` that has made no call.
    async fn new(with_pgretry: bool, tick: Duration) -> Self {
        let fixture = Fixture::with_passwords().await;
        fixture.create_counter().await;
        fixture.install().await;
        let pool = D::open(&fixture.login().await, POOL);
        let lock = fixture.holding("LOCK counter").await;
        let fill = (0..POOL).map(async |_| pool.bare("TABLE counter", false).await.unwrap());
        tokio::join!(join_all(fill), async {
            fixture.wait_for_sessions(POOL.into(), BLOCKED).await;
            lock.batch_execute("ROLLBACK").await.unwrap();
        });
        let db = Db::builder(pool.clone()).schema(&fixture.schema).build().ok();
        Self { db: db.filter(|_| with_pgretry), fixture, pool, tick }
    }

    async fn attend(&self, job: Job) -> Told {
        let needs_row = if matches!(job.patience, Patience::Drops(_)) { "FOR SHARE" } else { "" };
        let seconds = (self.tick * job.ticks).as_secs_f64();
        let query = format!("SELECT {} FROM counter, pg_sleep({seconds}) {needs_row}", job.id);
        let sql =
            if job.verb == Verb::Read { query } else { format!("INSERT INTO payment {query}") };
        let limit = match job.patience {
            Patience::Endless => STUCK,
            Patience::Deadline(ticks) | Patience::Drops(ticks) => self.tick * ticks,
        };
        let began = Instant::now();
        let end = match (&self.db, job.patience) {
            (None, _) => {
                let done = timeout(limit, self.pool.bare(&sql, job.verb == Verb::Transaction));
                matches!(done.await, Ok(Ok(()))).then_some(End::Ok)
            }
            (Some(db), Patience::Deadline(_)) => {
                Some(run(db.with().deadline(limit), job.verb, &sql).await.end)
            }
            (Some(db), _) => {
                timeout(limit, run(db.with(), job.verb, &sql)).await.ok().map(|r| r.end)
            }
        };
        let outcome = end.map(|end| match end {
            End::Ok => Outcome::Committed,
            End::Own => Outcome::NotCommitted,
            End::Failed(_, outcome) => outcome,
        });
        (outcome, began.elapsed())
    }

    async fn serve(&self, trouble: Trouble, callers: &[Vec<Job>]) -> BTreeMap<i64, Told> {
        let fixture = &self.fixture;
        if trouble.stale_password {
            fixture.sql(&format!("ALTER ROLE {}_app PASSWORD 'second'", fixture.schema)).await;
        }
        let tables = format!("LOCK {}", TABLES.join(", "));
        let _tables = fixture.holding(if trouble.locked_tables { &tables } else { "" }).await;
        if trouble.slow_link {
            fixture.relay.set_latency(self.tick);
            let slow = Fault::Delay(self.tick * LONGEST_DEADLINE);
            fixture.relay.inject_with(Plan::new(Point::statement("version()"), slow).always());
        }
        if trouble.tight_deadlines {
            // The first writes wait for the first look, so these do not count.
            let patience = Patience::Deadline(LONGEST_DEADLINE);
            for _ in 0..4 {
                self.attend(Job { id: 0, verb: Verb::Transaction, patience, ticks: 0 }).await;
            }
        }
        let row = fixture.holding(if trouble.dropped_futures { COUNT } else { "" }).await;
        let all_gave_up = Barrier::new(callers.len());
        let caller = async |jobs: &Vec<Job>| {
            let dropped = jobs.iter().take_while(|job| matches!(job.patience, Patience::Drops(_)));
            let (dropped, rest) = jobs.split_at(dropped.count());
            let mut told = Vec::new();
            for job in dropped {
                told.push((job.id, self.attend(*job).await));
            }
            if all_gave_up.wait().await.is_leader() {
                row.batch_execute("ROLLBACK").await.unwrap();
            }
            for job in rest {
                told.push((job.id, self.attend(*job).await));
            }
            told
        };
        join_all(callers.iter().map(caller)).await.into_iter().flatten().collect()
    }
}

/// Asserts what must hold however slow the machine is. Gives what a stall could also explain.
async fn compare<D: Bare>(trouble: Trouble, tick: Duration) -> Result<(), String> {
    let callers = trouble.callers(SEED);
    let (bare, ours) = tokio::join!(Service::<D>::new(false, tick), Service::<D>::new(true, tick));
    let (bare_told, (told, sessions)) = tokio::join!(
        bare.serve(trouble, &callers),
        ours.fixture.most_sessions(ours.serve(trouble, &callers))
    );
    assert!(sessions <= i64::from(POOL) + EXTRA_CONNECTIONS, "{sessions} backends in {trouble:?}");

    let paid = ours.fixture.direct.query("SELECT n FROM payment", &[]).await.unwrap();
    let (mut due, mut missed) = (0, Vec::new());
    for job in callers.iter().flatten() {
        let outcome = told[&job.id].0;
        let rows = paid.iter().filter(|row| row.get::<_, i64>(0) == job.id).count();
        let allowed = match outcome {
            Some(Outcome::Committed) if job.verb != Verb::Read => 1..=1,
            Some(Outcome::Unknown) | None => 0..=1,
            _ => 0..=0,
        };
        assert!(allowed.contains(&rows), "{job:?} is {outcome:?} with {rows} rows in {trouble:?}");

        let (bare_outcome, took) = bare_told[&job.id];
        let in_good_time = match job.patience {
            Patience::Endless => true,
            Patience::Deadline(ticks) | Patience::Drops(ticks) => {
                took + tick * MARGIN < tick * ticks
            }
        };
        if bare_outcome == Some(Outcome::Committed) && in_good_time {
            due += 1;
            missed.extend((outcome != bare_outcome).then_some((job, outcome)));
        }
    }
    match (due, &missed[..]) {
        (..5, _) => Err(format!("the bare pool committed only {due} jobs in good time")),
        (_, []) => Ok(()),
        _ => Err(format!("of {due} jobs that the bare pool committed, pgretry missed {missed:?}")),
    }
}

async fn pgretry_commits_whatever_the_bare_pool_commits_in_good_time<D: Bare>() {
    let endure = async |trouble: Trouble| {
        // A fault of pgretry's grows with the tick, and a stall of the machine does not.
        let mut result = compare::<D>(trouble, Duration::from_millis(25)).await;
        for millis in [100, 400] {
            if result.is_err() && trouble.tight_deadlines {
                result = compare::<D>(trouble, Duration::from_millis(millis)).await;
            }
        }
        result.err().map(|why| format!("{trouble:?}: {why}"))
    };
    let worse: Vec<_> = join_all(Trouble::all().map(endure)).await.into_iter().flatten().collect();
    assert!(worse.is_empty(), "{worse:#?}");
}

on_each_driver!(pgretry_commits_whatever_the_bare_pool_commits_in_good_time);
