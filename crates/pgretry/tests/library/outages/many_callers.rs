//! 200 callers, and a server that is gone for a while.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use pgretry::{BreakerState, Event, Outcome, Policy};
use pgretry_lab::{Fault, Injection, Plan, Point, ServerError, wait_until};
use pgretry_testkit::{
    Fixture, LONG_TIMEOUT, Pool, Sqlx, TokioPostgres, installed, patient, pooled_db,
};
use tokio::sync::RwLock;

const CALLERS: usize = 200;
const POOL: u32 = 10;

/// The state of things when the breaker opened.
#[derive(Clone, Copy, Debug)]
struct Opening {
    connections: u64,
    tasks: usize,
    resident_kib: Option<u64>,
}

#[derive(Default)]
struct Traffic {
    /// Each call holds it for reading.
    calls: RwLock<()>,
    paid: AtomicI64,
    stop: AtomicBool,
}

fn resident_kib() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status.split("VmRSS:").nth(1)?.split_whitespace().next()?.parse().ok()
}

async fn keep_paying<D: Pool>(db: pgretry::Db<D>, traffic: Arc<Traffic>) {
    while !traffic.stop.load(Relaxed) {
        let call = traffic.calls.read().await;
        match Fixture::pay(&db).await {
            Ok(_) => drop(traffic.paid.fetch_add(1, Relaxed)),
            Err(error) => assert_eq!(error.outcome(), Outcome::NotCommitted, "{error:?}"),
        }
        drop(call);
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// The server stays away until `periods` probes have failed.
async fn outage<D: Pool>(period: Duration, periods: usize) -> Vec<Opening> {
    let fixture = Arc::new(Fixture::new().await);
    let openings = Arc::new(Mutex::new(Vec::new()));
    let policy = Policy::builder().breaker_open_for(period).breaker_early_probe(false);
    let policy = policy
        .checkout_timeout(LONG_TIMEOUT)
        .step_timeout(LONG_TIMEOUT)
        .commit_timeout(LONG_TIMEOUT);
    let builder = fixture.builder::<D>(POOL).policy(policy.build().unwrap()).on_event({
        let (fixture, openings) = (fixture.clone(), openings.clone());
        move |event| {
            if let Event::Breaker { state: BreakerState::Open { .. }, .. } = event {
                openings.lock().unwrap().push(Opening {
                    connections: fixture.relay.connections(),
                    tasks: tokio::runtime::Handle::current().metrics().num_alive_tasks(),
                    resident_kib: resident_kib(),
                });
            }
        }
    });
    let db = installed(builder).await;
    let traffic = Arc::new(Traffic::default());
    let callers: Vec<_> =
        (0..CALLERS).map(|_| tokio::spawn(keep_paying(db.clone(), traffic.clone()))).collect();
    let mut most_connections = 0;
    let mut watch = async |what, done: &dyn Fn() -> bool| {
        let condition = || {
            most_connections = most_connections.max(fixture.relay.open_connections());
            std::future::ready(done())
        };
        wait_until(what, condition).await.unwrap();
    };
    let paid = || traffic.paid.load(Relaxed);
    watch("payments flow", &|| paid() > 0).await;

    // No commit is in flight, since a resolver would ignore the breaker.
    let quiet = traffic.calls.write().await;
    fixture.relay.set_down(true);
    let (began, before) = (Instant::now(), paid());
    drop(quiet);
    watch("the probes fail", &|| openings.lock().unwrap().len() > periods).await;
    fixture.relay.set_down(false);
    let (lasted, returned) = (began.elapsed(), Instant::now());
    let opened = openings.lock().unwrap().len();
    watch("a payment is made", &|| paid() > before).await;
    let resumed = returned.elapsed();
    watch("everyone is back", &|| paid() > before + CALLERS as i64).await;
    traffic.stop.store(true, Relaxed);
    for caller in callers {
        caller.await.unwrap();
    }

    let openings = openings.lock().unwrap().clone();
    println!(
        "{}: down for {lasted:.1?}, resumed after {resumed:.2?}, at most {most_connections} \
         connections, {openings:#?}",
        D::NAME
    );
    // Attempts that were under way when the breaker opened fall into the first period.
    for pair in openings[1..].windows(2) {
        assert_eq!(pair[1].connections - pair[0].connections, 1, "{openings:?}");
        assert!(pair[1].tasks < CALLERS + 2 * POOL as usize, "{openings:?}");
    }
    assert_eq!(openings.len(), opened, "the first probe after the outage must close the breaker");
    // The pool, a check beside it, and a few that the relay has not seen close yet.
    assert!(most_connections <= u64::from(2 * POOL + 2), "{most_connections}");
    assert_eq!(fixture.payments().await, paid());
    openings
}

#[tokio::test]
async fn the_server_sees_one_probe_for_each_open_period_from_sqlx() {
    outage::<Sqlx>(Duration::from_millis(400), 3).await;
}

#[tokio::test]
async fn the_server_sees_one_probe_for_each_open_period_from_deadpool() {
    outage::<TokioPostgres>(Duration::from_millis(400), 3).await;
}

#[tokio::test]
#[ignore = "takes 30 s, and measures the memory of the whole process"]
async fn memory_does_not_grow_in_an_outage_of_twenty_seconds() {
    let openings = outage::<Sqlx>(Duration::from_secs(5), 4).await;

    let resident = |at: usize| openings[at].resident_kib.expect("this test needs /proc");
    assert!(resident(4) < resident(1) + 1024, "{openings:?}");
}

/// sqlx's pool would retry this refusal by itself, many times a second.
fn starting_up(fixture: &Fixture) -> Injection {
    let error = ServerError::new("57P03", "the database system is starting up").fatal();
    fixture.relay.inject_with(Plan::new(Point::Connect, Fault::Error(error)).always())
}

#[tokio::test]
async fn a_probe_is_one_connection_even_where_the_pool_would_keep_trying() {
    let fixture = Fixture::new().await;
    let policy = patient().transient_attempts(1).breaker_min_attempts(1);
    let policy = policy.breaker_open_for(Duration::from_millis(1)).build().unwrap();
    let db = fixture.builder::<Sqlx>(1).policy(policy).build().unwrap();
    fixture.relay.set_down(true);
    Fixture::pay(&db).await.unwrap_err();
    fixture.relay.set_down(false);
    let refusals = starting_up(&fixture);
    wait_until("a probe is due", async || db.breaker() == BreakerState::HalfOpen).await.unwrap();

    Fixture::pay(&db).await.unwrap_err();

    assert_eq!(refusals.fired(), 1);
}

#[tokio::test]
async fn a_dead_server_gets_one_connection_for_all_the_calls_that_wait_on_it() {
    let fixture = Fixture::new().await;
    let db = pooled_db::<Sqlx>(&fixture, patient().transient_attempts(1)).await;
    let refusals = starting_up(&fixture);
    fixture.relay.cut_all();
    Fixture::pay(&db).await.unwrap_err();
    Fixture::pay(&db).await.unwrap_err();
    let before = refusals.fired();

    let calls = join_all((0..20).map(|_| Fixture::pay(&db))).await;

    assert!(calls.iter().all(Result::is_err));
    assert_eq!(refusals.fired() - before, 1);
}
