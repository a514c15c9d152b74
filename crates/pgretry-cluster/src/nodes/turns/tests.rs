use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, timeout};

use super::{Turn, Turns};

const FOREVER: Duration = Duration::MAX;
const ALONE: u32 = 7;

/// Joins the queue, and checks that the call has to wait.
fn queue(turns: &Turns, called: Instant, conflicts: u32) -> BoxFuture<'_, Turn> {
    let mut waiting = turns.take("hot", called, conflicts, FOREVER).boxed();
    assert!((&mut waiting).now_or_never().is_none());
    waiting
}

fn take_now(turns: &Turns, conflicts: u32) -> Option<Turn> {
    tokio::task::unconstrained(turns.take("hot", Instant::now(), conflicts, FOREVER)).now_or_never()
}

/// A gate for one, and the turn that fills it.
fn narrow() -> (Turns, Turn) {
    let turns = Turns::default();
    take_now(&turns, 0).unwrap().end(true);
    let holder = take_now(&turns, 0).unwrap();
    (turns, holder)
}

#[tokio::test]
async fn without_conflicts_nobody_waits() {
    let turns = Turns::default();
    let running: Vec<_> = (0..1000).map_while(|_| take_now(&turns, 0)).collect();
    assert_eq!(running.len(), 1000);
}

#[tokio::test]
async fn the_oldest_call_goes_first() {
    let (turns, holder) = narrow();
    let now = Instant::now();
    let mut younger = queue(&turns, now + Duration::from_secs(1), 0);
    let older = queue(&turns, now, 0);
    drop(holder);
    assert!((&mut younger).now_or_never().is_none());
    drop(older.now_or_never().unwrap());
    assert!(younger.now_or_never().is_some());
}

#[tokio::test]
async fn successes_widen_the_gate_again() {
    let (turns, holder) = narrow();
    holder.end(false);
    for _ in 0..250 {
        take_now(&turns, 0).unwrap().end(false);
    }
    let running: Vec<_> = (0..100).map_while(|_| take_now(&turns, 0)).collect();
    assert_eq!(running.len(), 100);
}

#[tokio::test]
async fn a_call_that_keeps_losing_runs_alone() {
    let turns = Turns::default();
    let other = take_now(&turns, 0).unwrap();
    let loser = queue(&turns, Instant::now(), ALONE);
    other.end(false);
    let loser = loser.now_or_never().unwrap();
    assert!(take_now(&turns, 0).is_none());
    loser.end(false);
    assert!(take_now(&turns, 0).zip(take_now(&turns, 0)).is_some());
}

#[tokio::test]
async fn other_names_do_not_wait() {
    let (turns, _holder) = narrow();
    assert!(turns.take("cold", Instant::now(), 0, FOREVER).now_or_never().is_some());
}

#[tokio::test]
async fn a_dropped_waiter_gives_its_place_up_before_or_after_its_turn_comes() {
    let (turns, holder) = narrow();
    let [early, late, last] = [(); 3].map(|()| queue(&turns, Instant::now(), 0));
    drop(early);
    drop(holder);
    drop(late);
    assert!(last.now_or_never().is_some());
}

#[tokio::test]
async fn a_holder_that_never_leaves_blocks_nobody_for_good() {
    let (turns, _holder) = narrow();
    assert!(timeout(Duration::from_secs(60), queue(&turns, Instant::now(), 0)).await.is_ok());
}

#[tokio::test]
async fn a_call_that_has_waited_its_longest_passes_older_ones() {
    let (turns, _holder) = narrow();
    let mut older = queue(&turns, Instant::now(), 0);
    let _turn = turns.take("hot", Instant::now(), 0, Duration::from_millis(1)).await;
    assert!((&mut older).now_or_never().is_none());
}
