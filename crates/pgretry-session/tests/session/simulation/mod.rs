//! Generated clients against a model server, through lost connections, late requests, conflicts and
//! cancels. Whatever a client is told must be true of the rows.

mod server;
mod world;

use std::sync::atomic::Ordering::Relaxed;

use pgretry_core::Outcome;
use world::{Bug, World};

use crate::rig::{ROOM, Rig, requests};

struct Client<'r> {
    world: World<'r>,
    prepared: Vec<String>,
    /// Every reply of the current transaction.
    heard: Vec<String>,
}

impl Client<'_> {
    fn has_error(&self) -> bool {
        self.world.is_over() || self.heard.iter().any(|reply| reply.starts_with('E'))
    }

    fn send(&mut self, script: &str, last: &str) {
        let is_whole = |got: &[String]| {
            got.last().is_some_and(|r| r.starts_with(last) || (last == "C" && r.starts_with('E')))
        };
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
                _ => self.send(&format!("P {sql} | B | E | H"), "C"),
            }
            if way == 3 && self.has_error() {
                break;
            }
        }
        self.send(&if way == 0 { format!("Q {script}") } else { script + "S" }, "Z");
    }

    /// Returns what the client was told of its one write, and what it had read before.
    fn transact(&mut self, write: String) -> (Outcome, Option<u32>) {
        self.heard.clear();
        self.world.database.first_read = None;
        let random = &mut self.world.random;
        let (in_block, length) = (random.bool(), [10, 10, 10, 70_000, 300_000][random.usize(..5)]);
        let statements = [
            in_block.then(|| "BEGIN".to_owned()),
            random.bool().then(|| "SELECT counter".to_owned()),
            (random.u8(..20) == 0).then(|| format!("SELECT long {length}")),
            Some(write),
            (random.u8(..20) == 0).then(|| "SELECT fails".to_owned()),
            in_block.then(|| "COMMIT".to_owned()),
        ];
        let mut rest = &statements.into_iter().flatten().collect::<Vec<_>>()[..];
        while !rest.is_empty() && !self.has_error() {
            let batch;
            let count = if in_block { self.world.random.usize(1..=rest.len()) } else { rest.len() };
            (batch, rest) = rest.split_at(count);
            self.run(batch);
        }
        let heard = |reply: &str| self.heard.iter().any(|other| other == reply);
        let outcome = match self.has_error() {
            _ if heard("C COMMIT") => Outcome::Committed,
            _ if heard("E 08007") || heard("E 57014") || self.is_cut_off() => Outcome::Unknown,
            true if in_block
                || self.heard.iter().take_while(|r| *r != "Z I").any(|r| r.starts_with('E')) =>
            {
                Outcome::NotCommitted
            }
            true => Outcome::Unknown,
            false => Outcome::Committed,
        };
        let read = self.heard.iter().find_map(|reply| reply.strip_prefix("D ")?.parse().ok());
        while !self.world.is_over() && self.heard.last().is_none_or(|last| last != "Z I") {
            self.send("Q ROLLBACK", "Z");
        }
        (outcome, read)
    }

    fn is_cut_off(&self) -> bool {
        self.world.is_over() && !self.heard.iter().any(|reply| reply.starts_with('E'))
    }
}

#[derive(Debug, Default)]
struct Tally {
    committed: usize,
    not_committed: usize,
    unknown: usize,
    hidden: usize,
}

fn simulate(seed: u64, trouble: f64, bug: Option<Bug>, tally: &mut Tally) -> Result<(), String> {
    let rig = Rig::new();
    let world = World::new(&rig, seed, trouble, bug);
    let mut client = Client { world, prepared: Vec::new(), heard: Vec::new() };
    let mut told = Vec::new();
    for id in 0..8 {
        let verb = match client.world.random.u8(..10) {
            0 => "CALL",
            1 => "SELECT hidden_write",
            2 if bug == Some(Bug::MissedCommit) => "UPDATE and_commit",
            _ => "INSERT",
        };
        if !client.world.is_over() {
            told.push((id, verb, client.transact(format!("{verb} {id}")), client.heard.clone()));
        }
    }
    client.world.deliver_late_requests();
    for (id, verb, (outcome, read), heard) in told {
        let rows: Vec<_> = client.world.database.rows.iter().filter(|row| row.0 == id).collect();
        let (count, is_true) = match outcome {
            Outcome::Committed => (&mut tally.committed, rows == [&(id, read)]),
            // A CALL may commit and then fail, also without a proxy.
            Outcome::NotCommitted if verb != "CALL" => (&mut tally.not_committed, rows.is_empty()),
            _ => (&mut tally.unknown, rows.len() <= 1),
        };
        *count += 1;
        let is_confused = heard
            .iter()
            .any(|reply| ["E 26000", "E 42P05", "E 34000", "E 25006"].contains(&&**reply));
        if !is_true || is_confused {
            let heard: Vec<_> = heard.iter().map(|reply| &reply[..reply.len().min(20)]).collect();
            return Err(format!("seed {seed}: {verb} {id} left {rows:?} after {heard:?}"));
        }
    }
    drop(client);
    assert_eq!(rig.room.load(Relaxed), ROOM, "seed {seed}");
    tally.hidden += rig.hidden.load(Relaxed);
    Ok(())
}

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("PGRETRY_SEEDS").map_or(3000, |seeds| seeds.parse().unwrap())
}

#[test]
fn whatever_a_client_is_told_is_true() {
    let mut tally = Tally::default();
    for seed in seeds() {
        simulate(seed, [0.01, 0.03, 0.1][seed as usize % 3], None, &mut tally).unwrap();
    }
    println!("{tally:?}");
    assert!(tally.hidden > tally.not_committed && tally.not_committed > tally.unknown / 4);
    assert!(tally.unknown > 0 && tally.committed > 2 * tally.not_committed, "{tally:?}");
}

#[test]
fn without_faults_only_the_clients_own_errors_fail_its_work() {
    let mut tally = Tally::default();
    (0..300).for_each(|seed| simulate(seed, 0.0, None, &mut tally).unwrap());
    assert!(tally.hidden == 0 && tally.committed > 2200, "{tally:?}");
}

#[test]
fn planted_bugs_are_caught() {
    for bug in [Bug::NoFence, Bug::NoDigest, Bug::MissedCommit] {
        let is_caught = |seed| simulate(seed, 0.03, Some(bug), &mut Tally::default()).is_err();
        assert!((0..1000).any(is_caught), "{bug:?}");
    }
}
