//! One piece of SQL text.

/// What a token is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Spaces, tabs and line breaks.
    Space,
    /// From `--` up to the line break, or from `/*` to the matching `*/`.
    Comment,
    /// A keyword, or a name without quotes.
    Word,
    /// `"name"` or `U&"name"`.
    QuotedName,
    /// `'text'`, with its prefix (`E`, `U&`, `B`, `X` or `N`).
    String,
    /// `'more'` on a later line than a string, which it continues with the same escapes.
    Continuation,
    /// `$tag$text$tag$`.
    DollarString,
    /// A number, without its sign.
    Number,
    /// `$1`.
    Parameter,
    /// Such as `+`, `<=` or `->>`.
    Operator,
    /// `::`, `:=`, `..`, or any other single byte, such as `(` or `;`.
    Punctuation,
}

/// A slice of the text, and what it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token<'a> {
    /// What it is.
    pub kind: Kind,
    /// All of it, with any quotes. Never empty.
    pub text: &'a [u8],
    /// Its offset in the whole text.
    pub start: usize,
    /// Whether the text ends inside this quote or block comment.
    pub is_unterminated: bool,
}

impl Token<'_> {
    /// The offset just past it.
    pub fn end(&self) -> usize {
        self.start + self.text.len()
    }

    /// Whether it is this keyword or sign, in any letter case.
    pub fn is(&self, text: &str) -> bool {
        self.text.eq_ignore_ascii_case(text.as_bytes())
    }

    /// Whether it is one of these keywords or signs.
    pub fn is_any(&self, texts: &[&str]) -> bool {
        texts.iter().any(|text| self.is(text))
    }

    /// Whether the server skips it. A comment that never ends is an error, so it is not blank.
    pub fn is_blank(&self) -> bool {
        matches!(self.kind, Kind::Space | Kind::Comment) && !self.is_unterminated
    }
}
