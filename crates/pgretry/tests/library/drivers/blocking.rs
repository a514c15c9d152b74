//! The blocking `Db`: which thread runs what, and what a runtime around it changes.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Once, RwLock, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use diesel::Connection;
use pgretry::blocking::{Builder, Db};
use pgretry::{Event, FailureKind, Outcome, PolicyBuilder, Witness};
use pgretry_lab::{Cluster, Fault, Plan, Point, ServerError, wait_until};
use pgretry_testkit::{
    Blocking, DieselManager, End, Fixture, NEVER, PAY, PostgresManager, fast, hasty, question,
    widening,
};
use tokio::runtime::{self, Handle, Runtime};

const PID: &str = "SELECT pg_backend_pid()::bigint";

macro_rules! on_both {
    ($($test:ident),+ $(,)?) => {
        mod with_diesel { $(#[test] fn $test() { super::$test::<super::DieselManager>() })+ }
        mod with_postgres { $(#[test] fn $test() { super::$test::<super::PostgresManager>() })+ }
    };
}

on_both!(
    the_closure_runs_on_the_callers_thread_with_no_runtime,
    a_lost_commit_or_reply_leaves_one_row,
    each_verb_is_rerun_after_a_conflict,
    a_key_is_replayed,
    an_outage_is_outlasted,
    a_commit_that_never_answers_ends_in_time,
    a_ticket_is_settled_later,
    a_deadline_ends_the_statement_and_no_commit_follows,
    an_attempt_whose_time_is_up_does_not_start_its_closure,
    a_nested_write_is_refused_and_nested_attempts_do_not_multiply,
    a_panic_reaches_the_caller_and_leaves_a_clean_pool,
    it_works_in_and_around_runtimes,
    many_threads_share_one_db,
    a_discarded_connection_is_replaced_for_those_who_wait,
    calls_that_give_up_on_a_busy_pool_leave_no_crowd_of_threads,
    a_listener_can_store_an_answer_through_a_db,
    a_listener_that_blocks_holds_up_the_settler_and_no_call,
    a_tenants_role_and_settings_outlive_neither_a_call_nor_a_panic,
    a_refused_login_is_not_retried,
    the_idle_connections_to_a_demoted_node_go_at_once,
    a_session_that_a_panic_leaves_in_a_role_is_closed,
    an_aborted_transaction_and_a_replay_keep_their_connection,
);

/// A fixture whose relay runs on another thread, so that the test's own has no runtime.
struct Stage {
    fixture: Fixture,
    runtime: Runtime,
}

impl Stage {
    fn new() -> Self {
        let runtime = with_workers();
        Self { fixture: runtime.block_on(Fixture::new()), runtime }
    }

    fn builder<M: Blocking>(&self, size: u32, policy: PolicyBuilder) -> Builder<M> {
        let url = self.fixture.relay.url();
        let builder = Db::builder(M::pool(&url, size), M::at(&url));
        builder.schema(&self.fixture.schema).policy(policy.build().unwrap())
    }

    fn db<M: Blocking>(&self, size: u32, policy: PolicyBuilder) -> Db<M> {
        let db = self.builder(size, policy).build().unwrap();
        db.install().unwrap();
        db
    }

    fn payments(&self) -> i64 {
        self.runtime.block_on(self.fixture.payments())
    }
}

fn with_workers() -> Runtime {
    runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
}

/// Returns the number of the attempt that paid.
fn pay<M: Blocking>(db: &Db<M>) -> Result<u32, pgretry::Error<M::QueryError>> {
    db.transaction(|tx| M::execute(tx, PAY).map(|()| tx.attempt()))
}

fn conflict() -> Fault {
    Fault::Error(ServerError::new("40001", "could not serialize access"))
}

fn the_closure_runs_on_the_callers_thread_with_no_runtime<M: Blocking>() {
    let stage = Stage::new();
    let db = stage.db::<M>(1, fast());
    let threads = Rc::new(RefCell::new(Vec::new()));
    stage.fixture.relay.inject(Point::statement(PAY), conflict());

    let value = db.transaction(|tx| {
        assert!(Handle::try_current().is_err());
        threads.borrow_mut().push(thread::current().id());
        M::execute(tx, PAY).map(|()| Rc::new(tx.attempt()))
    });

    assert_eq!((*value.unwrap(), stage.payments()), (2, 1));
    assert_eq!(*threads.borrow(), [thread::current().id(); 2]);
    assert_eq!(db.pool().max_size(), 1);
    assert_eq!(db.inspect()[0].as_ref().unwrap().witness, Ok(Witness::Ledger));
    db.install_for(&["postgres"]).unwrap();
    assert_eq!(db.prune().unwrap(), 0);
}

fn a_lost_commit_or_reply_leaves_one_row<M: Blocking>() {
    for witness in [Witness::Ledger, Witness::Xid] {
        for (fault, attempts) in [(Fault::CutBefore, 2), (Fault::CutAfter, 1)] {
            let stage = Stage::new();
            let db = stage.builder::<M>(1, fast()).witness(witness).build().unwrap();
            db.install().unwrap();
            let cut = stage.fixture.relay.inject(Point::Commit, fault);

            assert_eq!(pay(&db).unwrap(), attempts, "with {witness}");
            assert_eq!((cut.fired(), stage.payments()), (1, 1));
        }
    }
}

fn each_verb_is_rerun_after_a_conflict<M: Blocking>() {
    let stage = Stage::new();
    let db = stage.db::<M>(1, fast());
    let count = "SELECT count(*) FROM payment";
    let faults =
        [PAY, count].map(|sql| stage.fixture.relay.inject(Point::statement(sql), conflict()));

    db.with().sql(PAY).statement(|conn| M::execute(conn, PAY)).unwrap();
    let counted = db.read(|conn| M::number(conn, count)).unwrap();
    let declined = db.with_error::<anyhow::Error>().transaction(|tx| {
        M::execute(tx, PAY)?;
        Err::<(), _>(anyhow!("declined"))
    });

    assert_eq!((counted, faults.map(|fault| fault.fired())), (1, [1, 1]));
    assert_eq!((End::of(&declined), stage.payments()), (End::Own, 1));
}

fn a_key_is_replayed<M: Blocking>() {
    let stage = Stage::new();
    let db = stage.db::<M>(1, fast());
    let cut = stage.fixture.relay.inject(Point::Commit, Fault::CutAfter);
    let sql = format!("{PAY} RETURNING n");

    let [first, again] = [(); 2].map(|()| db.keyed("k", |tx| M::number(tx, &sql)).unwrap());

    assert_eq!((first.value, first.replayed, again.value, again.replayed), (1, false, 1, true));
    assert_eq!(db.look_up_key("k").unwrap().unwrap().result.as_deref(), Some("1"));
    assert_eq!((cut.fired(), stage.payments()), (1, 1));
}

fn an_outage_is_outlasted<M: Blocking>() {
    let stage = Stage::new();
    let db = stage.db::<M>(1, fast().transient_attempts(1000));
    let relay = &stage.fixture.relay;
    let down = relay.inject_with(Plan::new(Point::Connect, Fault::CutBefore).times(6));
    relay.inject(Point::statement(PAY), Fault::CutAfter);

    assert!(pay(&db).unwrap() > 1);

    assert_eq!((down.fired(), stage.payments()), (6, 1));
}

fn a_commit_that_never_answers_ends_in_time<M: Blocking>() {
    for (fault, attempts) in [(Fault::Silence, 2), (Fault::SilenceAfter, 1)] {
        let stage = Stage::new();
        stage.db::<M>(1, fast());
        // The silent connection keeps its place in the pool.
        let policy = fast().commit_timeout(Duration::from_millis(500));
        let db = stage.builder::<M>(4, policy).build().unwrap();
        let silence = stage.fixture.relay.inject(Point::Commit, fault);

        assert!(pay(&db).unwrap() >= attempts);

        assert_eq!((silence.fired(), stage.payments()), (1, 1));
    }
}

fn a_ticket_is_settled_later<M: Blocking>() {
    let stage = Stage::new();
    let db = stage.db::<M>(1, hasty());
    let relay = &stage.fixture.relay;
    relay.inject(Point::Commit, Fault::CutAfter);
    let unheard =
        relay.inject_with(Plan::new(question(Witness::Ledger), Fault::CutBefore).always());

    let paid = pay(&db);
    assert!(!db.until_settled(Duration::from_millis(1)));
    unheard.cancel();

    assert_eq!(End::of(&paid), End::IN_DOUBT);
    let ticket = paid.unwrap_err().failure().unwrap().ticket().unwrap().clone();
    let later = stage.db::<M>(1, fast());
    assert_eq!(later.resolve(&ticket).unwrap(), Outcome::Committed);
    assert_eq!(later.inquire(&ticket).outcome(), Outcome::Committed);
    assert_eq!(later.settle(&ticket).outcome(), Outcome::Committed);
    assert!(later.until_settled(NEVER));
}

fn a_deadline_ends_the_statement_and_no_commit_follows<M: Blocking>() {
    let stage = Stage::new();
    let db = stage.db::<M>(2, fast());
    let too_late = End::not_committed(FailureKind::DeadlineExceeded);

    for in_server in [true, false] {
        for deadline in widening() {
            let paid = Cell::new(false);
            let ended = db.with().deadline(deadline).transaction(|tx| {
                M::execute(
                    tx,
                    &format!("{PAY}; SET LOCAL idle_in_transaction_session_timeout = 0"),
                )?;
                paid.set(true);
                if in_server {
                    M::execute(tx, "SELECT pg_sleep(3600)")?;
                }
                thread::sleep(deadline);
                Ok(())
            });
            assert_eq!((End::of(&ended), stage.payments()), (too_late, 0));
            if paid.get() {
                break;
            }
        }
    }
    assert_eq!(pay(&db).unwrap(), 1);
}

/// The thread is held up after BEGIN was answered, so that one poll sees both that and the timer.
fn an_attempt_whose_time_is_up_does_not_start_its_closure<M: Blocking>() {
    use tracing::span::Id;
    use tracing::subscriber::with_default;
    use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

    struct Stall(Box<dyn Fn() + Send + Sync>);
    impl<S: tracing::Subscriber> Layer<S> for Stall {
        fn on_enter(&self, _: &Id, _: Context<'_, S>) {
            (self.0)();
        }
    }

    for limit in widening() {
        let stage = Arc::new(Stage::new());
        let db = stage.db::<M>(2, fast());
        stage.fixture.relay.record();
        let (watched, once) = (stage.clone(), Once::new());
        let stall = Stall(Box::new(move || {
            if watched.fixture.relay.statements().iter().any(|sql| sql.starts_with("BEGIN;")) {
                once.call_once(|| thread::sleep(limit * 2));
            }
        }));
        let runs = Cell::new(0);

        let attempt = with_default(tracing_subscriber::registry().with(stall), || {
            db.with().attempt_timeout(limit).transaction(|tx| {
                runs.set(runs.get() + 1);
                Ok(tx.attempt())
            })
        });

        if (attempt.ok(), runs.get()) == (Some(2), 1) {
            break;
        }
    }
}

fn a_nested_write_is_refused_and_nested_attempts_do_not_multiply<M: Blocking>() {
    let stage = Stage::new();
    let db = stage.db::<M>(2, fast().conflict_attempts(3));
    let reads = Cell::new(0);

    let ended = db.with_error::<anyhow::Error>().transaction(|_| {
        ensure!(End::of(&pay(&db)) == End::not_committed(FailureKind::Nested));
        Ok(db.read(|conn| {
            reads.set(reads.get() + 1);
            M::execute(conn, "DO $$ BEGIN RAISE serialization_failure; END $$")
        })?)
    });

    assert_eq!(End::of(&ended), End::not_committed(FailureKind::Exhausted));
    assert_eq!((reads.get(), stage.payments()), (3, 0));
}

fn a_panic_reaches_the_caller_and_leaves_a_clean_pool<M: Blocking>() {
    let stage = Stage::new();
    let db = stage.db::<M>(1, fast());

    let call = || db.transaction(|tx| M::execute(tx, PAY).map(|()| resume_unwind(Box::new(7))));

    assert_eq!(catch_unwind(AssertUnwindSafe(call)).unwrap_err().downcast_ref(), Some(&7));
    // A transaction that was left open would swallow this write.
    db.read(|conn| M::execute(conn, PAY)).unwrap();
    assert_eq!(stage.payments(), 1);
}

fn it_works_in_and_around_runtimes<M: Blocking>() {
    let stage = Stage::new();
    stage.db::<M>(1, fast());
    let single = runtime::Builder::new_current_thread().build().unwrap();
    let mut paid = 0;

    for (runtime, is_single) in [(with_workers(), false), (single, true)] {
        // Each has a `Db` of its own, which it also drops there. One task may be polled only so
        // often, so it makes many calls.
        let calls = || {
            let db = stage.builder::<M>(1, fast()).build().unwrap();
            move || {
                db.install().unwrap();
                (0..20).fold(End::Ok, |_, _| End::of(&pay(&db)))
            }
        };
        let (beside, in_task, in_main) = (calls(), calls(), calls());
        let ends = runtime.block_on(async {
            let beside = tokio::task::spawn_blocking(beside).await.unwrap();
            [beside, tokio::spawn(async move { in_task() }).await.unwrap(), in_main()]
        });

        let refused = is_single && M::NAME == "postgres";
        let inside = if refused { End::not_committed(FailureKind::Setup) } else { End::Ok };
        paid += if refused { 20 } else { 60 };
        assert_eq!((ends, stage.payments()), ([End::Ok, inside, inside], paid));
    }
}

fn many_threads_share_one_db<M: Blocking>() {
    let stage = Stage::new();
    let db = stage.db::<M>(3, fast().retry_window(NEVER));
    let cuts = [(Fault::CutBefore, 1), (Fault::CutAfter, 2)].map(|(fault, seed)| {
        stage.fixture.relay.inject_with(Plan::new(Point::Commit, fault).chance(0.1, seed))
    });

    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| (0..15).for_each(|_| assert_eq!(End::of(&pay(&db)), End::Ok)));
        }
    });

    assert_eq!((cuts.map(|cut| cut.fired() > 0), stage.payments()), ([true; 2], 120));
}

