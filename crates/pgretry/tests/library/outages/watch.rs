//! A node that has gone is left, and one that is only slow is not.

use std::time::Duration;

use futures_util::future::join_all;
use pgretry::{BreakerState, Db, PolicyBuilder, Witness};
use pgretry_lab::{Cluster, Fault, Point, Replication, wait_until};
use pgretry_testkit::{
    Addresses, DieselBb8, DieselDeadpool, End, Fixture, LONG_TIMEOUT, LOSSES, Loss, NEVER, PAY,
    Pair, Pool, Queries, SeaOrm, Sqlx, TokioPostgres, Verb, connect_to, patient, run, transact,
};
use tokio::sync::Barrier;
use tokio::time::timeout;

const MOMENT: Duration = Duration::from_millis(300);
const HANGS: Duration = LONG_TIMEOUT;

/// No timer can come to the test's aid.
fn by_evidence_alone() -> PolicyBuilder {
    let policy = patient().step_timeout(NEVER).checkout_timeout(NEVER).commit_timeout(NEVER);
    policy.silence_timeout(NEVER).retry_window(NEVER)
}

/// It has made a call, and so has an idle connection.
async fn db_on<D: Pool>(pair: &Pair, policy: PolicyBuilder) -> Db<D> {
    // SeaORM keeps a silent connection's place in its pool.
    let mut pools = pair.relays.iter().map(|relay| D::open(&relay.url(), 8));
    let first = Db::builder(pools.next().unwrap()).policy(policy.build().unwrap());
    let db = pools.fold(first, |builder, pool| builder.node(pool)).build().unwrap();
    transact(db.with(), "SELECT 1").await.is(End::Ok, 1);
    db
}

/// One call meets the loss in its work, one at its commit, one in a read, and one starts after it.
async fn calls_move<D: Pool>(pair: &Pair, loss: &Barrier) {
    let db = db_on::<D>(pair, by_evidence_alone()).await;
    let ready = Barrier::new(4);
    let meet_loss = async || {
        ready.wait().await;
        ready.wait().await;
    };
    let call = |last: Option<&'static str>| {
        db.transaction(async move |tx| {
            D::execute(tx, "INSERT INTO t VALUES (1)").await?;
            if tx.attempt() == 1 {
                meet_loss().await;
            }
            match last {
                Some(sql) => D::execute(tx, sql).await,
                None => Ok(()),
            }
        })
    };
    let is_first = std::sync::atomic::AtomicBool::new(true);
    let read = db.read(async |conn| {
        if is_first.swap(false, std::sync::atomic::Ordering::SeqCst) {
            meet_loss().await;
        }
        D::execute_on(conn, "SELECT 1").await
    });
    let later = async {
        ready.wait().await;
        loss.wait().await;
        loss.wait().await;
        ready.wait().await;
        transact(db.with(), "INSERT INTO t VALUES (1)").await.end
    };
    let ends = tokio::join!(
        timeout(HANGS, async { End::of(&call(Some("SELECT 1")).await) }),
        timeout(HANGS, async { End::of(&call(None).await) }),
        timeout(HANGS, async { End::of(&read.await) }),
        timeout(HANGS, later),
    );
    let ends = [ends.0, ends.1, ends.2, ends.3].map(Result::ok);
    assert_eq!(ends, [Some(End::Ok); 4], "{}", D::NAME);
}

async fn calls_move_with_every_driver(addresses: Addresses, loss: Loss) {
    let pair = Pair::start(addresses).await;
    let moment = Barrier::new(6);
    let failover = async {
        moment.wait().await;
        let demoted = pair.lose_primary(loss).await;
        moment.wait().await;
        pair.until_watched().await;
        pair.promote().await;
        demoted
    };
    let all = async {
        tokio::join!(
            failover,
            Box::pin(calls_move::<Sqlx>(&pair, &moment)),
            Box::pin(calls_move::<TokioPostgres>(&pair, &moment)),
            Box::pin(calls_move::<DieselDeadpool>(&pair, &moment)),
            Box::pin(calls_move::<DieselBb8>(&pair, &moment)),
            Box::pin(calls_move::<SeaOrm>(&pair, &moment)),
        )
    };
    all.await;
    assert_eq!(Pair::ids_on(&pair.new).await, ["1"; 15].join(" "), "{loss:?}");
}

#[tokio::test]
async fn calls_leave_a_lost_primary_among_several_hosts() {
    join_all(LOSSES.map(|loss| calls_move_with_every_driver(Addresses::List, loss))).await;
}

#[tokio::test]
async fn calls_leave_a_lost_primary_behind_one_address() {
    join_all(LOSSES.map(|loss| calls_move_with_every_driver(Addresses::One, loss))).await;
}

