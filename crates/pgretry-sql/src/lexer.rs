//! Cuts text into tokens where PostgreSQL does.

use super::bytes::{is_newline, is_space, run_end, starts_word};
use super::number;
use super::quoted::{self, Escapes};
use super::token::{Kind, Token};

/// The session's `standard_conforming_strings`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Strings {
    /// On: a backslash in `'text'` is an ordinary character.
    #[default]
    Standard,
    /// Off: it escapes the next character, as in `E'text'`.
    Escaped,
}

/// The tokens of a text. Together they are the whole text, whatever it holds.
#[derive(Clone, Debug)]
pub struct Lexer<'a> {
    sql: &'a [u8],
    at: usize,
    strings: Strings,
    /// Each byte before this offset is a `+` or `-` of its own. Without it, a long run of signs
    /// would be scanned again for each one.
    signs_end: usize,
    /// Where the last string goes on, and with which escapes.
    continuation: Option<(usize, Escapes)>,
}

impl<'a> Lexer<'a> {
    /// Starts at the first byte.
    pub fn new(sql: &'a [u8], strings: Strings) -> Self {
        Self { sql, at: 0, strings, signs_end: 0, continuation: None }
    }

    pub(super) fn set_strings(&mut self, strings: Strings) {
        self.strings = strings;
    }

    /// The kind and length of the token that `rest` starts with. It has no length if it never ends.
    fn measure(&mut self, rest: &[u8]) -> Option<(Kind, Option<usize>)> {
        if let Some((_, escapes)) = self.continuation.take_if(|(at, _)| *at == self.at) {
            return Some(self.string(Kind::Continuation, 1, escapes));
        }
        let plain = match self.strings {
            Strings::Standard => Escapes::Doubling,
            Strings::Escaped => Escapes::Backslash,
        };
        let run = |kind, belongs: fn(u8) -> bool| (kind, Some(run_end(rest, 1, belongs)));
        Some(match *rest {
            [] => return None,
            _ if self.at < self.signs_end => (Kind::Operator, Some(1)),
            [b'-', b'-', ..] => run(Kind::Comment, |byte| !is_newline(byte)),
            [b'/', b'*', ..] => (Kind::Comment, quoted::comment_end(rest)),
            [b'\'', ..] => self.string(Kind::String, 1, plain),
            [b'n' | b'N', b'\'', ..] => self.string(Kind::String, 2, plain),
            [b'e' | b'E', b'\'', ..] => self.string(Kind::String, 2, Escapes::Backslash),
            [b'b' | b'B' | b'x' | b'X', b'\'', ..] => self.string(Kind::String, 2, Escapes::None),
            [b'u' | b'U', b'&', b'\'', ..] => self.string(Kind::String, 3, Escapes::Doubling),
            [b'u' | b'U', b'&', b'"', ..] => (Kind::QuotedName, quoted::name_end(rest, 3)),
            [b'"', ..] => (Kind::QuotedName, quoted::name_end(rest, 1)),
            [b'$', b'0'..=b'9', ..] => run(Kind::Parameter, |byte| byte.is_ascii_digit()),
            [b'$', ..] => match quoted::dollar_tag(rest) {
                Some(tag) => (Kind::DollarString, quoted::dollar_string_end(rest, tag)),
                None => (Kind::Punctuation, Some(1)),
            },
            [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => (Kind::Number, Some(number::end(rest))),
            [b':', b':' | b'=', ..] | [b'.', b'.', ..] => (Kind::Punctuation, Some(2)),
            [first, ..] if is_space(first) => run(Kind::Space, is_space),
            [first, ..] if starts_word(first) => run(Kind::Word, continues_word),
            [first, ..] if is_operator(first) => (Kind::Operator, Some(self.operator_end(rest))),
            _ => (Kind::Punctuation, Some(1)),
        })
    }

    fn string(&mut self, kind: Kind, body: usize, escapes: Escapes) -> (Kind, Option<usize>) {
        let length = quoted::string_end(&self.sql[self.at..], body, escapes);
        let next = length.and_then(|length| quoted::continuation(self.sql, self.at + length));
        self.continuation = next.map(|at| (at, escapes));
        (kind, length)
    }

    fn operator_end(&mut self, rest: &[u8]) -> usize {
        let stops = |at: &usize| match rest[*at..] {
            [b'-', b'-', ..] | [b'/', b'*', ..] => true,
            _ => !is_operator(rest[*at]),
        };
        let run = &rest[..(1..rest.len()).find(stops).unwrap_or(rest.len())];
        if run.iter().any(|byte| b"~!@#^&|`?%".contains(byte)) {
            return run.len();
        }
        // Standard SQL's operators end in no sign, so that `a<-1` compares with a negative number.
        self.signs_end = self.at + run.len();
        run.iter().rposition(|byte| !b"+-".contains(byte)).map_or(1, |last| last + 1)
    }
}

impl<'a> Iterator for Lexer<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        let (start, rest) = (self.at, &self.sql[self.at..]);
        let (kind, length) = self.measure(rest)?;
        let text = &rest[..length.unwrap_or(rest.len())];
        self.at += text.len();
        Some(Token { kind, text, start, is_unterminated: length.is_none() })
    }
}

fn continues_word(byte: u8) -> bool {
    starts_word(byte) || byte.is_ascii_digit() || byte == b'$'
}

fn is_operator(byte: u8) -> bool {
    b"+-*/<>=~!@#^&|`?%".contains(&byte)
}