fn a_discarded_connection_is_replaced_for_those_who_wait<M: Blocking>() {
    let stage = Stage::new();
    let db = stage.db::<M>(1, fast());

    let call = || db.read::<(), _>(|_| resume_unwind(Box::new(())));
    assert!(catch_unwind(AssertUnwindSafe(call)).is_err());

    let has_new = async || db.pool().state().idle_connections == 1;
    stage.runtime.block_on(wait_until("the pool has opened another", has_new)).unwrap();
}

fn calls_that_give_up_on_a_busy_pool_leave_no_crowd_of_threads<M: Blocking>() {
    #[derive(Debug)]
    struct Checkouts(Arc<AtomicU32>);
    impl r2d2::HandleEvent for Checkouts {
        fn handle_checkout(&self, _: r2d2::event::CheckoutEvent) {
            self.0.fetch_add(1, SeqCst);
        }
    }

    let (stage, checkouts) = (Stage::new(), Arc::<AtomicU32>::default());
    let (url, counter) = (stage.fixture.relay.url(), Box::new(Checkouts(checkouts.clone())));
    let pool = r2d2::Pool::builder().max_size(1).connection_timeout(NEVER).event_handler(counter);
    let builder = Db::builder(pool.build_unchecked(M::at(&url)), M::at(&url));
    let db = builder.schema(&stage.fixture.schema).policy(fast().build().unwrap()).build().unwrap();
    pay(&db).unwrap();
    let held = db.pool().get().unwrap();
    for _ in 0..40 {
        db.with().deadline(Duration::from_millis(5)).read(|_| Ok(())).unwrap_err();
    }
    checkouts.store(0, SeqCst);

    drop(held);
    (0..3).for_each(|_| assert_eq!(pay(&db).unwrap(), 1));

    // Each thread that still waited has taken the connection once.
    assert!(checkouts.load(SeqCst) < 10, "{checkouts:?}");
}