#[tokio::test]
async fn a_writer_that_is_back_ends_the_open_time_unless_the_policy_says_no() {
    let pair = Pair::start(Addresses::One).await;
    let policy = |is_early| {
        let policy = by_evidence_alone().breaker_min_attempts(1).breaker_threshold(0.01);
        policy.breaker_open_for(NEVER / 2).breaker_early_probe(is_early)
    };
    let early = db_on::<TokioPostgres>(&pair, policy(true)).await;
    let late = db_on::<TokioPostgres>(&pair, policy(false)).await;
    let is_open = |db: &Db<_>| matches!(db.breaker(), BreakerState::Open { .. });
    pair.old.stop().await.unwrap();
    let outage = async {
        wait_until("both open", async || is_open(&early) && is_open(&late)).await.unwrap();
        // A writer counts as back only if it was missed. The second look starts once the first has failed.
        pair.until_watched().await;
        pair.until_watched().await;
        pair.old.restart().await.unwrap();
    };

    let calls = async {
        tokio::select! {
            ran = transact(early.with(), "INSERT INTO t VALUES (1)") => ran.is(End::Ok, 1).end,
            ran = transact(late.with(), "INSERT INTO t VALUES (2)") => panic!("{ran:?}"),
        }
    };
    timeout(HANGS, async { tokio::join!(outage, calls) }).await.unwrap();

    assert_eq!((is_open(&late), &*Pair::ids_on(&pair.old).await), (true, "1"));
}

#[tokio::test]
async fn an_old_primary_that_comes_back_writable_gets_no_work() {
    let case = async |addresses| {
        let pair = Pair::start(addresses).await;
        let db = db_on::<TokioPostgres>(&pair, by_evidence_alone()).await;
        pair.old.stop().await.unwrap();
        let promotion = async {
            pair.until_watched().await;
            pair.promote().await;
        };
        tokio::join!(transact(db.with(), "INSERT INTO t VALUES (1)"), promotion);
        pair.old.restart().await.unwrap();
        pair.unfence_old().await;
        // The pool is trusted for a moment after each look, and this one has been idle since.
        tokio::time::sleep(MOMENT).await;
        let first = &pair.relays[0];
        first.lead_to(&pair.old.url()).unwrap();
        pair.new.stop().await.unwrap();

        let before = first.connections();
        let comeback = async {
            wait_until("it is passed over", async || first.connections() > before + 5)
                .await
                .unwrap();
            pair.new.restart().await.unwrap();
            if addresses == Addresses::One {
                first.lead_to(&pair.new.url()).unwrap();
            }
        };
        tokio::join!(transact(db.with(), "INSERT INTO t VALUES (2)"), comeback);

        assert_eq!(Pair::ids_on(&pair.old).await, "", "{addresses:?}");
        assert_eq!(Pair::ids_on(&pair.new).await, "1 2");
    };
    join_all([Addresses::List, Addresses::One].map(case)).await;
}

#[tokio::test]
async fn a_link_that_has_died_is_left_while_its_node_lives() {
    let case = async |(point, fault): (Point, Fault)| {
        let is_in_work = point != Point::Commit;
        let fixture = Fixture::in_database(&format!("dead_link_{}", fastrand::u64(..))).await;
        let policy = by_evidence_alone().silence_timeout(MOMENT);
        let db = fixture.db_with::<Sqlx>(Witness::Ledger, policy).await;
        fixture.sql("CREATE TABLE payment (n bigint DEFAULT 1)").await;
        let runs = if fault == Fault::Silence { 2 } else { 1 };
        let silence = fixture.relay.inject(point, fault);
        let ending = async {
            silence.wait().await;
            if is_in_work {
                let end = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
                    WHERE datname = current_database() AND xact_start < now()";
                fixture.sql(end).await;
            }
            // An idle session of the same role could be the call's, had the closure ended its transaction.
            drop(
                fixture.direct.batch_execute("SELECT pg_terminate_backend(pg_backend_pid())").await,
            );
        };

        let (ran, ()) =
            timeout(HANGS, async { tokio::join!(transact(db.with(), PAY), ending) }).await.unwrap();

        ran.is(End::Ok, runs);
        assert_eq!(connect_to(&fixture.url).await.count("payment").await, 1);
    };
    let cases = [
        (Point::statement("payment"), Fault::Silence),
        (Point::Commit, Fault::Silence),
        (Point::Commit, Fault::SilenceAfter),
    ];
    join_all(cases.map(case)).await;
}

#[tokio::test]
async fn slow_work_is_left_alone() {
    let primary = Cluster::start().await.unwrap();
    let fixture = Fixture::at(&primary.url()).await;
    fixture.sql("CREATE TABLE locked ()").await;
    let policy = pgretry::Policy::builder().silence_timeout(2 * MOMENT).build().unwrap();
    let db = Fixture::warm(fixture.builder::<Sqlx>(4).policy(policy)).await;
    let standby = primary.standby(Replication::Synchronous).await.unwrap();
    let holder = fixture.holding("SET LOCAL synchronous_commit = local; LOCK locked").await;
    standby.stop().await.unwrap();
    let released = tokio::sync::Notify::new();
    let pausing = db.transaction(async |tx| {
        assert_eq!(tx.attempt(), 1);
        released.notified().await;
        Ok(())
    });
    let relief = async {
        let before = fixture.relay.round_trips();
        wait_until("many looks", async || fixture.relay.round_trips() > before + 45).await.unwrap();
        assert!(fixture.relay.open_connections() <= 4 + 4);
        standby.restart().await.unwrap();
        holder.run("ROLLBACK").await;
        released.notify_one();
    };

    let (committing, working, reading, pausing, ()) = tokio::join!(
        transact(db.with(), PAY),
        transact(db.with(), "TABLE locked"),
        run(db.with(), Verb::Read, "TABLE locked"),
        pausing,
        relief,
    );

    for ran in [committing, working, reading] {
        ran.is(End::Ok, 1);
    }
    assert_eq!((End::of(&pausing), fixture.payments().await), (End::Ok, 1));
}
