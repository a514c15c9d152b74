//! What the source of a routine or a DO block may do, with the SQL that it builds.

use super::effects::Effects;
use super::lexer::{Lexer, Strings};
use super::routines::{is_locking, of_each_call, unquoted};
use super::template::{ANY_TEXT, Templates, precedes_statement, runs_sql};
use super::token::{Kind, Token};

/// SQL that is built by SQL that was built is followed to this depth.
const MAX_DEPTH: usize = 4;

/// Code in SQL or PL/pgSQL.
#[derive(Clone, Copy, Debug, Default)]
pub struct Source<'a> {
    /// The body.
    pub text: &'a [u8],
    /// The routine's list of arguments, as in CREATE FUNCTION. A trigger's columns are in it as
    /// `"new.name"`. One that is missing can hold any text.
    pub arguments: &'a [u8],
    /// How its strings are read.
    pub strings: Strings,
}

impl<'a> Source<'a> {
    /// Of a block without arguments.
    pub fn new(text: &'a [u8]) -> Self {
        Self { text, ..Self::default() }
    }

    /// Visits its own tokens, and those of each template of SQL that it runs.
    pub(super) fn for_each_text(self, visit: &mut dyn FnMut(&[Token<'_>])) {
        self.walk(true, MAX_DEPTH, &mut self.fuel(), visit);
    }

    /// For a client's SQL: visits only what it passes to `query_to_xml` and the like.
    pub(super) fn for_each_passed_text(self, visit: &mut dyn FnMut(&[Token<'_>])) {
        self.walk(false, MAX_DEPTH, &mut self.fuel(), visit);
    }

    fn fuel(self) -> usize {
        self.text.len().saturating_mul(16).saturating_add(1 << 16)
    }

    fn walk(
        self,
        is_code: bool,
        depth: usize,
        fuel: &mut usize,
        visit: &mut dyn FnMut(&[Token<'_>]),
    ) {
        let tokens: Vec<_> =
            Lexer::new(self.text, self.strings).filter(|t| !t.is_blank()).collect();
        if is_code {
            visit(&tokens);
        }
        let may_run = |pair: &[Token<'_>]| {
            pair[0].is_any(&["EXECUTE", "DO", "CREATE"])
                || (pair[1].is("(") && runs_sql(pair[0].text))
        };
        if !tokens.windows(2).any(may_run) {
            return;
        }
        for text in Templates::new(self.arguments, self.strings, fuel).run_by(&tokens, is_code) {
            *fuel = fuel.saturating_sub(text.len());
            let text = if depth == 0 || *fuel == 0 { ANY_TEXT.as_bytes() } else { &text };
            let built = Source { text, arguments: b"", strings: self.strings };
            built.walk(true, depth.saturating_sub(1), fuel, visit);
        }
    }
}

/// What a routine with this source may do, beyond reading and writing rows.
///
/// `other` is asked about each routine that it calls and that is not built in.
pub fn effects_of_source(source: &[u8], other: &mut dyn FnMut(&str) -> Effects) -> Effects {
    let mut effects = Effects::empty();
    Source::new(source).for_each_text(&mut |tokens| effects |= effects_of_code(tokens, other));
    effects
}

/// Of these tokens alone, without the SQL that they build.
pub(super) fn effects_of_code(
    tokens: &[Token<'_>],
    other: &mut dyn FnMut(&str) -> Effects,
) -> Effects {
    let mut effects = of_each_call(tokens.iter().copied(), other, &mut false);
    let mut copies = false;
    for (at, token) in tokens.iter().enumerate() {
        let (previous, next) = (tokens[..at].last(), tokens.get(at + 1));
        let follows = |words| previous.is_some_and(|previous| previous.is_any(words));
        if previous.is_none_or(precedes_statement) {
            effects |= of_command(token, next);
        }
        if follows(&["SET", "LOCAL", "SESSION", "("]) {
            effects |= Effects::mode_of(unquoted(token).unwrap_or(token.text));
        }
        copies = token.is("COPY") || (copies && !token.is(";"));
        effects |= if token.is("pg_backend_pid") {
            // An audit routine only stores the id.
            let is_shown = follows(&["RETURN"]) || (at == 1 && follows(&["SELECT"]));
            if is_shown { Effects::PINS_AT_ONCE } else { Effects::empty() }
        } else if token.is_any(&["pg_temp", "\"pg_temp\""])
            || (token.is_any(&["TEMP", "TEMPORARY"])
                && (follows(&["CREATE", "LOCAL", "GLOBAL", "REPLACE"]) || selects_into(tokens, at)))
        {
            Effects::MAKES_TEMPORARY
        } else if token.is("HOLD") && follows(&["WITH"]) {
            Effects::HOLDS_CURSOR
        } else if previous.is_some_and(|previous| is_locking(previous, token)) {
            Effects::LOCKS
        } else if copies && (token.is("PROGRAM") || (follows(&["TO"]) && unquoted(token).is_some()))
        {
            Effects::WRITES | Effects::EXTERNAL
        } else {
            Effects::empty()
        };
    }
    effects
}

/// Whether the word `at` this place is part of SQL's `SELECT .. INTO TEMP name`, and no variable.
fn selects_into(tokens: &[Token<'_>], at: usize) -> bool {
    let [.., word, into] = &tokens[..at] else { return false };
    let is_name = |next: &Token<'_>| matches!(next.kind, Kind::Word | Kind::QuotedName);
    into.is("INTO")
        && !word.is_any(&["INSERT", "MERGE", "SELECT"])
        && tokens.get(at + 1).is_some_and(|next| is_name(next) && !next.is_any(&["FROM", "USING"]))
}

/// Of a statement that starts with these tokens.
fn of_command(first: &Token<'_>, second: Option<&Token<'_>>) -> Effects {
    let goes_on = |words| second.is_some_and(|second| second.is_any(words));
    match &first.text.to_ascii_uppercase()[..] {
        // It is a variable or a column.
        _ if goes_on(&[":=", "=", "END", "ELSE", "WHEN"]) => Effects::empty(),
        b"ALTER" | b"DROP" | b"TRUNCATE" => Effects::CALLS_DDL | Effects::RUNS_DDL,
        b"CREATE" | b"GRANT" | b"REVOKE" | b"REFRESH" | b"REINDEX" | b"REASSIGN" => {
            Effects::RUNS_DDL
        }
        b"COMMENT" if goes_on(&["ON"]) => Effects::RUNS_DDL,
        b"PREPARE" | b"DEALLOCATE" => Effects::PINS_AT_ONCE,
        b"LOAD" => Effects::PINS_FOR_GOOD,
        b"LISTEN" => Effects::LISTENS,
        b"SET" if goes_on(&["LOCAL", "CONSTRAINTS"]) => Effects::SWITCHES_ROLE,
        b"SET" | b"RESET" => Effects::PINS,
        b"LOCK" => Effects::LOCKS,
        b"NOTIFY" => Effects::NOTIFIES,
        _ => Effects::empty(),
    }
}
