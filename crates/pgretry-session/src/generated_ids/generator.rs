//! What a column's default draws its values from.

use pgretry_sql::{Kind, Lexer, Strings};

/// A source of values of which any would have done as well as another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Generator {
    Sequence,
    Uuid,
    Time,
}

const UUIDS: &[&str] = &[
    "gen_random_uuid",
    "uuid_generate_v1",
    "uuid_generate_v1mc",
    "uuid_generate_v4",
    "uuidv4",
    "uuidv7",
];

const TIMES: &[&str] = &[
    "now",
    "CURRENT_TIMESTAMP",
    "LOCALTIMESTAMP",
    "CURRENT_DATE",
    "clock_timestamp",
    "statement_timestamp",
    "transaction_timestamp",
];

/// The words of casts and of a change of time zone.
const CONVERSIONS: &[&str] = &[
    "regclass",
    "integer",
    "bigint",
    "text",
    "character",
    "varying",
    "date",
    "timestamp",
    "with",
    "without",
    "AT",
    "time",
    "zone",
    "timezone",
];

impl Generator {
    /// Reads a default as the catalog prints it. It must be one call, and at most conversions besides.
    pub(super) fn of(default: &[u8]) -> Option<Self> {
        let mut tokens =
            Lexer::new(default, Strings::Standard).filter(|t| !t.is_blank()).peekable();
        let mut found = None;
        while let Some(token) = tokens.next() {
            let is_schema = tokens.peek().is_some_and(|next| next.is("."));
            let generator = match token.kind {
                Kind::String | Kind::Number | Kind::Punctuation => continue,
                _ if is_schema || token.is_any(CONVERSIONS) => continue,
                _ if token.is("nextval") => Self::Sequence,
                _ if token.is_any(UUIDS) => Self::Uuid,
                _ if token.is_any(TIMES) => Self::Time,
                _ => return None,
            };
            if found.replace(generator).is_some() {
                return None;
            }
        }
        found
    }
}