/// A ticket of no database, whose answer comes at once.
fn foreign_ticket(token: u32) -> pgretry::Ticket {
    use sha2::{Digest, Sha256};

    let body = format!("pgr1.l.{:032}.4102444800.{token:032}", 0);
    let sum = u32::from_be_bytes(*Sha256::digest(&body).first_chunk().unwrap());
    format!("{body}.{sum:08x}").parse().unwrap()
}

fn a_listener_can_store_an_answer_through_a_db<M: Blocking>() {
    let stage = Stage::new();
    // It has yet to look at its node, which takes pgretry's own thread.
    let store = stage.builder::<M>(1, fast()).build().unwrap();
    let (stored, heard) = mpsc::channel();
    let listener = move |_: Event<'_>| stored.send(End::of(&pay(&store))).unwrap();
    let db = stage.builder::<M>(1, fast()).on_event(listener).build().unwrap();

    thread::spawn(move || db.settle(&foreign_ticket(0)));

    assert_eq!((heard.recv_timeout(Duration::from_secs(60)), stage.payments()), (Ok(End::Ok), 1));
}

fn a_listener_that_blocks_holds_up_the_settler_and_no_call<M: Blocking>() {
    let stage = Stage::new();
    let (gate, listening) = (Arc::new(RwLock::new(())), Arc::<AtomicU32>::default());
    let closed = gate.write().unwrap();
    let (waits_for, counts) = (gate.clone(), listening.clone());
    let listener = move |_: Event<'_>| {
        counts.fetch_add(1, SeqCst);
        drop(waits_for.read());
    };
    let db = &stage.builder::<M>(1, fast()).on_event(listener).build().unwrap();

    thread::scope(|scope| {
        let closed = closed;
        for token in 0..8 {
            scope.spawn(move || db.settle(&foreign_ticket(token)));
        }
        let four_listen = async || listening.load(SeqCst) >= 4;
        stage.runtime.block_on(wait_until("four listen", four_listen)).unwrap();
        // Time enough for a fifth.
        db.transaction(|tx| M::execute(tx, &format!("{PAY}; SELECT pg_sleep(1)"))).unwrap();
        assert_eq!((listening.load(SeqCst), stage.payments()), (4, 1));
        drop(closed);
    });

    assert_eq!(listening.load(SeqCst), 8);
}

