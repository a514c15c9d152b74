//! The core alone.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use pgretry_core::{Breaker, Call, Effect, Ending, Plan, Policy, Step};

use crate::table::Table;

const CALLS: u32 = 20_000_000;

pub fn run() -> Result<Vec<Table>> {
    let policy = Policy::default();
    let mut breaker = Breaker::new(&policy);
    let started = Instant::now();
    for number in 0..u64::from(CALLS) {
        let now = black_box(Duration::from_micros(number));
        let mut call = Call::new(black_box(&policy), Plan::new(Effect::AtMostOnce), now, number);
        ensure!(matches!(call.next(now, &mut breaker), Step::Attempt(_)));
        black_box(&mut call).committed(now, &mut breaker);
        ensure!(matches!(call.next(now, &mut breaker), Step::Finish(Ending::Committed)));
    }
    let mut table = Table::new("core", "The core");
    table.set("A call that succeeds at once", "Time", format!("{:?}", started.elapsed() / CALLS));
    Ok(vec![table])
}
