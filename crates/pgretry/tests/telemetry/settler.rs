//! Tickets that calls leave behind are settled in the background, judged by the rows.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use futures_util::future::join_all;
use pgretry::{Outcome, PolicyBuilder, Ticket, WhyUnknown, Witness};
use pgretry_lab::{Cluster, Fault, Injection, Plan, Point, Relay, wait_until};
use pgretry_testkit::fast;
use sha2::{Digest, Sha256};
use tracing::Level;

use crate::fixture::{Db, TelemetryFixture, call, pay};

const SETTLED: &str = "a ticket is settled";
const GIVEN_UP: &str = "a ticket stays unknown";

fn short_resolution() -> PolicyBuilder {
    fast().resolution_timeout(Duration::from_millis(100))
}

/// Pays, and has an outage begin during COMMIT. It lasts until it is cancelled.
async fn pay_into_outage(relay: &Relay, db: &Db, fault: Fault) -> (Ticket, Injection) {
    let silence = relay.inject(Point::Commit, fault);
    let (result, outage) = tokio::join!(pay(call(db)), async {
        silence.wait().await;
        let outage = relay.inject_with(Plan::new(Point::Connect, Fault::CutBefore).always());
        relay.cut_all();
        outage
    });
    let error = result.unwrap_err();
    assert_eq!(error.outcome(), Outcome::Unknown);
    (error.failure().unwrap().ticket().unwrap().clone(), outage)
}

async fn drop_during_commit(fixture: &TelemetryFixture, db: &Db) {
    let silence = fixture.relay.inject(Point::Commit, Fault::SilenceAfter);
    tokio::select! {
        result = pay(call(db)) => panic!("{result:?}"),
        () = silence.wait() => {}
    }
}

/// Tickets of this ledger whose commits were never sent.
async fn unused_tickets(fixture: &TelemetryFixture, count: u32, expires: u64) -> Vec<Ticket> {
    let id = "SELECT replace(id::text, '-', '') FROM installation";
    let id: String = fixture.direct.query_one(id, &[]).await.unwrap().get(0);
    let ticket = |token| {
        let body = format!("pgr1.l.{id}.{expires}.{token:032x}");
        let sum = u32::from_be_bytes(*Sha256::digest(&body).first_chunk().unwrap());
        format!("{body}.{sum:08x}").parse().unwrap()
    };
    (0..count).map(ticket).collect()
}

const FAR_OFF: u64 = 4_102_444_800;

fn settled(fixture: &TelemetryFixture) -> Vec<String> {
    fixture.heard().into_iter().filter(|event| event.starts_with("settled")).collect()
}

fn held(fixture: &TelemetryFixture) -> u64 {
    fixture.seen.count("pgretry_tickets_held", &[("db", "shop")])
}