fn a_tenants_role_and_settings_outlive_neither_a_call_nor_a_panic<M: Blocking>() {
    let stage = Stage::new();
    let db = stage.db::<M>(1, fast());
    let tenant = || db.with().role("pg_monitor").set_local("app.tenant", 7);
    let marks = "SELECT (current_user <> session_user)::int + \
                 count(nullif(current_setting('app.tenant', true), ''))";
    let marks = |conn: &mut M::Connection| M::number(conn, marks);

    let inside = [
        tenant().read(marks).unwrap(),
        tenant().statement(marks).unwrap(),
        tenant().transaction(|tx| marks(tx)).unwrap(),
        tenant().keyed("k", |tx| marks(tx)).unwrap().value,
    ];
    assert_eq!((inside, db.read(marks).unwrap()), ([2; 4], 0));

    let call = || tenant().read::<(), _>(|_| resume_unwind(Box::new(())));
    assert!(catch_unwind(AssertUnwindSafe(call)).is_err());
    assert_eq!(marks(&mut db.pool().get().unwrap()).unwrap(), 0);
}

fn a_session_that_a_panic_leaves_in_a_role_is_closed<M: Blocking>() {
    let runtime = with_workers();
    let cluster = runtime.block_on(Cluster::start()).unwrap();
    let admin = runtime.block_on(cluster.connect()).unwrap();
    let run = |sql| runtime.block_on(admin.batch_execute(sql)).unwrap();
    run("CREATE USER app IN ROLE pg_monitor");
    let url = cluster.url().replace("//postgres", "//app");
    let db = Db::new(M::pool(&url, 1), M::at(&url));
    let session = || M::number(&mut db.pool().get().unwrap(), PID).unwrap();

    for server in ["", "REVOKE EXECUTE ON FUNCTION pg_terminate_backend FROM PUBLIC"] {
        run(server);
        let before = session();
        let left_aborted = |conn: &mut M::Connection| {
            M::execute(conn, "SET ROLE pg_monitor")?;
            M::execute(conn, "BEGIN; SELECT 1 / 0").unwrap_err();
            resume_unwind(Box::new(()))
        };

        assert!(catch_unwind(AssertUnwindSafe(|| db.read::<(), _>(left_aborted))).is_err());

        assert_ne!(session(), before, "{server}");
    }
}

