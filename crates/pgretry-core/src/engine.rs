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
    /// PostgreSQL with the Citus extension.
    Citus,
}

impl Engine {
    /// Every engine that this release knows.
    #[doc(hidden)]
    pub const ALL: [Self; 5] =
        [Self::Postgres, Self::Yugabyte, Self::Cockroach, Self::Pgd, Self::Citus];

    /// An expression for the extension that [`recognise`](Self::recognise) takes. It is NULL if the
    /// database has none of them.
    #[doc(hidden)]
    pub const EXTENSION_SQL: &str = "(SELECT pg_catalog.min(extname::pg_catalog.text) \
        FROM pg_catalog.pg_extension WHERE extname OPERATOR(pg_catalog.=) 'bdr' \
        OR extname OPERATOR(pg_catalog.=) 'citus')";

    /// The name used in logs and JSON: `postgresql`, `yugabytedb`, `cockroachdb`, `pgd` or `citus`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Postgres => "postgresql",
            Self::Yugabyte => "yugabytedb",
            Self::Cockroach => "cockroachdb",
            Self::Pgd => "pgd",
            Self::Citus => "citus",
        }
    }

    /// From `version()`, and the value of [`EXTENSION_SQL`](Self::EXTENSION_SQL).
    #[doc(hidden)]
    pub fn recognise(version: &str, extension: Option<&str>) -> Self {
        if version.contains("-YB-") {
            Self::Yugabyte
        } else if version.contains("CockroachDB") {
            Self::Cockroach
        } else if extension == Some("bdr") {
            Self::Pgd
        } else if extension == Some("citus") {
            Self::Citus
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
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
