//! The troubles that a service meets, and the seeded jobs that it runs meanwhile.
//!
//! Times are in ticks, so that a machine that is too slow for one run can be given longer ones.

use fastrand::Rng;
use pgretry_testkit::Verb;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Trouble {
    /// Each round trip takes a tick, and a look at the server longer than any deadline.
    pub(super) slow_link: bool,
    pub(super) tight_deadlines: bool,
    /// There are three callers to a connection, and their work is slow.
    pub(super) busy_pool: bool,
    /// Some callers wait for a locked row, and give up.
    pub(super) dropped_futures: bool,
    /// The password changes once the pool is full.
    pub(super) stale_password: bool,
    pub(super) locked_tables: bool,
}

/// In ticks. Twice what the longest transaction takes on a slow link.
pub(super) const LONGEST_DEADLINE: u32 = 12;

pub(super) const POOL: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Patience {
    Endless,
    Deadline(u32),
    /// It needs the locked row, and its future is dropped after this long.
    Drops(u32),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Job {
    pub(super) id: i64,
    pub(super) verb: Verb,
    pub(super) patience: Patience,
    /// How long the server works on it.
    pub(super) ticks: u32,
}

impl Trouble {
    /// Each alone, and then as many together as leave the bare pool something to commit.
    pub(super) fn all() -> [Self; 7] {
        let none = Self::default();
        let crowded = Self { slow_link: true, busy_pool: true, locked_tables: true, ..none };
        [
            Self { slow_link: true, tight_deadlines: true, ..none },
            Self { busy_pool: true, ..none },
            Self { dropped_futures: true, ..none },
            Self { stale_password: true, busy_pool: true, ..none },
            Self { locked_tables: true, ..none },
            Self { stale_password: true, ..crowded },
            Self { dropped_futures: true, ..crowded },
        ]
    }

    /// The jobs of each caller, which runs them in turn.
    pub(super) fn callers(self, seed: u64) -> Vec<Vec<Job>> {
        let (callers, jobs) = match self {
            Self { dropped_futures: true, .. } => (POOL * 2, 7),
            Self { busy_pool: true, .. } => (POOL * 3, 3),
            // An interrupted job may keep its connection for a moment.
            _ => (1, 16),
        };
        let (mut rng, mut id) = (Rng::with_seed(seed), 0);
        let mut job = |turn| {
            id += 1;
            let verb = [Verb::Transaction, Verb::Transaction, Verb::Statement, Verb::Read];
            let patience = match self {
                Self { dropped_futures: true, .. } if turn < 5 => Patience::Drops(rng.u32(4..9)),
                Self { tight_deadlines: true, .. } if rng.u8(..4) == 0 => {
                    Patience::Deadline(rng.u32(1..5))
                }
                Self { tight_deadlines: true, .. } => {
                    Patience::Deadline(rng.u32(7..=LONGEST_DEADLINE))
                }
                _ => Patience::Endless,
            };
            let ticks = if self.busy_pool { rng.u32(2..8) } else { 0 };
            Job { id, verb: verb[rng.usize(..verb.len())], patience, ticks }
        };
        (0..callers).map(|_| (0..jobs).map(&mut job).collect()).collect()
    }
}
