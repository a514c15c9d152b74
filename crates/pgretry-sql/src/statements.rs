//! Cuts text into statements.

use std::ops::Range;

use super::lexer::{Lexer, Strings};
use super::token::Token;

/// The statements of a text, without the empty ones.
#[derive(Clone, Debug)]
pub struct Statements<'a>(Lexer<'a>);

/// One statement.
#[derive(Clone, Debug)]
pub struct Statement<'a> {
    /// Its first token.
    pub first: Token<'a>,
    /// Its last token before the semicolon. No other can be unterminated.
    pub last: Token<'a>,
    /// What ended it.
    pub ending: Terminator,
    after_first: Lexer<'a>,
}

/// What ended a statement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Terminator {
    /// Its semicolon.
    Semicolon,
    /// The end of the text.
    EndOfText,
    /// The end of the text, with a `(` still open.
    InParentheses,
    /// The end of the text, between a routine's `BEGIN ATOMIC` and its `END`.
    InAtomicBody,
}

impl<'a> Statements<'a> {
    /// Starts at the first byte.
    pub fn new(sql: &'a [u8], strings: Strings) -> Self {
        Self(Lexer::new(sql, strings))
    }

    /// The statement, if there is exactly one.
    pub fn only(mut self) -> Option<Statement<'a>> {
        self.next().filter(|_| self.next().is_none())
    }

    /// Changes how the statements still to come are read, for when each is sent by itself.
    pub fn set_strings(&mut self, strings: Strings) {
        self.0.set_strings(strings);
    }
}

impl<'a> Iterator for Statements<'a> {
    type Item = Statement<'a>;

    fn next(&mut self) -> Option<Statement<'a>> {
        let first = self.0.find(|token| !token.is_blank() && !token.is(";"))?;
        let after_first = self.0.clone();
        let mut nesting = Nesting::after(&first);
        let (mut last, mut ending) = (first, None);
        for token in self.0.by_ref().filter(|token| !token.is_blank()) {
            if token.is(";") && nesting.ending() == Terminator::EndOfText {
                ending = Some(Terminator::Semicolon);
                break;
            }
            nesting.follow(&token, &last);
            last = token;
        }
        Some(Statement { first, last, ending: ending.unwrap_or(nesting.ending()), after_first })
    }
}

impl<'a> Statement<'a> {
    /// Where it is in the text, without its semicolon and the comments around it.
    pub fn span(&self) -> Range<usize> {
        self.first.start..self.last.end()
    }

    /// Its tokens, without spaces and comments.
    pub fn tokens(&self) -> impl Iterator<Item = Token<'a>> + Clone + use<'a> {
        let (mut lexer, end) = (self.after_first.clone(), self.last.end());
        let next = move |token: &Token<'a>| if token.end() < end { lexer.next() } else { None };
        std::iter::successors(Some(self.first), next).filter(|token| !token.is_blank())
    }

    pub(super) fn has_pair(&self, first: &str, seconds: &[&str]) -> bool {
        self.tokens().zip(self.tokens().skip(1)).any(|(a, b)| a.is(first) && b.is_any(seconds))
    }

    /// Whether its first tokens are these keywords.
    pub fn starts_with(&self, keywords: &[&str]) -> bool {
        let mut tokens = self.tokens();
        keywords.iter().all(|keyword| tokens.next().is_some_and(|token| token.is(keyword)))
    }
}

/// Where a statement is, as far as a semicolon there would not end it.
struct Nesting {
    parentheses: usize,
    part: Part,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    AfterCreate,
    RoutineHead,
    /// Where a statement of an atomic body can start. Only here is END the body's own: elsewhere it
    /// closes a CASE or names a column.
    BetweenBodyStatements,
    InBodyStatement,
    Other,
}

impl Nesting {
    fn after(first: &Token<'_>) -> Self {
        let part = if first.is("CREATE") { Part::AfterCreate } else { Part::Other };
        Self { parentheses: first.is("(").into(), part }
    }

    fn follow(&mut self, token: &Token<'_>, previous: &Token<'_>) {
        use Part::*;
        if self.parentheses == 0 {
            self.part = match self.part {
                AfterCreate if token.is_any(&["OR", "REPLACE"]) => AfterCreate,
                AfterCreate if token.is_any(&["FUNCTION", "PROCEDURE"]) => RoutineHead,
                RoutineHead if previous.is("BEGIN") && token.is("ATOMIC") => BetweenBodyStatements,
                RoutineHead => RoutineHead,
                BetweenBodyStatements if token.is("END") => Other,
                BetweenBodyStatements | InBodyStatement if token.is(";") => BetweenBodyStatements,
                BetweenBodyStatements | InBodyStatement => InBodyStatement,
                AfterCreate | Other => Other,
            };
        }
        match token.text {
            b"(" => self.parentheses += 1,
            b")" => self.parentheses = self.parentheses.saturating_sub(1),
            _ => {}
        }
    }

    /// How the statement would end if the text ended here.
    fn ending(&self) -> Terminator {
        match self.part {
            _ if self.parentheses > 0 => Terminator::InParentheses,
            Part::BetweenBodyStatements | Part::InBodyStatement => Terminator::InAtomicBody,
            _ => Terminator::EndOfText,
        }
    }
}
