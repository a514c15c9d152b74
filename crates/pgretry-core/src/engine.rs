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
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
