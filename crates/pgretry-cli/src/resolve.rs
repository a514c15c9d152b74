//! `pgretry resolve`

use std::collections::HashSet;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::pin::pin;
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow, ensure};
use futures_util::{StreamExt, stream};
use pgretry::{Outcome, Settlement, Ticket, WhyUnknown};
use pgretry_core::settling::{MAX_TICKETS, QUESTIONS_AT_ONCE};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::connect::{self, Node};
use crate::database::DatabaseArgs;
use crate::exit::Exit;
use crate::input::{self, MIB};
use crate::output::{self, Format};
use crate::problem::{Problem, print_outcome, style};

const MAX_INPUT: usize = 4 * MIB;
/// What one ticket's first turn may take. A transaction that is still running must not use up the
/// time in which the other tickets can be settled.
const FIRST_TURN: Duration = Duration::from_secs(3);
const ONLY_TICKETS: &str =
    "Give only whole tickets. From a log or a table, `grep -o 'pgr1[.a-z0-9-]*'` picks them out.";
/// The last second that RFC 3339 can write.
const LAST_SECOND: Duration = Duration::from_secs(253_402_300_799);

/// Settle unknown outcomes from their tickets
///
/// Ask the database that the work ran on, and ask soon: a ledger can prove for 10 minutes that work
/// did not commit. After "not committed" the work can no longer commit, so it is safe to run again.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  pgretry resolve --url postgres://app@db/shop \"$ticket\"
  grep -o 'pgr1[.a-z0-9-]*' app.log | pgretry resolve --url postgres://app@db/shop -f -

Exit codes: 0 committed, 1 not committed, 2 wrong usage, 3 unknown or no answer.
With several tickets, the highest of their codes.")]
pub(crate) struct Args {
    /// The tickets that `exec` printed, or that the library or the proxy returned or logged
    #[arg(value_name = "TICKET", conflicts_with = "file")]
    tickets: Vec<Ticket>,

    /// A file with a ticket on each line; with - or with no ticket, standard input is read
    #[arg(short, long)]
    file: Option<PathBuf>,

    /// Give up after this long, if that is sooner than the policy's resolution_timeout
    #[arg(long, value_name = "DURATION", value_parser = input::duration)]
    pub(crate) deadline: Option<Duration>,

    #[command(flatten)]
    database: DatabaseArgs,
}

impl Args {
    /// Each once, in the order given.
    fn tickets(&self) -> anyhow::Result<Vec<Ticket>> {
        let mut tickets = match self.file.as_deref().filter(|path| path.as_os_str() != "-") {
            _ if !self.tickets.is_empty() => self.tickets.clone(),
            Some(path) => {
                parse(&input::text_file(path, MAX_INPUT)?).context(path.display().to_string())?
            }
            None => {
                let waits_for_keys = self.file.is_none() && io::stdin().is_terminal();
                ensure!(!waits_for_keys, "give tickets as arguments, with -f or on standard input");
                let text = input::text(io::stdin(), MAX_INPUT);
                text.and_then(|text| parse(&text)).context("standard input")?
            }
        };
        let mut seen = HashSet::new();
        tickets.retain(|ticket| seen.insert(ticket.clone()));
        ensure!(tickets.len() <= MAX_TICKETS, "more than the limit of {MAX_TICKETS} tickets");
        Ok(tickets)
    }
}

/// Also takes a list in JSON, or a column that a spreadsheet has saved. `#` starts a comment.
///
/// Any other word is refused, since it may be what is left of a ticket.
fn parse(text: &str) -> anyhow::Result<Vec<Ticket>> {
    let separates = |c: char| c.is_whitespace() || ",;\"'[]\u{feff}".contains(c);
    let is_heading =
        |word: &str| ["ticket", "tickets"].iter().any(|h| h.eq_ignore_ascii_case(word));
    let mut tickets = Vec::new();
    for (index, line) in text.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
        let words = line.split(separates).filter(|word| !word.is_empty());
        for word in words.take_while(|word| !word.starts_with('#')) {
            if !(tickets.is_empty() && is_heading(word)) {
                let explain = |why| anyhow!("line {}: {why}\n{ONLY_TICKETS}", index + 1);
                tickets.push(word.parse().map_err(explain)?);
            }
        }
    }
    // An exit code of 0 would say that something has committed.
    ensure!(!tickets.is_empty(), "there is no ticket");
    Ok(tickets)
}

