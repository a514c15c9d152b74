//! The flags that pick some of the library's cases.

use clap::ValueEnum;

use super::load::Load;

#[derive(clap::Args, Default, PartialEq)]
#[command(
    next_help_heading = "Cases of `library`, `counts` and `instructions` (lists take commas)"
)]
#[group(id = "library_filter")]
pub struct Filter {
    #[arg(long, value_delimiter = ',')]
    load: Vec<Load>,
    #[arg(long, value_delimiter = ',')]
    driver: Vec<DriverName>,
    #[arg(long, value_delimiter = ',')]
    link: Vec<Link>,
    /// How many calls run at once [default: 1 and 16 on loopback, 16 when distant]
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..))]
    callers: Vec<u16>,
    /// Who runs a transaction beside the bare driver [default: again, idempotent, ledger, keyed]
    #[arg(long, value_delimiter = ',')]
    with: Vec<Way>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum DriverName {
    Sqlx,
    TokioPostgres,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Link {
    Loopback,
    /// The server is 1 ms away
    Distant,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Way {
    /// The bare driver a second time, which shows the noise
    Again,
    Idempotent,
    Ledger,
    Keyed,
    Xid,
    NoWitness,
    /// Idempotent, and taking turns
    Turns,
    /// A row inserted in the transaction and deleted after it, without pgretry
    ByHand,
    /// The crate backon, on sqlx
    Backon,
    /// The Aurora DSQL connector, on sqlx
    #[cfg(feature = "dsql")]
    Dsql,
}

fn given_or<T: Clone>(given: &[T], usual: &[T]) -> Vec<T> {
    if given.is_empty() { usual } else { given }.to_vec()
}

impl Filter {
    pub fn loads(&self) -> Vec<Load> {
        given_or(&self.load, Load::value_variants())
    }

    pub fn drivers(&self) -> Vec<DriverName> {
        given_or(&self.driver, DriverName::value_variants())
    }

    pub fn links(&self) -> Vec<Link> {
        given_or(&self.link, Link::value_variants())
    }

    pub fn callers(&self, link: Link) -> Vec<u16> {
        given_or(&self.callers, if link == Link::Loopback { &[1, 16] } else { &[16] })
    }

    pub fn ways(&self) -> Vec<Way> {
        self.ways_or(&[Way::Again, Way::Idempotent, Way::Ledger, Way::Keyed])
    }

    pub fn ways_or(&self, usual: &[Way]) -> Vec<Way> {
        given_or(&self.with, usual)
    }
}

impl DriverName {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sqlx => "sqlx",
            Self::TokioPostgres => "tokio-postgres",
        }
    }
}
