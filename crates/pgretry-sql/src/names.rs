//! The names in a text, through which it can run code that it does not show.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

use super::lexer::{Lexer, Strings};
use super::routines::{MAX_NAME_LEN, MAX_QUOTE_DEPTH, unquoted};
use super::token::{Kind, Token};

/// A name in any schema, letter case and encoding. Two names that share an id count as one, which
/// can only make a text seem to reach more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NameId(u64);

/// A map whose keys are hashes already.
pub type NameMap<T> = HashMap<NameId, T, BuildHasherDefault<NameHasher>>;

/// Passes a [`NameId`] through.
#[derive(Debug, Default)]
pub struct NameHasher(u64);

impl Hasher for NameHasher {
    fn finish(&self) -> u64 {
        self.0
    }

    fn write(&mut self, _: &[u8]) {}

    fn write_u64(&mut self, id: u64) {
        self.0 = id;
    }
}

impl NameId {
    /// Of a name as the catalog has it, or as it stands in SQL. It is FNV-1a of the ASCII part.
    pub fn of(name: &[u8]) -> Self {
        let kept = name.iter().filter(|byte| **byte != b'"').take(MAX_NAME_LEN);
        let hash =
            kept.filter(|byte| byte.is_ascii()).fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
                (hash ^ u64::from(byte.to_ascii_lowercase())).wrapping_mul(0x0100_0000_01b3)
            });
        Self(hash)
    }
}

bitflags::bitflags! {
    /// How a name is used, beyond being read.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Usage: u8 {
        /// A parenthesis follows it.
        const CALLED = 1;
        /// It follows a word that writes, in the same statement.
        const WRITTEN = 1 << 1;
    }
}

/// What a text does as a whole.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mentions {
    /// It has a word that writes.
    pub writes: bool,
    /// It runs SQL that it builds, or has a name that cannot be read. So it can reach anything.
    pub is_opaque: bool,
}

const WRITING: [&str; 7] = ["INSERT", "UPDATE", "DELETE", "MERGE", "TRUNCATE", "COPY", "REFRESH"];

/// Calls `visit` with each word, quoted name and operator of a client's SQL.
pub fn names_in_sql(
    sql: &[u8],
    strings: Strings,
    visit: &mut impl FnMut(&[u8], Usage),
) -> Mentions {
    scan(sql, strings, None, visit)
}

/// The same for a routine's source, whose strings may hold SQL too.
pub(super) fn names_in_source(source: &[u8], visit: &mut impl FnMut(&[u8], Usage)) -> Mentions {
    scan(source, Strings::Standard, Some(MAX_QUOTE_DEPTH), visit)
}

/// `depth` is how far to look into the strings of a routine's source.
fn scan(
    text: &[u8],
    strings: Strings,
    depth: Option<usize>,
    visit: &mut impl FnMut(&[u8], Usage),
) -> Mentions {
    let mut mentions = Mentions::default();
    let mut usage = Usage::empty();
    let mut is_do = false;
    let mut previous = None::<Token<'_>>;
    let mut tokens = Lexer::new(text, strings).filter(|token| !token.is_blank()).peekable();
    while let Some(token) = tokens.next() {
        match token.kind {
            Kind::Word | Kind::QuotedName | Kind::Operator => {
                let is_called = tokens.peek().is_some_and(|next| next.text == b"(");
                // Drivers make up such names without end, and none of them reaches anything.
                if !previous
                    .is_some_and(|p| p.is_any(&["SAVEPOINT", "DEALLOCATE", "DECLARE", "CLOSE"]))
                    || is_called
                    || depth.is_some()
                {
                    visit(token.text, if is_called { usage | Usage::CALLED } else { usage });
                }
                if token.is_any(&WRITING) && !previous.is_some_and(|p| p.is_any(&["FOR", "KEY"])) {
                    usage = Usage::WRITTEN;
                    mentions.writes = true;
                }
                is_do |= token.is("DO") && previous.is_none_or(|p| p.is(";"));
                mentions.is_opaque |= (depth.is_some() && token.is("EXECUTE"))
                    || (token.kind == Kind::QuotedName && token.text.first() != Some(&b'"'))
                    || (is_called && token.is_any(&["query_to_xml", "ts_stat"]));
            }
            Kind::Punctuation if token.text == b";" => {
                usage = Usage::empty();
                is_do = false;
            }
            _ => {
                let left = depth.or(is_do.then_some(MAX_QUOTE_DEPTH + 1));
                if let (Some(left @ 1..), Some(inner)) = (left, unquoted(&token)) {
                    let inside = scan(inner, Strings::Standard, Some(left - 1), visit);
                    // In a source, a string counts as SQL only if EXECUTE runs it.
                    mentions.writes |= is_do && inside.writes;
                    mentions.is_opaque |= is_do && inside.is_opaque;
                }
            }
        }
        previous = Some(token);
    }
    mentions
}
