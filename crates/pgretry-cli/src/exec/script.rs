//! Checks SQL, and refuses what cannot run inside one transaction.

use anyhow::{anyhow, bail, ensure};
use pgretry_sql::{Control, Kind, Terminator};

use super::begin::{self, Modes};
use super::statement::{Statement, Statements};

/// SQL that is ready to run.
#[derive(Debug)]
pub(super) struct Script {
    text: String,
    /// How many statements there are, without the outer BEGIN and COMMIT.
    length: usize,
    has_begin: bool,
    /// From the outer BEGIN.
    pub(super) modes: Modes,
    /// It is from a file whose lines all end in CRLF.
    pub(super) is_crlf: bool,
}

pub(super) fn parse(text: String) -> anyhow::Result<Script> {
    let mut reader = Reader::default();
    for statement in Statements::new(&text) {
        check_whole(&statement)?;
        reader.take(&statement)?;
    }
    let Reader { length, modes, begin, commit } = reader;
    if let (Some(line), None) = (begin, commit) {
        bail!("line {line}: BEGIN has no COMMIT; is the SQL cut short?");
    }
    ensure!(length > 0, "there is no statement to run");
    Ok(Script { text, length, has_begin: begin.is_some(), modes, is_crlf: false })
}

impl Script {
    pub(super) fn text(&self) -> &str {
        &self.text
    }

    /// Without the outer BEGIN and COMMIT.
    pub(super) fn statements(&self) -> impl Iterator<Item = Statement<'_>> + Send {
        Statements::new(&self.text).skip(self.has_begin.into()).take(self.length)
    }

    /// The statements without comments and layout, so that reformatting a file keeps its key.
    pub(super) fn canonical(&self) -> String {
        let mut canonical = String::new();
        for statement in self.statements() {
            let mut end = statement.lexed.first.start;
            for token in statement.lexed.tokens() {
                if end != token.start {
                    canonical.push(' ');
                }
                canonical.push_str(statement.text_of(&token));
                end = token.end();
            }
            canonical.push(';');
        }
        if self.is_crlf { canonical.replace("\r\n", "\n") } else { canonical }
    }
}

/// Refuses what is not SQL, or is cut short.
fn check_whole(statement: &Statement<'_>) -> anyhow::Result<()> {
    let Statement { sql, line, lexed, .. } = statement;
    if sql.contains('\\')
        && let Some(backslash) = lexed.tokens().find(|token| token.is("\\"))
    {
        let after = &sql[backslash.end() - lexed.first.start..];
        let name: String = after.chars().take_while(char::is_ascii_alphabetic).take(20).collect();
        bail!("line {}: \\{name} is a command of psql, not SQL", statement.line_of(&backslash));
    }
    if lexed.last.is_unterminated {
        let line = statement.line_of(&lexed.last);
        ensure!(lexed.last.kind != Kind::Comment, "line {line}: a comment never ends");
        bail!("line {line}: a quote is never closed");
    }
    match lexed.ending {
        Terminator::InParentheses => bail!("line {line}: a ( is never closed"),
        Terminator::InAtomicBody => bail!("line {line}: BEGIN ATOMIC has no END"),
        Terminator::Semicolon | Terminator::EndOfText => Ok(()),
    }
}

#[derive(Default)]
struct Reader {
    length: usize,
    modes: Modes,
    /// The lines of the outer BEGIN and COMMIT.
    begin: Option<usize>,
    commit: Option<usize>,
}

impl Reader {
    fn take(&mut self, statement: &Statement<'_>) -> anyhow::Result<()> {
        let Statement { line, ref lexed, .. } = *statement;
        if let Some(commit) = self.commit {
            bail!("line {commit}: COMMIT must come last, but line {line} has another statement");
        }
        let refuse = |what: &str| {
            anyhow!(
                "line {line}: {what} is transaction control; the SQL runs as one transaction, \
                 and may only have one BEGIN first and one COMMIT last"
            )
        };
        // START without TRANSACTION is left for the server to reject.
        let begins = lexed.first.is("BEGIN") || lexed.starts_with(&["START", "TRANSACTION"]);
        match Control::of(lexed) {
            Some(Control::Begin) if begins => {
                ensure!(self.begin.is_none() && self.length == 0, refuse("this BEGIN"));
                self.modes = modes_of(statement)?;
                self.begin = Some(line);
            }
            Some(Control::Commit { chain: false }) => {
                ensure!(self.begin.is_some(), refuse("COMMIT without BEGIN"));
                self.commit = Some(line);
            }
            Some(Control::None | Control::Begin) => {
                check_allowed(statement)?;
                self.length += 1;
            }
            _ => bail!(refuse(match statement.command().as_str() {
                "COMMIT" | "END" => "this form of COMMIT",
                "PREPARE" => "PREPARE TRANSACTION",
                command => command,
            })),
        }
        Ok(())
    }
}

fn modes_of(begin: &Statement<'_>) -> anyhow::Result<Modes> {
    const MAX_BEGIN_LEN: usize = 32;
    let tokens = begin.lexed.tokens().take(MAX_BEGIN_LEN);
    let words: Vec<_> = tokens.map(|token| begin.text_of(&token).to_ascii_uppercase()).collect();
    let words: Vec<_> = words.iter().map(String::as_str).collect();
    begin::modes(&words).map_err(|why| anyhow!("line {}: {why}", begin.line))
}

/// Refuses what changes the transaction's modes, or needs a stream from or to the client.
fn check_allowed(statement: &Statement<'_>) -> anyhow::Result<()> {
    let Statement { line, lexed, .. } = statement;
    ensure!(
        !sets_transaction(statement),
        "line {line}: SET TRANSACTION is transaction control; put its modes on BEGIN"
    );
    // Under BEGIN READ ONLY nobody would ask what became of a write.
    ensure!(
        !statement.changes("transaction_read_only"),
        "line {line}: transaction_read_only is a mode; put it on BEGIN"
    );
    ensure!(
        !(lexed.first.is("COPY") && copies_with_client(statement)),
        "line {line}: COPY with STDIN or STDOUT is not supported; use INSERT or SELECT"
    );
    Ok(())
}

/// `SET transaction.name` is not SET TRANSACTION, but a custom setting.
fn sets_transaction(statement: &Statement<'_>) -> bool {
    let mut rest = statement.lexed.tokens().skip(1).peekable();
    rest.next_if(|token| token.is_any(&["LOCAL", "SESSION"]));
    statement.lexed.first.is("SET")
        && rest.next().is_some_and(|token| token.is("TRANSACTION"))
        && rest.next().is_some_and(|token| !token.is("."))
}

fn copies_with_client(statement: &Statement<'_>) -> bool {
    let tokens = statement.lexed.tokens();
    tokens.clone().zip(tokens.skip(1)).any(|(direction, target)| {
        direction.is_any(&["FROM", "TO"]) && target.is_any(&["STDIN", "STDOUT"])
    })
}
