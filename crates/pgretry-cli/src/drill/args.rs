//! The drill's flags.

use anyhow::{bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ValueEnum, value_parser};
use pgretry::Witness;

use super::kinds::{Kill, Loop};
use crate::connect::{self, Node};
use crate::input::PolicyArgs;

const DEFAULT_CRASHES: u32 = 2;
const POOLER_RESTARTS: usize = 3;

/// Make payments through faults, with the usual retry loops and with pgretry, and audit them
///
/// The drill starts a throwaway PostgreSQL, disturbs commits and crashes the server. Then it
/// compares what each loop reported with the rows in the table. It exits with 1 if pgretry was ever
/// wrong, and with 2 if it could not run to its end.
#[derive(clap::Args)]
#[command(
    allow_negative_numbers = true,
    after_help = "\
Examples:
  pgretry drill
  pgretry drill --payments 10000 --crashes 5 --witness xid
  pgretry drill --failover --only pgretry
  pgretry drill --url postgres://app@localhost/test"
)]
pub(crate) struct Args {
    /// How many payments each loop makes, up to 100,000,000
    #[arg(long, value_name = "COUNT", default_value = "2000")]
    #[arg(value_parser = value_parser!(u32).range(1..=100_000_000))]
    pub(super) payments: u32,

    /// How many payments run at once, up to 100
    #[arg(long, value_name = "COUNT", default_value = "16")]
    #[arg(value_parser = value_parser!(u32).range(1..=100))]
    pub(super) callers: u32,

    /// The share of commits that meet a network fault, from 0 to 0.5
    #[arg(long, value_name = "SHARE", default_value = "0.05", value_parser = share)]
    pub(super) disturb: f64,

    /// How often the server is killed [default: 2, or 0 with --failover, --pgbouncer or --url]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(..=10_000))]
    crashes: Option<u32>,

    /// Kill the primary for good, and promote its synchronous standby
    #[arg(long, conflicts_with = "url")]
    pub(super) failover: bool,

    /// Pay through PgBouncer, and kill and restart it three times
    #[arg(long, conflicts_with = "url")]
    pub(super) pgbouncer: bool,

    /// How pgretry settles a commit in doubt
    #[arg(long, default_value = "ledger", value_parser = witness())]
    pub(super) witness: Witness,

    /// Run only these loops
    #[arg(long, value_name = "LOOP", value_delimiter = ',')]
    only: Vec<Loop>,

    /// Picks the accounts, and the commits to disturb in order of arrival
    #[arg(long, default_value = "1")]
    pub(super) seed: u64,

    /// Use this server, without TLS: work in a new schema, drop it afterwards, and crash nothing.
    /// DATABASE_URL is not read
    #[arg(long)]
    url: Option<String>,

    #[command(flatten)]
    pub(super) policy: PolicyArgs,
}

impl Args {
    pub(super) fn loops(&self) -> impl DoubleEndedIterator<Item = Loop> {
        let all = Loop::value_variants().iter().copied();
        all.filter(|kind| self.only.is_empty() || self.only.contains(kind))
    }

    pub(super) fn crashes(&self) -> u32 {
        let has_other_aim = self.failover || self.pgbouncer || self.url.is_some();
        self.crashes.unwrap_or(if has_other_aim { 0 } else { DEFAULT_CRASHES })
    }

    pub(super) fn pooler_restarts(&self) -> usize {
        if self.pgbouncer { POOLER_RESTARTS } else { 0 }
    }

    /// What each loop has to survive, in order.
    pub(super) fn kills(&self) -> anyhow::Result<Vec<Kill>> {
        ensure!(
            self.url.is_none() || self.crashes() == 0,
            "the drill never crashes a server given by --url; leave out --crashes"
        );
        let mut kills = vec![Kill::Server; self.crashes() as usize];
        kills.extend(vec![Kill::Pooler; self.pooler_restarts()]);
        kills.extend(self.failover.then_some(Kill::Primary));
        ensure!(
            kills.len() < self.payments as usize,
            "--payments must be at least {}, so that every kill falls between two payments",
            kills.len() + 1
        );
        Ok(kills)
    }

    /// The user's own server, if `--url` names one.
    pub(super) fn server(&self) -> anyhow::Result<Option<Node>> {
        let Some(url) = &self.url else { return Ok(None) };
        // An unset shell variable must not aim the drill at whatever PGHOST names.
        ensure!(!url.trim().is_empty(), "--url is empty; leave it out to use a throwaway server");
        let [node] = &connect::nodes(url)?[..] else { bail!("--url must name only one host") };
        ensure!(
            !node.requires_tls(),
            "the drill's relay speaks no TLS, and this sslmode requires it"
        );
        Ok(Some(node.clone()))
    }
}

fn witness() -> impl TypedValueParser<Value = Witness> {
    const ALL: [Witness; 3] = [Witness::Ledger, Witness::Xid, Witness::None];
    PossibleValuesParser::new(ALL.map(Witness::as_str))
        .map(|name| ALL.into_iter().find(|witness| witness.as_str() == name).unwrap_or_default())
}

/// The witness's own commits are disturbed too, so near 1 no payment would ever be settled.
fn share(text: &str) -> Result<f64, &'static str> {
    let share = text.parse().ok().filter(|share| (0.0..=0.5).contains(share));
    share.map(f64::abs).ok_or("expected a number from 0 to 0.5, such as 0.05 for 5%")
}