fn an_aborted_transaction_and_a_replay_keep_their_connection<M: Blocking>() {
    let stage = Stage::new();
    let db = stage.db::<M>(1, fast());
    let first = db.keyed("k", |tx| M::number(tx, PID)).unwrap();

    let aborted = db.transaction(|tx| Ok(M::execute(tx, "SELECT 1 / 0").is_err()));
    let again = db.keyed("k", |tx| M::number(tx, PID)).unwrap();

    assert_eq!(End::of(&aborted), End::not_committed(FailureKind::AbortedTransaction));
    assert_eq!(
        (again.replayed, db.read(|conn| M::number(conn, PID)).unwrap()),
        (true, first.value)
    );
}

fn the_idle_connections_to_a_demoted_node_go_at_once<M: Blocking>() {
    let stage = Stage::new();
    let db = stage.db::<M>(8, fast());
    for mut conn in [(); 8].map(|()| db.pool().get().unwrap()) {
        M::execute(&mut conn, "SET default_transaction_read_only = on").unwrap();
    }

    let attempts = pay(&db).unwrap();

    assert!((2..8).contains(&attempts), "{attempts}");
    assert_eq!(stage.payments(), 1);
}

fn a_refused_login_is_not_retried<M: Blocking>() {
    let stage = Stage::new();
    for (login, code) in [("nobody_at_all@{}/postgres", "28000"), ("postgres@{}/nowhere", "3D000")]
    {
        let url =
            format!("postgres://{}", login.replace("{}", &stage.fixture.relay.addr().to_string()));

        let paid = pay(&Db::new(M::pool(&url, 1), M::at(&url))).unwrap_err();

        let failure = paid.failure().unwrap();
        assert_eq!((failure.sqlstate(), failure.attempts()), (Some(code), 1), "{failure}");
    }
}

