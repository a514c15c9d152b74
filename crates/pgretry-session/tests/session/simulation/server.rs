//! A model of PostgreSQL that speaks the protocol, and knows a dozen statements.

use std::collections::HashMap;

use pgretry_session::Frame;

use crate::rig::{replies, texts};

#[derive(Default)]
pub(super) struct Database {
    /// Each committed write, with the counter as its transaction had read it.
    pub(super) rows: Vec<(u32, Option<u32>)>,
    pub(super) ledger: HashMap<u32, bool>,
    /// Other clients raise it.
    pub(super) counter: u32,
    /// The next statement of the client's loses a conflict.
    pub(super) conflicts: bool,
    /// A planted bug: a replay's read looks the same as the first, as it would without a digest.
    pub(super) hides_changes: bool,
    pub(super) first_read: Option<u32>,
}

#[derive(Default)]
struct Transaction {
    is_block: bool,
    has_failed: bool,
    is_read_only: bool,
    read: Option<u32>,
    rows: Vec<(u32, Option<u32>)>,
    token: Option<u32>,
}

#[derive(Default)]
pub(super) struct Backend {
    transaction: Transaction,
    is_skipping: bool,
    statements: HashMap<String, String>,
    portals: HashMap<String, String>,
}

type Reply = Result<String, &'static str>;

impl Backend {
    pub(super) fn answer(&mut self, request: &Frame, database: &mut Database) -> Vec<u8> {
        let (tag, texts) = (request.tag(), texts(request));
        self.is_skipping &= tag != b'S';
        let mut said = Vec::new();
        let result = match tag {
            _ if self.is_skipping => return Vec::new(),
            b'Q' => {
                self.statements.remove("");
                let mut statements = texts[0].split(';').map(str::trim).filter(|s| !s.is_empty());
                statements.try_for_each(|sql| self.run(sql, database).map(|reply| said.push(reply)))
            }
            b'S' | b'H' | b'X' => Ok(()),
            _ => self.step(tag, &texts, database).map(|reply| said.push(reply)),
        };
        let is_last = matches!(tag, b'Q' | b'S');
        let commits = is_last && !self.transaction.is_block;
        if let Err(code) =
            result.and_then(|()| if commits { self.commit(database) } else { Ok(()) })
        {
            said.push(format!("E {code}"));
            let is_block = self.transaction.is_block;
            self.transaction = Transaction { is_block, has_failed: is_block, ..Default::default() };
            self.is_skipping = !is_last;
        }
        let Transaction { is_block, has_failed, .. } = self.transaction;
        let status = if has_failed {
            "Z E"
        } else if is_block {
            "Z T"
        } else {
            "Z I"
        };
        said.extend(is_last.then(|| status.to_owned()));
        replies(&said.join(" | "))
    }

    fn step(&mut self, tag: u8, texts: &[String], database: &mut Database) -> Reply {
        let name = texts[0].clone();
        Ok(match tag {
            b'P' if texts[1].ends_with("'::int") => return Err("22P02"),
            b'P' if !name.is_empty() && self.statements.contains_key(&name) => return Err("42P05"),
            b'P' => {
                self.statements.insert(name, texts[1].clone());
                "1"
            }
            b'B' => {
                self.portals.insert(name, self.statements.get(&texts[1]).ok_or("26000")?.clone());
                "2"
            }
            b'C' => {
                name.strip_prefix('S').map(|name| self.statements.remove(name));
                "3"
            }
            b'D' => "n",
            _ => return self.run(&self.portals.get(&name).ok_or("34000")?.clone(), database),
        }
        .to_owned())
    }

    fn run(&mut self, sql: &str, database: &mut Database) -> Reply {
        let number = sql.rsplit(' ').next().and_then(|word| word.parse().ok());
        let words = sql.trim_end_matches(|c: char| c.is_ascii_digit()).trim_end();
        let transaction = &mut self.transaction;
        let is_own =
            words.starts_with(['B', 'R']) || words.starts_with("SET") || sql.contains('\'');
        if !is_own && !transaction.has_failed && std::mem::take(&mut database.conflicts) {
            transaction.is_block &= words != "COMMIT";
            return Err("40001");
        }
        let tag = match (words, number) {
            ("COMMIT", _) if !transaction.has_failed => self.commit(database).map(|()| "COMMIT")?,
            ("COMMIT" | "ROLLBACK", _) => {
                *transaction = Transaction::default();
                "ROLLBACK"
            }
            _ if transaction.has_failed => return Err("25P02"),
            ("BEGIN" | "BEGIN READ ONLY", _) => {
                transaction.is_block = true;
                transaction.is_read_only |= words != "BEGIN";
                "BEGIN"
            }
            ("SET TRANSACTION READ ONLY" | "SET transaction_read_only = on", _) => {
                transaction.is_read_only = true;
                "SET"
            }
            ("SELECT counter", _) => {
                transaction.read = Some(database.counter);
                let first = *database.first_read.get_or_insert(database.counter);
                let shown = if database.hides_changes { first } else { database.counter };
                return Ok(format!("D {shown} | C SELECT 1"));
            }
            ("SELECT long", Some(length)) => {
                let row = "x".repeat(length as usize);
                return Ok(format!("D first | N note | D {row} | D last | C SELECT 3"));
            }
            (_, Some(_)) if transaction.is_read_only => return Err("25006"),
            ("MARK", Some(token)) => {
                transaction.token = Some(token);
                "CALL"
            }
            ("INSERT" | "SELECT hidden_write" | "CALL" | "UPDATE and_commit", Some(id)) => {
                transaction.rows.push((id, transaction.read));
                if words == "UPDATE and_commit" || (words == "CALL" && !transaction.is_block) {
                    database.rows.append(&mut transaction.rows);
                }
                "DONE"
            }
            _ => return Err("22012"),
        };
        Ok(format!("C {tag}"))
    }

    fn commit(&mut self, database: &mut Database) -> Result<(), &'static str> {
        let Transaction { rows, token, .. } = std::mem::take(&mut self.transaction);
        if token.is_some_and(|token| !*database.ledger.entry(token).or_insert(true)) {
            return Err("23505");
        }
        database.rows.extend(rows);
        Ok(())
    }
}
