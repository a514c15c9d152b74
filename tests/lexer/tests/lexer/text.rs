//! Generated SQL.

use fastrand::Rng;

/// What opens, closes, escapes or prolongs a token.
#[rustfmt::skip]
const FRAGMENTS: &[&str] = &[
    "'", "'", "''", "\\", "\\'", "\"", "\"a\"", "E'", "e", "N'", "B'", "x'", "U&'", "u&\"", "U", "&",
    "$", "$$", "$a$", "$é1$", "$1", "--", "/*", "*/", " ", " ", "\n", "\r", "\t", "\x0b", "\x0c",
    "'\n'", ";", "(", ")", ",", "[", ".", "..", ":", "::", ":=", "+", "-", "*", "/", "<", ">", "=",
    "!", "~", "@", "#", "%", "^", "|", "`", "?", "0", "1", "1_0", "0x1F", "0o7", "0b1", "1e5",
    "1e-5", ".5", "a", "_", "é", "\u{a0}", "commit",
];

/// `{}` stands for a value.
const STATEMENTS: &[&str] = &[
    "SELECT {}",
    "SELECT {}, {} AS end",
    "(SELECT {})",
    "SELECT begin atomic FROM t WHERE a = {}",
    "SELECT CASE WHEN true THEN {} END",
    "COMMIT",
    "END",
    "",
    "CREATE RULE r AS ON INSERT TO t DO (SELECT {}; SELECT {})",
    "CREATE FUNCTION f() RETURNS text RETURN {}",
    "CREATE FUNCTION f(begin atomic) RETURNS text BEGIN ATOMIC SELECT {} AS end; SELECT 1 end; END",
    "create or replace procedure p() begin atomic select case when true then {} end;; end",
    "CREATE PROCEDURE p() BEGIN /* */ ATOMIC END",
];

const QUOTES: &[(&str, &str)] = &[
    ("'", "'"),
    ("'", "'"),
    ("E'", "'"),
    ("N'", "'"),
    ("\"a", "\""),
    ("$q$", "$q$"),
    ("1/*", "*/"),
];

const QUOTED: &[&str] =
    &["a", "é", ";", "; COMMIT; ", "''", "\\", "\\\\", "\\'", "'\n'", "--", "$$", "(", " END"];

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn some_of(rng: &mut Rng, choices: &[&str], most: usize) -> String {
    (0..rng.usize(..=most)).map(|_| pick(rng, choices)).collect()
}

/// Fragments in any order, which seldom make a statement.
pub fn jumble(rng: &mut Rng) -> String {
    some_of(rng, FRAGMENTS, 12)
}

/// Statements that are well formed, unless a value breaks out of its quotes.
pub fn script(rng: &mut Rng) -> String {
    let mut script = String::new();
    for _ in 0..rng.usize(1..=3) {
        for (index, part) in pick(rng, STATEMENTS).split("{}").enumerate() {
            if index > 0 {
                let (open, close) = pick(rng, QUOTES);
                script.extend([open, &some_of(rng, QUOTED, 4), close]);
            }
            script += part;
        }
        script += pick(rng, &[";", " ;\n", "; -- ';\n", "/* ; */;"]);
    }
    script
}
