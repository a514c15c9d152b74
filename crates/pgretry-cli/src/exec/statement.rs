//! A script's statements, found again for each use so that nothing is stored for each of them.

use pgretry_sql::{self as sql, Strings, Token};

pub(super) struct Statement<'a> {
    /// Without its semicolon and the comments around it.
    pub(super) sql: &'a str,
    pub(super) line: usize,
    pub(super) lexed: sql::Statement<'a>,
    /// How its strings are read.
    pub(super) strings: Strings,
}

/// Follows the script's own `SET standard_conforming_strings`, as psql does.
pub(super) struct Statements<'a> {
    text: &'a str,
    lexed: sql::Statements<'a>,
    /// The offset and the line of the latest statement.
    latest: (usize, usize),
    strings: Strings,
}

impl<'a> Statements<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        let lexed = sql::Statements::new(text.as_bytes(), Strings::Standard);
        Self { text, lexed, latest: (0, 1), strings: Strings::Standard }
    }
}

impl<'a> Iterator for Statements<'a> {
    type Item = Statement<'a>;

    fn next(&mut self) -> Option<Statement<'a>> {
        let lexed = self.lexed.next()?;
        let ((offset, line), span) = (self.latest, lexed.span());
        let line = line + self.text[offset..span.start].matches('\n').count();
        self.latest = (span.start, line);
        let statement = Statement { sql: &self.text[span], line, lexed, strings: self.strings };
        if let Some(strings) = statement.strings_set() {
            self.lexed.set_strings(strings);
            self.strings = strings;
        }
        Some(statement)
    }
}

impl<'a> Statement<'a> {
    /// Its first word, in upper case.
    pub(super) fn command(&self) -> String {
        let word = self.lexed.tokens().find(|token| !token.is("("));
        word.map(|word| self.text_of(&word).to_ascii_uppercase()).unwrap_or_default()
    }

    pub(super) fn text_of(&self, token: &Token<'_>) -> &'a str {
        &self.sql[self.offset_of(token)..][..token.text.len()]
    }

    pub(super) fn line_of(&self, token: &Token<'_>) -> usize {
        self.line + self.sql[..self.offset_of(token)].matches('\n').count()
    }

    pub(super) fn offset_of(&self, token: &Token<'_>) -> usize {
        token.start - self.lexed.first.start
    }

    /// Whether it is a SET or RESET of this setting.
    pub(super) fn changes(&self, setting: &str) -> bool {
        let names_it =
            |token: Token<'_>| self.text_of(&token).trim_matches('"').eq_ignore_ascii_case(setting);
        self.lexed.first.is_any(&["SET", "RESET"]) && self.lexed.tokens().take(3).any(names_it)
    }

    fn strings_set(&self) -> Option<Strings> {
        const OFF: [&str; 10] = ["off", "of", "false", "fals", "fal", "fa", "f", "no", "n", "0"];
        if self.lexed.starts_with(&["RESET", "ALL"]) {
            return Some(Strings::Standard);
        }
        self.changes("standard_conforming_strings").then(|| {
            let value = self.text_of(&self.lexed.last).trim_matches(['\'', '"']);
            let is_off = OFF.iter().any(|off| off.eq_ignore_ascii_case(value));
            if is_off { Strings::Escaped } else { Strings::Standard }
        })
    }
}
