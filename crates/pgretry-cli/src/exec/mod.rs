//! `pgretry exec`

mod begin;
mod bound;
mod cells;
mod ddl;
mod interrupt;
mod params;
mod report;
mod rerun;
mod rows;
mod script;
mod source;
mod statement;
#[cfg(test)]
mod tests;
mod work;

use std::mem;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use deadpool_postgres::{Hook, HookError, Pool, PoolBuilder};
use pgretry::{Db, Error, Event, FailureKind, Options, Policy, Ticket, Witness};
use tokio_postgres::error::DbError;

use self::begin::Level;
use self::ddl::DdlCheck;
use self::interrupt::Interrupted;
use self::params::Params;
use self::report::Report;
use self::rerun::RerunCheck;
use self::script::Script;
use self::work::{Failed, Work};
use crate::connect::Node;
use crate::database::{self, DatabaseArgs};
use crate::exit::Exit;
use crate::input::{self, KIB, MIB};
use crate::output::{self, Format};
use crate::problem::Problem;
use crate::signals::Interrupts;

const MAX_RESULTS: usize = 16 * MIB;
/// Well within the 1 MiB that the library stores under a key.
const MAX_STORED_RESULTS: usize = 512 * KIB;

/// Run SQL as one transaction, at most once
///
/// Conflicts and outages are retried. If the reply to COMMIT is lost, a witness is asked what
/// happened before anything runs again. The SQL may have one BEGIN first and one COMMIT last.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  pgretry exec -c 'UPDATE stock SET n = n - 1 WHERE id = 7 RETURNING n'
  pgretry exec -c 'INSERT INTO note VALUES ($1, $2)' --param 7 --param \"$TEXT\"
  pgretry exec -f interest.sql --key \"interest-$(date +%F)\" --isolation serializable

Exit codes: 0 committed, 1 not committed, 2 wrong usage or refused input, 3 unknown.")]
pub(crate) struct Args {
    #[command(flatten)]
    source: source::Source,

    #[command(flatten)]
    params: Params,

    /// Run once for this key, across runs; later runs print the stored rows. It needs
    /// `pgretry ledger install`
    #[arg(long)]
    key: Option<String>,

    /// Keep the key apart from equal keys in other scopes
    #[arg(long, value_name = "SCOPE", requires = "key")]
    key_scope: Option<String>,

    /// Keep the key for at least this long, such as 40d [default: the policy's key_retention, 24h]
    #[arg(long, value_name = "DURATION", requires = "key", value_parser = input::duration)]
    key_retention: Option<Duration>,

    /// The isolation level [default: the session's]
    #[arg(long, value_name = "LEVEL")]
    isolation: Option<Level>,

    /// Who is asked about a commit in doubt; a key is its own witness
    #[arg(long, default_value = "auto", value_parser = database::witness())]
    witness: Witness,

    /// Give up after this long in all, such as 30s
    #[arg(long, value_name = "DURATION", value_parser = input::duration)]
    pub(crate) deadline: Option<Duration>,

    #[command(flatten)]
    database: DatabaseArgs,
}

/// What the library's events have told.
#[derive(Default)]
struct Heard {
    retries: AtomicU32,
    /// Of the latest failure that led to a retry.
    sqlstate: Mutex<Option<String>>,
    ticket: OnceLock<Ticket>,
}

pub(crate) async fn run(args: &Args, format: Format) -> anyhow::Result<Exit> {
    let script = args.source.read()?;
    args.params.check(&script)?;
    let nodes = args.database.server.nodes()?;
    let heard = Arc::new(Heard::default());
    let ddl = DdlCheck::of(&script, &args.database, &nodes, args.witness)?;
    let rerun = RerunCheck::default();
    let db = args.db(&nodes, ddl.as_ref(), &rerun, heard.clone())?;
    let call = args.options(&db, &script)?;
    let has_key = args.key.is_some();
    let room = if has_key { MAX_STORED_RESULTS } else { MAX_RESULTS };
    let work = Work::new(&script, &args.params, ddl, rerun, room)?;

    let mut interrupts = Interrupts::catch()?;
    let ended = tokio::select! {
        biased;
        report = apply(call, args.key.as_deref(), &work, &nodes, &heard) => Some(report?),
        () = interrupts.next() => None,
    };
    let report = match ended {
        Some(report) => report,
        None => {
            let (progress, ticket) =
                (mem::take(&mut *work.progress()), heard.ticket.get().cloned());
            let interrupted = Interrupted { db: &db, nodes: &nodes, progress, ticket, has_key };
            interrupted.report(&mut interrupts).await
        }
    };
    let exit = report.outcome.into();
    report.print(heard.retries.load(Relaxed) + 1, has_key, format);
    Ok(exit)
}

