//! The flags that name the proxy's binary, and pick some of its cases.

use std::path::PathBuf;

use clap::{ValueEnum, value_parser};

#[derive(clap::Args)]
#[command(
    next_help_heading = "Cases of `proxy`, `valgrind`, `instructions` and `scale` (lists take commas)"
)]
#[group(id = "proxy_filter")]
pub struct Filter {
    /// The `pgretry` binary, which should be a release build
    #[arg(
        long,
        value_name = "FILE",
        env = "PGRETRY_BINARY",
        default_value = "target/release/pgretry"
    )]
    pub binary: PathBuf,
    #[arg(long, value_delimiter = ',')]
    case: Vec<Case>,
    /// The routes that run beside each case's baseline
    #[arg(long, value_delimiter = ',')]
    through: Vec<Kind>,
    /// pgbench's query modes. The first is for the tables that have only one
    #[arg(long, value_delimiter = ',', value_parser = PROTOCOLS)]
    protocol: Vec<String>,
    /// pgbench's scale: a branch and 100,000 accounts for each
    #[arg(long, default_value_t = BRANCHES, value_parser = value_parser!(u16).range(1..))]
    pub branches: u16,
}

pub const PROTOCOLS: [&str; 3] = ["prepared", "extended", "simple"];
const BRANCHES: u16 = 16;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Case {
    /// Select-only, 16 clients
    Select,
    /// One INSERT in a transaction, 16 clients
    Insert,
    /// TPC-B, 16 clients
    Tpcb,
    /// One INSERT, and TPC-B, 4 clients, with the server 1 ms away
    Distant,
    /// The time added to one client's transactions
    Latency,
    /// For `scale`: idle clients
    Clients,
    /// For `scale`: long transactions
    Statements,
    /// For `scale`: large results
    Results,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Kind {
    /// The baseline a second time, which shows the noise
    Again,
    Direct,
    Pgbouncer,
    Pgpool,
    Pgretry,
}

impl Filter {
    pub fn has(&self, case: Case) -> bool {
        self.case.is_empty() || self.case.contains(&case)
    }

    pub fn goes_through(&self, kind: Kind) -> bool {
        self.through.is_empty() || self.through.contains(&kind)
    }

    pub fn speaks(&self, protocol: &str) -> bool {
        self.protocol.is_empty() || self.protocol.iter().any(|given| given == protocol)
    }

    pub fn main_protocol(&self) -> &str {
        self.protocol.first().map_or(PROTOCOLS[0], String::as_str)
    }

    pub fn is_default(&self) -> bool {
        let has_all = self.case.is_empty() && self.through.is_empty();
        has_all && self.protocol.is_empty() && self.branches == BRANCHES
    }
}
