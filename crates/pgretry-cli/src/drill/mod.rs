//! `pgretry drill`

mod args;
mod audit;
mod bank;
mod kills;
mod loops;
mod queue;
mod report;
mod round;
mod stage;

use anyhow::{anyhow, bail};
use pgretry::Policy;

pub(crate) use args::Args;
use bank::Bank;
use kills::Kill;
use report::{Report, Row};
use stage::Stage;

use crate::Exit;
use crate::connect::Node;
use crate::output::Format;
use crate::signals::Interrupts;

const INTERRUPTED: &str = "the drill was interrupted";

/// What is the same for every loop.
struct Drill<'a> {
    args: &'a Args,
    policy: Policy,
    kills: Vec<Kill>,
    server: Option<Node>,
}

pub(crate) async fn run(args: &Args, format: Format) -> anyhow::Result<Exit> {
    let drill =
        Drill { args, policy: args.policy.load()?, kills: args.kills()?, server: args.server()? };
    let mut interrupts = Interrupts::catch()?;
    let mut rows = Vec::new();
    // pgretry goes first, so that a witness which cannot work here is reported at once.
    for kind in args.loops().rev() {
        rows.insert(0, drill.run_loop(kind, &mut interrupts).await?);
    }
    let report = Report::new(args, rows);
    report.print(format);
    Ok(if report.pgretry_was_wrong() { Exit::Failure } else { Exit::Success })
}

impl Drill<'_> {
    /// Each loop gets new servers, or a new schema, so that none inherits another's damage.
    async fn run_loop(
        &self,
        kind: loops::Loop,
        interrupts: &mut Interrupts,
    ) -> anyhow::Result<Row> {
        let bar = report::progress_bar(kind, self.args.payments);
        let mut stage = tokio::select! {
            stage = Stage::start(self.args, self.server.as_ref()) => stage?,
            () = interrupts.next() => bail!(INTERRUPTED),
        };
        let bank = Bank::new(self.args);
        let row = tokio::select! {
            row = round::play(self, kind, &mut stage, &bank, bar) => row,
            () = interrupts.next() => Err(anyhow!(INTERRUPTED)),
        };
        let cleared = tokio::select! {
            cleared = stage.clear(&bank) => cleared,
            () = interrupts.next() => Err(anyhow!(INTERRUPTED)),
        };
        let Err(error) = cleared else { return row };
        let earlier = row.err().map(|error| format!("{error:#}; ")).unwrap_or_default();
        Err(error.context(format!("{earlier}the schema {} may be left behind", bank.schema())))
    }
}