async fn outlasts_an_outage(witness: Witness) {
    for (fault, truth, rows) in
        [(Fault::SilenceAfter, Outcome::Committed, 1), (Fault::Silence, Outcome::NotCommitted, 0)]
    {
        let fixture = TelemetryFixture::new().await;
        let db = fixture.builder(short_resolution()).witness(witness).build().unwrap();
        db.install().await.unwrap();
        let (ticket, outage) = pay_into_outage(&fixture.relay, &db, fault).await;

        let by_the_call = outage.fired();
        wait_until("the settler has failed", async || outage.fired() > by_the_call + 3)
            .await
            .unwrap();
        assert_eq!((settled(&fixture).len(), held(&fixture)), (0, 1));
        outage.cancel();
        let (awaited, ()) = tokio::join!(db.settle(&ticket), db.until_settled());

        assert_eq!((awaited.outcome(), fixture.payments().await), (truth, rows));
        assert_eq!(settled(&fixture), [format!(r#"settled pay Some("r-1") {truth} None"#)]);
        let line = fixture.seen.only_event(SETTLED);
        let said = [line.get("ticket"), line.get("answer"), line.get("request_id")];
        assert_eq!(said, [&ticket.to_string(), truth.as_str(), "r-1"]);
        let labels = [("name", "pay"), ("answer", truth.as_str()), ("reason", "none")];
        assert_eq!((fixture.seen.count("pgretry_tickets_total", &labels), held(&fixture)), (1, 0));
    }
}

#[tokio::test]
async fn a_ledger_ticket_outlasts_an_outage_that_its_call_did_not() {
    outlasts_an_outage(Witness::Ledger).await;
}

#[tokio::test]
async fn an_xid_ticket_outlasts_an_outage_that_its_call_did_not() {
    outlasts_an_outage(Witness::Xid).await;
}

#[tokio::test]
async fn a_ticket_outlasts_a_full_server_and_a_busy_pool() {
    let fixture = TelemetryFixture::new().await;
    let role = format!("app_{}", fixture.schema);
    fixture.direct.batch_execute(&format!("CREATE USER {role} CONNECTION LIMIT 1")).await.unwrap();
    fixture.db(fast()).await.install_for(&[&role]).await.unwrap();
    let ticket = unused_tickets(&fixture, 1, FAR_OFF).await.remove(0);
    let url = fixture.relay.url().replace("//postgres", &format!("//{role}"));
    let pool = sqlx::postgres::PgPoolOptions::new().max_connections(1).connect(&url).await.unwrap();
    let held = pool.acquire().await.unwrap();
    let policy = fast().checkout_timeout(Duration::from_millis(50)).build().unwrap();
    let db = Db::builder(pool).schema(&fixture.schema).policy(policy).build().unwrap();
    let before = fixture.relay.connections();

    let mut settling = pin!(db.settle(&ticket));
    tokio::select! {
        given_up = &mut settling => panic!("{given_up:?}"),
        asked = wait_until("more questions", async || fixture.relay.connections() > before + 3) => {
            asked.unwrap();
        }
    }
    drop(held);

    assert_eq!(settling.await.outcome(), Outcome::NotCommitted);
}

#[tokio::test]
async fn a_dropped_calls_commit_gets_a_head_start_and_is_then_settled() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.db(fast()).await;
    let started = Instant::now();
    drop_during_commit(&fixture, &db).await;

    db.until_settled().await;

    assert!(started.elapsed() >= Duration::from_secs(2));
    assert_eq!(settled(&fixture), [r#"settled pay Some("r-1") committed None"#]);
    assert_eq!(fixture.payments().await, 1);
}

#[tokio::test]
async fn a_ticket_is_given_up_when_it_expires_and_not_before() {
    let fixture = TelemetryFixture::new().await;
    drop(fixture.db(fast()).await);
    fixture.direct.batch_execute("UPDATE installation SET token_seconds = 6").await.unwrap();
    let db = fixture.db(short_resolution()).await;
    let (ticket, outage) = pay_into_outage(&fixture.relay, &db, Fault::Silence).await;

    db.until_settled().await;

    assert!(SystemTime::now() >= ticket.expires().unwrap());
    let line = fixture.seen.only_event(GIVEN_UP);
    assert_eq!((line.level, line.get("reason")), (Level::ERROR, "expired"));
    outage.cancel();
    let late = fixture.db(fast()).await.inquire(&ticket).await;
    assert_eq!((late.why_unknown(), fixture.payments().await), (Some(WhyUnknown::Expired), 0));
}

#[tokio::test]
async fn a_tickets_expiry_goes_by_the_servers_clock() {
    let cluster = pgretry_lab::Cluster::start().await.unwrap();
    let fixture = TelemetryFixture::on(&cluster).await;
    let day_behind = "ALTER FUNCTION clock_timestamp RENAME TO real_clock;
        CREATE FUNCTION pg_catalog.clock_timestamp() RETURNS timestamptz LANGUAGE sql
        AS $$ SELECT real_clock() - interval '24 hours' $$";
    fixture.direct.batch_execute(day_behind).await.unwrap();
    let db = fixture.builder(fast()).build().unwrap();
    db.install().await.unwrap();
    let an_hour_ago = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() - 3600;
    let ticket = unused_tickets(&fixture, 1, an_hour_ago).await.remove(0);
    let fence = Plan::new(Point::statement("ON CONFLICT (expires, token)"), Fault::CutBefore);
    let cuts = fixture.relay.inject_with(fence.times(2));

    assert_eq!((db.settle(&ticket).await.outcome(), cuts.fired()), (Outcome::NotCommitted, 2));
}

#[tokio::test]
async fn a_ticket_too_many_is_reported_and_the_rest_are_at_shutdown() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.builder(fast()).max_tickets(2).build().unwrap();
    db.install().await.unwrap();
    let tickets = unused_tickets(&fixture, 3, FAR_OFF).await;
    fixture.relay.set_down(true);

    let refused = tokio::select! {
        biased;
        held = join_all(tickets[..2].iter().map(|ticket| db.settle(ticket))) => panic!("{held:?}"),
        refused = db.settle(&tickets[2]) => refused,
    };

    assert_eq!((refused.why_unknown(), held(&fixture)), (Some(WhyUnknown::TooMany), 2));
    assert_eq!(fixture.seen.only_event(GIVEN_UP).get("ticket"), tickets[2].to_string());
    let clone = db.with_error::<anyhow::Error>();
    drop(db);
    assert_eq!(held(&fixture), 2);
    drop(clone);
    let reasons = ["TooMany", "Stopped", "Stopped"];
    assert_eq!(
        settled(&fixture),
        reasons.map(|why| format!("settled settle None unknown Some({why})"))
    );
    assert_eq!((fixture.seen.events(GIVEN_UP).len(), held(&fixture)), (3, 0));
}

#[tokio::test]
async fn a_db_that_is_dropped_stops_asking_and_is_freed() {
    let (fixture, alive) = (TelemetryFixture::new().await, Arc::new(()));
    drop(fixture.db(fast()).await);
    let in_listener = alive.clone();
    let db = fixture.builder(fast()).on_event(move |_| drop(in_listener.clone())).build().unwrap();
    let ticket = unused_tickets(&fixture, 1, FAR_OFF).await.remove(0);
    let outage = fixture.relay.inject_with(Plan::new(Point::Connect, Fault::CutBefore).always());
    tokio::select! {
        settled = db.settle(&ticket) => panic!("{settled:?}"),
        () = outage.wait() => {}
    }

    drop(db);

    wait_until("it is freed", async || Arc::strong_count(&alive) == 1).await.unwrap();
}

#[tokio::test]
async fn a_runtime_that_shuts_down_reports_its_tickets_and_another_can_settle_them() {
    let fixture = TelemetryFixture::new().await;
    drop(fixture.db(fast()).await);
    let (db, ticket) =
        (fixture.builder(fast()).build().unwrap(), unused_tickets(&fixture, 1, FAR_OFF).await);

    let hand_in = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { futures_util::FutureExt::now_or_never(db.settle(&ticket[0])) })
    };
    assert!(std::thread::scope(|scope| scope.spawn(hand_in).join().unwrap()).is_none());

    assert_eq!(settled(&fixture), ["settled settle None unknown Some(Stopped)"]);
    assert_eq!(db.settle(&ticket[0]).await.outcome(), Outcome::NotCommitted);
}

#[tokio::test]
async fn a_settler_that_is_turned_off_takes_no_ticket() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.builder(fast()).max_tickets(0).build().unwrap();
    drop_during_commit(&fixture, &db).await;
    drop(db);
    assert_eq!((fixture.heard().len(), settled(&fixture).len()), (1, 0));
}

