//! The SQL that every contender runs.

pub const HISTORY: &str = "CREATE TABLE history (account int, delta int, at timestamptz)";
pub const TABLES: &str = "
    CREATE TABLE branch (id int PRIMARY KEY, balance int, filler char(88));
    CREATE TABLE teller (id int PRIMARY KEY, balance int, filler char(84));
    CREATE TABLE account (id int PRIMARY KEY, balance int, filler char(84));
    CREATE TABLE marker (id bigint PRIMARY KEY);
    INSERT INTO branch SELECT id, 0, '' FROM generate_series(0, 15) id;
    INSERT INTO teller SELECT id, 0, '' FROM generate_series(0, 159) id;
    INSERT INTO account SELECT id, 0, '' FROM generate_series(0, 159999) id;
    ANALYZE account";
pub const MARK: &str = "INSERT INTO marker VALUES ($1)";
pub const UNMARK: &str = "DELETE FROM marker WHERE id = $1";

const INSERT: &str = "INSERT INTO history VALUES ($1, $2, now())";
const SELECT: &str = "SELECT balance + $2 FROM account WHERE id = $1";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Load {
    /// One SELECT, in autocommit.
    Read,
    /// One INSERT, in autocommit.
    Statement,
    /// One INSERT, in a transaction.
    Insert,
    /// pgbench's five statements, in a transaction.
    #[value(name = "tpcb")]
    TpcB,
}

impl Load {
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "SELECT",
            Self::Statement => "Autocommit",
            Self::Insert => "INSERT",
            Self::TpcB => "TPC-B",
        }
    }

    pub fn is_autocommit(self) -> bool {
        matches!(self, Self::Read | Self::Statement)
    }

    /// Each takes the two parameters of [`params`].
    pub fn statements(self) -> &'static [&'static str] {
        match self {
            Self::Read => &[SELECT],
            Self::Statement | Self::Insert => &[INSERT],
            Self::TpcB => &[
                "UPDATE account SET balance = balance + $2 WHERE id = $1",
                SELECT,
                "UPDATE teller SET balance = balance + $2 WHERE id = $1 % 160",
                "UPDATE branch SET balance = balance + $2 WHERE id = $1 / 10000",
                INSERT,
            ],
        }
    }
}

/// An account and an amount.
pub fn params() -> (i32, i32) {
    (fastrand::i32(0..160_000), fastrand::i32(-5000..=5000))
}
