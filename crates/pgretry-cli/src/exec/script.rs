//! Checks SQL, and refuses what cannot run inside one transaction.

use anyhow::{anyhow, bail, ensure};
use pgretry_sql::{Ending, Kind};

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
    let Statement { sql, line, lexed } = statement;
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
        Ending::InParentheses => bail!("line {line}: a ( is never closed"),
        Ending::InAtomicBody => bail!("line {line}: BEGIN ATOMIC has no END"),
        Ending::Semicolon | Ending::EndOfText => Ok(()),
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
        const LONGEST_BEGIN: usize = 32;
        let Statement { line, ref lexed, .. } = *statement;
        if let Some(commit) = self.commit {
            bail!("line {commit}: COMMIT must come last, but line {line} has another statement");
        }
        let head = lexed.tokens().take(LONGEST_BEGIN);
        let head: Vec<_> =
            head.map(|token| statement.text_of(&token).to_ascii_uppercase()).collect();
        let words: Vec<_> = head.iter().map(String::as_str).collect();
        let refuse = |what: &str| {
            anyhow!(
                "line {line}: {what} is transaction control; the SQL runs as one transaction, \
                 and may only have one BEGIN first and one COMMIT last"
            )
        };
        match words[..] {
            ["BEGIN", ..] | ["START", "TRANSACTION", ..] => {
                if self.begin.is_some() || self.length > 0 {
                    return Err(refuse("this BEGIN"));
                }
                self.modes = begin::modes(&words).map_err(|why| anyhow!("line {line}: {why}"))?;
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
            _ if lexed.prepares_transaction() => {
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
            _ if statement.changes("transaction_read_only") => {
                bail!("line {line}: transaction_read_only is a mode; put it on BEGIN");
            }
            ["COPY", ..] if copies_with_client(statement) => {
                bail!(
                    "line {line}: COPY with STDIN or STDOUT is not supported; use INSERT or SELECT"
                );
            }
            _ => self.length += 1,
        }
        Ok(())
    }
}

fn copies_with_client(statement: &Statement<'_>) -> bool {
    let tokens = statement.lexed.tokens();
    tokens.clone().zip(tokens.skip(1)).any(|(direction, target)| {
        direction.is_any(&["FROM", "TO"]) && target.is_any(&["STDIN", "STDOUT"])
    })
}
