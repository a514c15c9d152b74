//! Splits SQL into statements, and refuses what cannot run inside one transaction.

use anyhow::{anyhow, bail, ensure};
use squawk_lexer::{LiteralKind, TokenKind, tokenize};

use super::begin::{self, Modes};

/// SQL that is ready to run.
#[derive(Debug, Default)]
pub(super) struct Script {
    pub(super) statements: Vec<Statement>,
    /// From the outer BEGIN, if there is one.
    pub(super) modes: Modes,
    /// The statements without comments and layout, so that reformatting a file keeps its key.
    pub(super) canonical: String,
}

#[derive(Debug)]
pub(super) struct Statement {
    /// Without its semicolon and the comments before it.
    pub(super) sql: String,
    pub(super) line: usize,
    /// Its first word, in upper case.
    pub(super) command: String,
}

struct Token<'a> {
    kind: TokenKind,
    text: &'a str,
    start: usize,
    line: usize,
}

impl Token<'_> {
    fn is(&self, keyword: &str) -> bool {
        self.text.eq_ignore_ascii_case(keyword)
    }

    fn end(&self) -> usize {
        self.start + self.text.len()
    }
}

/// Where the statement being read is, as far as a semicolon there would not end it.
#[derive(Default)]
struct Nesting {
    parentheses: usize,
    in_atomic_body: bool,
}

pub(super) fn parse(text: &str) -> anyhow::Result<Script> {
    let mut reader = Reader { text, script: Script::default(), begin: None, commit: None };
    let (mut tokens, mut nesting) = (Vec::new(), Nesting::default());
    let (mut start, mut line) = (0, 1);
    for lexeme in tokenize(text) {
        let token =
            Token { kind: lexeme.kind, text: &text[start..][..lexeme.len as usize], start, line };
        start = token.end();
        line += token.text.matches('\n').count();
        check_token(&token, text)?;
        match token.kind {
            TokenKind::Whitespace | TokenKind::LineComment | TokenKind::BlockComment { .. } => {}
            TokenKind::Semi if nesting.parentheses == 0 && !nesting.in_atomic_body => {
                reader.take(&tokens)?;
                tokens.clear();
            }
            _ => {
                nesting.follow(&token, &tokens);
                tokens.push(token);
            }
        }
    }
    if let Some(first) = tokens.first() {
        ensure!(nesting.parentheses == 0, "line {}: a ( is never closed", first.line);
        ensure!(!nesting.in_atomic_body, "line {}: BEGIN ATOMIC has no END", first.line);
    }
    reader.take(&tokens)?;
    reader.finish()
}

impl Nesting {
    fn follow(&mut self, token: &Token<'_>, before: &[Token<'_>]) {
        let follows = |word| before.last().is_some_and(|last| last.is(word));
        match token.kind {
            TokenKind::OpenParen => self.parentheses += 1,
            TokenKind::CloseParen => self.parentheses = self.parentheses.saturating_sub(1),
            _ if self.parentheses > 0 => {}
            // The END of a CASE, or a column named "end", never follows a semicolon.
            _ if self.in_atomic_body => {
                let is_empty = matches!(before, [.., a, b] if a.is("BEGIN") && b.is("ATOMIC"));
                self.in_atomic_body = !(token.is("END") && (follows(";") || is_empty));
            }
            _ => self.in_atomic_body = token.is("ATOMIC") && follows("BEGIN") && is_routine(before),
        }
    }
}

fn is_routine(tokens: &[Token<'_>]) -> bool {
    let mut head = tokens.iter().take(4);
    head.next().is_some_and(|first| first.is("CREATE"))
        && head
            .find(|word| !word.is("OR") && !word.is("REPLACE"))
            .is_some_and(|kind| kind.is("FUNCTION") || kind.is("PROCEDURE"))
}

fn check_token(token: &Token<'_>, text: &str) -> anyhow::Result<()> {
    use LiteralKind::*;
    let line = token.line;
    match token.kind {
        TokenKind::Unknown if token.text == "\\" => {
            let name = text[token.end()..].chars().take_while(char::is_ascii_alphabetic).take(20);
            bail!("line {line}: \\{} is a command of psql, not SQL", name.collect::<String>())
        }
        TokenKind::BlockComment { terminated: false } => bail!("line {line}: a comment never ends"),
        TokenKind::QuotedIdent { terminated: false, .. }
        | TokenKind::Literal {
            kind:
                Str { terminated: false }
                | NationalStr { terminated: false }
                | ByteStr { terminated: false }
                | BitStr { terminated: false }
                | DollarQuotedString { terminated: false }
                | UnicodeEscStr { terminated: false }
                | EscStr { terminated: false },
        } => bail!("line {line}: a quote is never closed"),
        _ => Ok(()),
    }
}

struct Reader<'a> {
    text: &'a str,
    script: Script,
    /// The lines of the outer BEGIN and COMMIT.
    begin: Option<usize>,
    commit: Option<usize>,
}

