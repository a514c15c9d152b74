use std::fmt;

/// The kind of server behind a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Engine {
    /// PostgreSQL, and services that run it.
    #[default]
    Postgres,
    /// YugabyteDB's YSQL.
    Yugabyte,
    /// CockroachDB.
    Cockroach,
    /// EDB Postgres Distributed.
    Pgd,
}

impl Engine {
    /// The name used in logs and JSON: `postgresql`, `yugabytedb`, `cockroachdb` or `pgd`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Postgres => "postgresql",
            Self::Yugabyte => "yugabytedb",
            Self::Cockroach => "cockroachdb",
            Self::Pgd => "pgd",
        }
    }

    /// From `version()`, and whether the database has the `bdr` extension.
    #[doc(hidden)]
    pub fn recognise(version: &str, has_bdr: bool) -> Self {
        if version.contains("-YB-") {
            Self::Yugabyte
        } else if version.contains("CockroachDB") {
            Self::Cockroach
        } else if has_bdr {
            Self::Pgd
        } else {
            Self::Postgres
        }
    }

    /// The engine by which to judge errors. An unknown one counts as PGD, since no engine leaves
    /// more in doubt.
    #[doc(hidden)]
    pub fn or_most_doubtful(known: Option<Self>) -> Self {
        known.unwrap_or(Self::Pgd)
    }

    /// Whether it spreads a table over its nodes, with storage and transactions of its own.
    #[doc(hidden)]
    pub fn is_distributed(self) -> bool {
        matches!(self, Self::Yugabyte | Self::Cockroach)
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