/// An `Err` means that the key or the script was refused, and that nothing of this run has committed.
async fn apply(
    call: Options<'_, Pool, Failed>,
    key: Option<&str>,
    work: &Work<'_>,
    nodes: &[Node],
    heard: &Heard,
) -> anyhow::Result<Report> {
    let ended = match key {
        Some(key) => {
            let keyed = call.keyed(key, async |tx| work.attempt(tx).await).await;
            keyed.map(|keyed| Report::committed(keyed.value, keyed.replayed))
        }
        None => {
            let results = call.transaction(async |tx| work.attempt(tx).await).await;
            results.map(|results| Report::committed(results, false))
        }
    };
    if let Err(Error::Work { error: Failed::Refused(why), .. }) = ended {
        bail!(why);
    }
    if let Err(error @ Error::Work { error: why @ Failed::NotRerun(_), .. }) = &ended {
        // The last attempt ran nothing, and the error is that of the one before it.
        heard.retries.fetch_sub(1, Relaxed);
        let mut problem = Problem::new("not_rerun", why.to_string());
        problem.sqlstate = heard.sqlstate.lock().unwrap_or_else(PoisonError::into_inner).take();
        return Ok(Report { problem: Some(problem), ..Report::new(error.outcome()) });
    }
    ended.or_else(|error| match error.failure().map(|failure| failure.kind()) {
        Some(FailureKind::InvalidKey) => bail!("{error}"),
        Some(FailureKind::KeyMismatch) => {
            bail!("this key was already used for other SQL or parameters")
        }
        _ => Ok(Report::failed(&error, nodes)),
    })
}

impl Args {
    fn db(
        &self,
        nodes: &[Node],
        ddl: Option<&DdlCheck>,
        rerun: &RerunCheck,
        heard: Arc<Heard>,
    ) -> anyhow::Result<Db<Pool, Failed>> {
        let listener = move |event: Event<'_>| {
            database::note_retry(event);
            match event {
                Event::Retry { sqlstate, .. } => {
                    heard.retries.fetch_add(1, Relaxed);
                    *heard.sqlstate.lock().unwrap_or_else(PoisonError::into_inner) =
                        sqlstate.map(str::to_owned);
                }
                Event::UnknownOutcome { ticket: Some(ticket), .. } => {
                    heard.ticket.get_or_init(|| ticket.clone());
                }
                _ => {}
            }
        };
        let pools = nodes.iter().map(pool_without_reuse).map(|pool| match ddl {
            Some(check) => pool.post_create(check.engine_hook()),
            None => pool,
        });
        let pools = pools.map(|pool| pool.post_create(rerun.hook(self.database.engine)));
        let builder = self.database.builder(pools)?;
        Ok(builder.witness(self.witness).on_event(listener).build()?.with_error())
    }

    fn options<'a>(
        &self,
        db: &'a Db<Pool, Failed>,
        script: &Script,
    ) -> anyhow::Result<Options<'a, Pool, Failed>> {
        let mut call = db.with().name("exec");
        let levels = (self.isolation, script.modes.isolation);
        ensure!(
            !matches!(levels, (Some(flag), Some(begin)) if flag != begin),
            "--isolation and the isolation level of BEGIN disagree"
        );
        if let Some(level) = levels.0.or(levels.1) {
            call = call.isolation(level.into());
        }
        if script.modes.read_only == Some(true) {
            ensure!(self.key.is_none(), "a READ ONLY transaction cannot store its --key");
            call = call.read_only();
        }
        if let Some(deadline) = self.deadline {
            call = call.deadline(deadline);
        }
        if let Some(scope) = &self.key_scope {
            call = call.key_scope(scope);
        }
        if let Some(retention) = self.key_retention {
            Policy::builder().key_retention(retention).build().context("--key-retention")?;
            call = call.key_retention(retention);
        }
        if self.key.is_some() {
            call = call.fingerprint(script.canonical() + &self.params.canonical());
        }
        Ok(call)
    }
}

/// Each attempt gets a new session, because PREPARE and advisory locks outlive a rollback.
fn pool_without_reuse(node: &Node) -> PoolBuilder {
    let refuse = Hook::sync_fn(|_, _| Err(HookError::message("used once")));
    node.clone().on_notice(print_notice).pool().pre_recycle(refuse)
}

fn print_notice(notice: &DbError) {
    // The driver's ROLLBACK after a COMMIT that failed. The user's SQL cannot cause this.
    if notice.code().code() == "25P01" {
        return;
    }
    output::note(format_args!("{}: {}", notice.severity(), output::excerpt(notice.message())));
}