pub(crate) async fn run(args: &Args, format: Format) -> anyhow::Result<Exit> {
    let (db, nodes) = args.database.db()?;
    let tickets = args.tickets()?;
    let policy = args.database.policy.load()?;
    let limit = args.deadline.unwrap_or(Duration::MAX).min(policy.limits().resolution_timeout);
    let ask = |ticket, limit| db.with().deadline(limit).inquire(ticket);
    if let [ticket] = &args.tickets[..] {
        let settlement = match args.deadline {
            Some(after) => ask(ticket, after).await,
            None => db.inquire(ticket).await,
        };
        let answer = Answer::new(ticket, &settlement, &nodes);
        if let Some(problem) = &answer.problem {
            problem.note();
        }
        print_outcome(answer.outcome, answer.remark().as_deref(), &answer.to_json(), format);
        return Ok(answer.outcome.into());
    }

    // The policy's limit is on a wait without progress, since a long list takes time by itself.
    let started = Instant::now();
    let latest_answer = std::cell::Cell::new(started);
    let time_left = || {
        let by_deadline = args.deadline.unwrap_or(Duration::MAX).saturating_sub(started.elapsed());
        by_deadline.min(limit.saturating_sub(latest_answer.get().elapsed()))
    };
    let mut settlements: Vec<Option<Settlement>> = vec![None; tickets.len()];
    for turn in [FIRST_TURN, Duration::MAX] {
        let is_open = |index: &usize| {
            settlements[*index]
                .as_ref()
                .is_none_or(|so_far| may_pass(so_far) && !time_left().is_zero())
        };
        let open: Vec<_> = (0..tickets.len()).filter(is_open).collect();
        let asking = stream::iter(open).map(async |index| {
            let settlement = ask(&tickets[index], turn.min(time_left())).await;
            (index, settlement)
        });
        let mut asking = pin!(asking.buffer_unordered(QUESTIONS_AT_ONCE));
        while let Some((index, settlement)) = asking.next().await {
            if !may_pass(&settlement) {
                latest_answer.set(Instant::now());
            }
            // One that had no time left says less than its first turn did.
            if settlement.why_unknown() != Some(WhyUnknown::Unreachable) {
                settlements[index] = None;
            }
            settlements[index].get_or_insert(settlement);
        }
    }
    let answers = tickets.iter().zip(settlements.iter().flatten());
    let answers: Vec<_> = answers.map(|(ticket, s)| Answer::new(ticket, s, &nodes)).collect();
    Ok(print_all(&answers, format).into())
}

fn may_pass(settlement: &Settlement) -> bool {
    settlement.why_unknown().is_some_and(WhyUnknown::may_pass)
}

/// Gives the outcome that the exit code stands for.
fn print_all(answers: &[Answer<'_>], format: Format) -> Outcome {
    if let Some(problem) = answers.iter().find_map(|answer| answer.problem.as_ref()) {
        problem.note();
    }
    let count = |outcome| answers.iter().filter(|answer| answer.outcome == outcome).count();
    let [committed, not_committed, unknown] =
        [Outcome::Committed, Outcome::NotCommitted, Outcome::Unknown].map(count);
    let summary =
        format!("committed {committed}, not committed {not_committed}, unknown {unknown}");
    match format {
        Format::Text => {
            for answer in answers {
                let remark =
                    answer.remark().map(|remark| format!(": {remark}")).unwrap_or_default();
                let label = format!("{:<15}", answer.outcome);
                output::labelled(
                    style(answer.outcome),
                    label,
                    format!("{}{remark}", answer.ticket),
                );
            }
            output::note(&summary);
        }
        Format::Json => output::json(&json!({
            "committed": committed,
            "not_committed": not_committed,
            "unknown": unknown,
            "tickets": answers.iter().map(Answer::to_json).collect::<Vec<_>>(),
        })),
    }
    output::if_lost(summary);
    match (unknown, not_committed) {
        (0, 0) => Outcome::Committed,
        (0, _) => Outcome::NotCommitted,
        _ => Outcome::Unknown,
    }
}

struct Answer<'a> {
    ticket: &'a Ticket,
    outcome: Outcome,
    why: Option<WhyUnknown>,
    problem: Option<Problem>,
}

impl<'a> Answer<'a> {
    fn new(ticket: &'a Ticket, settlement: &Settlement, nodes: &[Node]) -> Self {
        let problem = settlement.failure().map(|failure| connect::problem(failure, nodes));
        Self { ticket, outcome: settlement.outcome(), why: settlement.why_unknown(), problem }
    }

    fn expires(&self) -> Option<String> {
        let at = self.ticket.expires()?.min(SystemTime::UNIX_EPOCH + LAST_SECOND);
        Some(humantime::format_rfc3339_seconds(at).to_string())
    }

    fn remark(&self) -> Option<String> {
        let expiry = self.expires().map(|at| format!(" (expiry: {at})"));
        Some(format!("{}{}", self.why?, expiry.unwrap_or_default()))
    }

    fn to_json(&self) -> Value {
        json!({
            "ticket": self.ticket,
            "outcome": self.outcome.as_str(),
            "reason": self.why.map(WhyUnknown::as_str),
            "expires": self.expires(),
            "error": self.problem,
        })
    }
}
