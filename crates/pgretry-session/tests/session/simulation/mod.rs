//! Generated clients against a model server, through lost connections, late requests, conflicts,
//! demotions and cancels. Whatever a client is told must be true of the rows.

mod client;
mod server;
mod world;

use std::sync::atomic::Ordering::Relaxed;

use client::{Client, Told};
use pgretry_core::Outcome;
use world::{Bug, World};

use crate::support::{ROOM, TestEnv};

#[derive(Debug, Default)]
struct Counts {
    committed: usize,
    not_committed: usize,
    unknown: usize,
    hidden: usize,
    kept_ids: usize,
}

fn simulate(
    seed: u64,
    fault_rate: f64,
    bug: Option<Bug>,
    counts: &mut Counts,
) -> Result<(), String> {
    let env = TestEnv::new();
    let mut client = Client::new(World::new(&env, seed, fault_rate, bug));
    let mut told = Vec::new();
    for id in 0..8 {
        if client.world.random.u8(..50) == 0 && !client.world.is_over() {
            client.listen();
        }
        let write = match client.world.random.u8(..10) {
            0 => Some(format!("CALL {id}")),
            1 => Some(format!("SELECT hidden_write {id}")),
            2 if bug == Some(Bug::MissedCommit) => Some(format!("UPDATE and_commit {id}")),
            3 => None,
            4 | 5 => Some(format!("INSERT INTO t (a) VALUES ({id}) RETURNING id")),
            _ => Some(format!("INSERT {id}")),
        };
        if !client.world.is_over() {
            told.push(client.transact(id, write));
        }
    }
    client.world.deliver_late_requests();
    let stored = &client.world.database.rows;
    if stored.iter().any(|row| row.id == 99) {
        return Err(format!("seed {seed}: a row outlived its savepoint"));
    }
    for Told { sql, outcome, row, heard } in told {
        let rows: Vec<_> = stored.iter().filter(|other| other.id == row.id).collect();
        let (count, is_true) = match outcome {
            Outcome::Committed => (&mut counts.committed, rows == [&row]),
            // A CALL may commit and then fail, also without a proxy.
            Outcome::NotCommitted if !sql.starts_with("CALL") => {
                (&mut counts.not_committed, rows.is_empty())
            }
            _ => (&mut counts.unknown, rows.len() <= 1),
        };
        *count += 1;
        let confusions = ["E 26000", "E 42P05", "E 34000", "E 3B001"];
        if !is_true || heard.iter().any(|reply| confusions.contains(&&**reply)) {
            let heard: Vec<_> = heard.iter().map(|reply| &reply[..reply.len().min(20)]).collect();
            return Err(format!("seed {seed}: {sql} left {rows:?}, not {row:?}, after {heard:?}"));
        }
    }
    drop(client);
    assert_eq!(env.room.load(Relaxed), ROOM, "seed {seed}");
    counts.hidden += env.hidden.load(Relaxed);
    counts.kept_ids += env.kept_ids.load(Relaxed);
    Ok(())
}

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("PGRETRY_SEEDS").map_or(3000, |seeds| seeds.parse().unwrap())
}

#[test]
fn whatever_a_client_is_told_is_true() {
    let mut counts = Counts::default();
    for seed in seeds() {
        simulate(seed, [0.01, 0.03, 0.1][seed as usize % 3], None, &mut counts).unwrap();
    }
    println!("{counts:?}");
    assert!(counts.hidden > counts.not_committed && counts.not_committed > counts.unknown / 4);
    assert!(counts.unknown > 0 && counts.committed > counts.not_committed, "{counts:?}");
    assert!(counts.kept_ids > 0, "{counts:?}");
}

#[test]
fn without_faults_only_the_clients_own_errors_fail_its_work() {
    let mut counts = Counts::default();
    (0..300).for_each(|seed| simulate(seed, 0.0, None, &mut counts).unwrap());
    assert!(counts.hidden == 0 && counts.committed > 2200, "{counts:?}");
}

#[test]
fn planted_bugs_are_caught() {
    for bug in [Bug::NoFence, Bug::NoDigest, Bug::MissedCommit, Bug::LatestToken] {
        let is_caught = |seed| simulate(seed, 0.03, Some(bug), &mut Counts::default()).is_err();
        assert!((0..3000).any(is_caught), "{bug:?}");
    }
}