#[test]
fn a_nested_transaction_is_a_savepoint() {
    let stage = Stage::new();
    let fails = format!("{PAY}; SELECT 1 / 0");

    let with_diesel = stage.db::<DieselManager>(1, fast()).transaction(|tx| {
        tx.transaction(|conn| DieselManager::execute(conn, &fails)).unwrap_err();
        tx.transaction(|conn| DieselManager::execute(conn, PAY))
    });
    let with_postgres = stage.db::<PostgresManager>(1, fast()).transaction(|tx| {
        tx.transaction(|tx| tx.batch_execute(&fails)).unwrap_err();
        tx.transaction(|tx| tx.batch_execute(PAY))
    });

    assert_eq!((End::of(&with_diesel), End::of(&with_postgres)), (End::Ok, End::Ok));
    assert_eq!(stage.payments(), 2);
}

#[test]
fn diesel_commits_nothing_while_a_savepoint_is_open_and_notices_a_commit_of_the_closures() {
    use diesel::connection::{AnsiTransactionManager, TransactionManager};

    let stage = Stage::new();
    let db = stage.db::<DieselManager>(1, fast());

    let left_open = db.transaction(|tx| {
        AnsiTransactionManager::begin_transaction(&mut **tx)?;
        DieselManager::execute(tx, PAY)
    });
    assert_eq!(End::of(&left_open), End::not_committed(FailureKind::AbortedTransaction));
    assert_eq!(stage.payments(), 0);

    let ended =
        db.transaction(|tx| DieselManager::execute(tx, &format!("{PAY}; COMMIT; SELECT 1 / 0")));
    assert_eq!(End::of(&ended), End::Failed(FailureKind::TransactionEnded, Outcome::Unknown));
    assert_eq!(stage.payments(), 1);
}

#[test]
fn a_url_that_libpq_cannot_read_is_refused_without_its_password() {
    let stage = Stage::new();
    let url = format!("postgres://app:hunter%zz@{}/postgres", stage.fixture.relay.addr());
    let db = Db::new(DieselManager::pool(&url, 1), DieselManager::at(&url));

    let paid = pay(&db);

    assert_eq!(End::of(&paid), End::not_committed(FailureKind::Setup));
    assert!(!format!("{paid:?}").contains("hunter"), "{paid:?}");
}
