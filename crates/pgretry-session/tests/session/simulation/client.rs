//! A generated client, which keeps track of what it has been told.

use pgretry_core::Outcome;

use super::server::Row;
use super::world::World;
use crate::support::requests;

const COPY: &str = "COPY t FROM STDIN";

/// What a client was told of a transaction with one write.
#[derive(Debug)]
pub(super) struct Told {
    pub(super) sql: String,
    pub(super) outcome: Outcome,
    /// What the write must have stored, if it committed.
    pub(super) row: Row,
    pub(super) heard: Vec<String>,
}

pub(super) struct Client<'r> {
    pub(super) world: World<'r>,
    prepared: Vec<String>,
    /// Every reply of the current transaction.
    heard: Vec<String>,
    /// What the client believes of its session.
    tenant: u32,
    listens: bool,
}

impl<'r> Client<'r> {
    pub(super) fn new(world: World<'r>) -> Self {
        Self { world, prepared: Vec::new(), heard: Vec::new(), tenant: 0, listens: false }
    }

    fn one_in(&mut self, count: u8) -> bool {
        self.world.random.u8(..count) == 0
    }

    fn has_error(&self) -> bool {
        self.world.is_over() || self.heard.iter().any(|reply| reply.starts_with('E'))
    }

    fn has_heard(&self, reply: &str) -> bool {
        self.heard.iter().any(|other| other == reply)
    }

    /// `last` holds the types of the replies that end the wait.
    fn send(&mut self, script: &str, last: &str) {
        let is_whole = |got: &[String]| got.last().is_some_and(|reply| last.contains(&reply[..1]));
        let got = self.world.exchange(&requests(script), is_whole);
        let count = |tag| got.iter().filter(|reply| reply.starts_with(tag)).count();
        assert!(count("Z") <= 1 && count("D first") <= script.matches("long").count(), "{got:?}");
        self.heard.extend(got);
    }

    /// Runs the statements as one request, in any of the ways that drivers do.
    fn run(&mut self, statements: &[String]) {
        let way = self.world.random.u8(..4);
        let mut script = String::new();
        for sql in statements {
            let name = sql.replace(' ', "_");
            if way == 1 && !self.prepared.contains(&name) {
                // After an error it is not known whether the Parse was reached.
                self.send(&format!("C {name} | P {name}: {sql} | S"), "Z");
                self.prepared.extend((!self.has_error()).then(|| name.clone()));
            }
            match way {
                _ if self.has_error() => return,
                0 => script += &format!("{sql}; "),
                1 => script += &format!("B {name} | E | "),
                2 => script += &format!("P {sql} | B | D | E | "),
                _ => self.send(&format!("P {sql} | B | E | H"), "CE"),
            }
            if way == 3 && self.has_error() {
                break;
            }
        }
        self.send(&if way == 0 { format!("Q {script}") } else { script + "S" }, "Z");
    }

    fn run_in_batches(&mut self, mut rest: &[String], in_block: bool) {
        while !rest.is_empty() && !self.has_error() {
            let count = if in_block { self.world.random.usize(1..=rest.len()) } else { rest.len() };
            let (batch, later) = rest.split_at(count);
            self.run(batch);
            rest = later;
        }
    }

    fn copy(&mut self, id: u32) {
        if !self.has_error() {
            self.send(&format!("Q {COPY}"), "GZ");
        }
        if self.heard.last().is_some_and(|last| last == "G") && !self.world.is_over() {
            self.send(&format!("d {id} | c"), "Z");
        }
    }

    fn roll_back(&mut self) {
        while !self.world.is_over() && self.heard.last().is_none_or(|last| last != "Z I") {
            self.send("Q ROLLBACK", "Z");
        }
    }

    /// Pins the session.
    pub(super) fn listen(&mut self) {
        self.heard.clear();
        self.send("Q LISTEN c", "Z");
        self.listens = !self.has_error();
        self.roll_back();
    }

    /// `write` is an SQL statement, or `None` for a COPY.
    pub(super) fn transact(&mut self, id: u32, write: Option<String>) -> Told {
        self.heard.clear();
        self.world.database.first_read = None;
        let in_block = self.one_in(2);
        let length = [10, 10, 10, 70_000, 300_000][self.world.random.usize(..5)];
        let mut row = Row { id, tenant: self.tenant, listens: self.listens, ..Row::default() };
        let mut before = Vec::from_iter(in_block.then(|| "BEGIN".to_owned()));
        if in_block && self.one_in(4) {
            row.tenant = id + 1;
            before.push(format!("SET app.tenant = {}", row.tenant));
        }
        if in_block && self.one_in(6) {
            let undone = ["SAVEPOINT s", "SET app.tenant = 99", "INSERT 99", "ROLLBACK TO s"];
            before.extend(undone.map(str::to_owned));
        }
        if in_block || write.is_some() {
            before.extend(self.one_in(2).then(|| "SELECT counter".to_owned()));
            before.extend(self.one_in(10).then(|| "SELECT unknown()".to_owned()));
            before.extend(self.one_in(20).then(|| format!("SELECT long {length}")));
        }
        let fails = self.one_in(20) && (in_block || write.is_some());
        let after = [fails.then(|| "SELECT fails".into()), in_block.then(|| "COMMIT".into())];
        let after = Vec::from_iter(after.into_iter().flatten());
        if let Some(write) = &write {
            self.run_in_batches(&[before.clone(), vec![write.clone()], after].concat(), in_block);
        } else {
            self.run_in_batches(&before, in_block);
            self.copy(id);
            self.run_in_batches(&after, in_block);
        }

        let outcome = self.outcome(in_block);
        let sql = write.unwrap_or(COPY.to_owned());
        let mut numbers = self.heard.iter().filter_map(|r| r.strip_prefix("D ")?.parse().ok());
        row.read = before.iter().find(|sql| *sql == "SELECT counter").and_then(|_| numbers.next());
        row.serial = numbers.next();
        if outcome == Outcome::Committed {
            self.tenant = row.tenant;
        }
        self.roll_back();
        Told { sql, outcome, row, heard: self.heard.clone() }
    }

    fn outcome(&self, in_block: bool) -> Outcome {
        let is_error = |reply: &String| reply.starts_with('E');
        let is_cut_off = self.world.is_over() && !self.heard.iter().any(is_error);
        let failed_before_its_end = self.heard.iter().take_while(|r| *r != "Z I").any(is_error);
        if self.has_heard("C COMMIT") || !self.has_error() {
            Outcome::Committed
        } else if self.has_heard("E 08007") || is_cut_off {
            Outcome::Unknown
        } else if in_block || failed_before_its_end {
            Outcome::NotCommitted
        } else {
            Outcome::Unknown
        }
    }
}