#[tokio::test]
async fn many_tickets_are_asked_about_four_at_once_and_at_a_bounded_rate() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.db(fast().step_timeout(Duration::from_secs(100))).await;
    let tickets = unused_tickets(&fixture, 200, FAR_OFF).await;
    let settle_all = async |tickets: &[Ticket]| {
        let answers = join_all(tickets.iter().map(|ticket| db.settle(ticket))).await;
        assert!(answers.iter().all(|answer| answer.outcome() == Outcome::NotCommitted));
    };
    let silence = Plan::new(Point::statement("ON CONFLICT (expires, token)"), Fault::Silence);
    let (silence, before) =
        (fixture.relay.inject_with(silence.always()), fixture.relay.connections());

    tokio::join!(settle_all(&tickets[..20]), async {
        wait_until("four questions", async || silence.fired() >= 4).await.unwrap();
        // Time enough for a fifth.
        fixture.direct.batch_execute("SELECT pg_sleep(0.3)").await.unwrap();
        assert_eq!(fixture.relay.connections() - before, 4);
        silence.cancel();
        silence.release().await;
    });

    let (outage, started) = (
        fixture.relay.inject_with(Plan::new(Point::Connect, Fault::CutBefore).always()),
        Instant::now(),
    );
    fixture.relay.cut_all();
    tokio::join!(settle_all(&tickets[20..]), async {
        wait_until("many failures", async || outage.fired() >= 24).await.unwrap();
        assert!(started.elapsed() > Duration::from_secs(1), "{:?}", started.elapsed());
        outage.cancel();
    });
    let fences = "SELECT count(*) FROM commit_ledger WHERE NOT committed";
    assert_eq!(fixture.direct.query_one(fences, &[]).await.unwrap().get::<_, i64>(0), 200);
}