impl Reader<'_> {
    fn take(&mut self, tokens: &[Token<'_>]) -> anyhow::Result<()> {
        const LONGEST_BEGIN: usize = 32;
        let (Some(first), Some(last)) = (tokens.first(), tokens.last()) else { return Ok(()) };
        let line = first.line;
        if let Some(commit) = self.commit {
            bail!("line {commit}: COMMIT must come last, but line {line} has another statement");
        }
        let head = tokens.iter().take(LONGEST_BEGIN).map(|token| token.text.to_ascii_uppercase());
        let head: Vec<_> = head.collect();
        let words: Vec<_> = head.iter().map(String::as_str).collect();
        let refuse = |what: &str| {
            anyhow!(
                "line {line}: {what} is transaction control; the SQL runs as one transaction, \
                 and may only have one BEGIN first and one COMMIT last"
            )
        };
        match words[..] {
            ["BEGIN", ..] | ["START", "TRANSACTION", ..] => {
                if self.begin.is_some() || !self.script.statements.is_empty() {
                    return Err(refuse("this BEGIN"));
                }
                self.script.modes =
                    begin::modes(&words).map_err(|why| anyhow!("line {line}: {why}"))?;
                self.begin = Some(line);
            }
            ["COMMIT" | "END", ref rest @ ..] => {
                if !matches!(begin::without_noise(rest), [] | ["AND", "NO", "CHAIN"]) {
                    return Err(refuse("this form of COMMIT"));
                }
                ensure!(self.begin.is_some(), refuse("COMMIT without BEGIN"));
                self.commit = Some(line);
            }
            [word @ ("ROLLBACK" | "ABORT" | "SAVEPOINT" | "RELEASE"), ..] => {
                return Err(refuse(word));
            }
            // A prepared statement may be named "transaction".
            ["PREPARE", "TRANSACTION", next, ..] if next != "AS" && next != "(" => {
                return Err(refuse("PREPARE TRANSACTION"));
            }
            ["SET", "TRANSACTION", next, ..]
            | ["SET", "LOCAL" | "SESSION", "TRANSACTION", next, ..]
                if next != "." =>
            {
                bail!(
                    "line {line}: SET TRANSACTION is transaction control; put its modes on BEGIN"
                );
            }
            // Under BEGIN READ ONLY nobody would ask what became of a write.
            ["SET" | "RESET", ..] if tokens.iter().take(3).any(names_read_only) => {
                bail!("line {line}: transaction_read_only is a mode; put it on BEGIN");
            }
            ["COPY", ..] if copies_with_client(tokens) => {
                bail!(
                    "line {line}: COPY with STDIN or STDOUT is not supported; use INSERT or SELECT"
                );
            }
            _ => {
                let sql = self.text[first.start..last.end()].to_owned();
                let command = words.iter().find(|word| **word != "(").unwrap_or(&"");
                self.script.statements.push(Statement { sql, line, command: (*command).into() });
                self.add_canonical(tokens);
            }
        }
        Ok(())
    }

    fn add_canonical(&mut self, tokens: &[Token<'_>]) {
        let mut end = tokens.first().map(|first| first.start);
        for token in tokens {
            if end != Some(token.start) {
                self.script.canonical.push(' ');
            }
            self.script.canonical.push_str(token.text);
            end = Some(token.end());
        }
        self.script.canonical.push(';');
    }

    fn finish(self) -> anyhow::Result<Script> {
        if let (Some(line), None) = (self.begin, self.commit) {
            bail!("line {line}: BEGIN has no COMMIT; is the SQL cut short?");
        }
        ensure!(!self.script.statements.is_empty(), "there is no statement to run");
        Ok(self.script)
    }
}

fn copies_with_client(tokens: &[Token<'_>]) -> bool {
    tokens.array_windows().any(|[direction, target]| {
        (direction.is("FROM") || direction.is("TO")) && (target.is("STDIN") || target.is("STDOUT"))
    })
}

fn names_read_only(token: &Token<'_>) -> bool {
    token.text.trim_matches('"').eq_ignore_ascii_case("transaction_read_only")
}