#[tokio::test]
async fn an_inquiry_says_why_the_outcome_is_unknown() {
    let (fixture, other) = (TelemetryFixture::new().await, TelemetryFixture::new().await);
    let db = fixture.db(fast().step_timeout(Duration::from_secs(2))).await;
    let ticket = unused_tickets(&fixture, 1, FAR_OFF).await.remove(0);
    let why = async |db: &Db, seconds| {
        let asked = db.with().deadline(Duration::from_secs(seconds)).inquire(&ticket).await;
        (asked.why_unknown().unwrap(), asked.failure().is_some())
    };

    assert_eq!(why(&other.db(fast()).await, 60).await, (WhyUnknown::OtherDatabase, false));

    let stranger = fixture.url.replace("//postgres", "//nobody_at_all");
    let stranger = fixture.builder_at(&stranger, fast()).build().unwrap();
    assert_eq!(why(&stranger, 60).await, (WhyUnknown::Refused, true));

    let marker = format!("BEGIN; INSERT INTO commit_ledger VALUES ({FAR_OFF}, '{:032}', true)", 0);
    fixture.direct.batch_execute(&marker).await.unwrap();
    assert_eq!(why(&db, 4).await, (WhyUnknown::StillRunning, true));

    fixture.relay.set_down(true);
    assert_eq!(why(&db, 1).await, (WhyUnknown::Unreachable, true));
}

#[tokio::test]
async fn after_a_restart_an_xid_ticket_says_that_the_server_changed() {
    let (fixture, cluster) = (TelemetryFixture::new().await, Cluster::start().await.unwrap());
    cluster.connect().await.unwrap().batch_execute("CREATE TABLE payment ()").await.unwrap();
    let relay = Relay::start(&cluster.url()).await.unwrap();
    let db = fixture.builder_at(&relay.url(), short_resolution()).build().unwrap();
    let (ticket, outage) = pay_into_outage(&relay, &db, Fault::SilenceAfter).await;

    cluster.restart().await.unwrap();
    outage.cancel();

    assert_eq!(db.settle(&ticket).await.why_unknown(), Some(WhyUnknown::ServerChanged));
    let elsewhere = fixture.db(fast()).await.inquire(&ticket).await;
    assert_eq!(
        (elsewhere.why_unknown(), ticket.expires()),
        (Some(WhyUnknown::OtherDatabase), None)
    );
}
