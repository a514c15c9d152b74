//! The ledger over time: expiry, pruning, and tickets that outlive their rows.

use pgretry::{Db, FailureKind, Outcome, PolicyBuilder, Witness};
use pgretry_lab::{Fault, wait_until};
use pgretry_testkit::{End, Fixture, PAY, Sqlx, fast, hasty, shared_cluster, transact};

const ROWS: &str = "SELECT count(*) FROM commit_ledger";
const DAY: i64 = 24 * 60 * 60;

/// A fixture in a database whose clock can be set.
struct Clocked {
    fixture: Fixture,
}

impl Clocked {
    /// One that commits through the ledger's function, and one that must do without.
    async fn all() -> [Self; 2] {
        let all = [Self::new().await, Self::new().await];
        all[1].fixture.sql("DROP FUNCTION mark_token").await;
        all
    }

    async fn new() -> Self {
        let cluster = shared_cluster().await;
        let name = format!("clocked_{}", fastrand::u64(..));
        let fixture = Fixture::at(&cluster.create_database(&name).await.unwrap()).await;
        let time = format!(
            "RETURNS timestamptz LANGUAGE sql
             AS $$ SELECT real_clock() + ahead * interval '1 s' FROM {}.clock $$",
            fixture.schema
        );
        fixture
            .sql(&format!(
                "CREATE TABLE clock AS SELECT 0::bigint AS ahead;
             ALTER FUNCTION clock_timestamp RENAME TO real_clock;
             ALTER FUNCTION now RENAME TO real_now;
             CREATE FUNCTION pg_catalog.clock_timestamp() {time};
             CREATE FUNCTION pg_catalog.now() {time}"
            ))
            .await;
        fixture.db::<Sqlx>().await;
        Self { fixture }
    }

    async fn db(&self, policy: PolicyBuilder) -> Db<Sqlx> {
        let builder = self.fixture.builder(1).witness(Witness::Ledger);
        builder.policy(policy.build().unwrap()).build().unwrap()
    }

    async fn set_ahead(&self, seconds: i64) {
        self.fixture.sql(&format!("UPDATE clock SET ahead = {seconds}")).await;
    }
}

#[tokio::test]
async fn a_pruned_commit_is_unknown_however_often_it_is_resolved() {
    let clocked = Clocked::new().await;
    let (ticket, _) = clocked.fixture.ticket::<Sqlx>(Witness::Ledger, Fault::CutAfter).await;
    let db = clocked.db(fast()).await;

    clocked.set_ahead(700).await;
    assert_eq!(db.prune().await.unwrap(), 0, "it has expired, but is within its grace");
    assert_eq!(db.resolve(&ticket).await.unwrap(), Outcome::Committed);

    clocked.set_ahead(DAY).await;
    assert_eq!(db.prune().await.unwrap(), 1);
    // The first leaves a fence, which must not convince the second.
    for _ in 0..2 {
        assert_eq!(db.resolve(&ticket).await.unwrap(), Outcome::Unknown);
    }
    assert_eq!(clocked.fixture.payments().await, 1);
}

#[tokio::test]
async fn a_commit_that_comes_after_its_fence_was_pruned_is_refused() {
    for clocked in Clocked::all().await {
        let (fixture, db) = (&clocked.fixture, clocked.db(fast()).await);
        let (ticket, late) =
            fixture.ticket_from(&clocked.db(hasty()).await, Fault::DeliverLate).await;
        assert_eq!(db.resolve(&ticket).await.unwrap(), Outcome::NotCommitted);

        clocked.set_ahead(DAY).await;
        assert_eq!(db.prune().await.unwrap(), 1);
        late.release().await;

        assert_eq!((late.late_errors(), fixture.payments().await), (vec!["22P02".to_owned()], 0));
    }
}

#[tokio::test]
async fn a_commit_that_waited_while_its_fence_was_pruned_is_refused() {
    for clocked in Clocked::all().await {
        let (fixture, db) = (&clocked.fixture, clocked.db(fast()).await);
        let (ticket, late) =
            fixture.ticket_from(&clocked.db(hasty()).await, Fault::DeliverLate).await;
        assert_eq!(db.resolve(&ticket).await.unwrap(), Outcome::NotCommitted);
        let pruner = fixture.connect().await;
        pruner.batch_execute("BEGIN; DELETE FROM commit_ledger").await.unwrap();

        tokio::join!(late.release(), async {
            fixture.wait_for_sessions(1, "wait_event_type = 'Lock'").await;
            clocked.set_ahead(DAY).await;
            pruner.batch_execute("COMMIT").await.unwrap();
        });

        assert_eq!((late.late_errors(), fixture.payments().await), (vec!["22P02".to_owned()], 0));
    }
}

#[tokio::test]
async fn a_token_lasts_ten_minutes_of_the_servers_clock() {
    for ahead in [DAY, -DAY] {
        let clocked = Clocked::new().await;
        clocked.set_ahead(ahead).await;

        transact(clocked.db(fast()).await.with(), PAY).await.is(End::Ok, 1);

        let left = "SELECT expires - date_part('epoch', real_clock())::bigint FROM commit_ledger";
        let left = clocked.fixture.number(left).await - ahead;
        assert!((500..=600).contains(&left), "{left} s");
    }
}

#[tokio::test]
async fn the_clock_is_measured_again_when_a_token_is_refused() {
    for clocked in Clocked::all().await {
        let db = clocked.db(fast()).await;
        transact(db.with(), "SELECT 1").await.is(End::Ok, 1);
        clocked.set_ahead(DAY).await;

        transact(db.with(), PAY).await.is(End::Ok, 2);

        assert_eq!(clocked.fixture.payments().await, 1);
    }
}

#[tokio::test]
async fn a_ticket_taken_to_the_wrong_database_is_unknown() {
    let (home, other) = (Fixture::new().await, Fixture::new().await);
    let (ticket, _) = home.ticket::<Sqlx>(Witness::Ledger, Fault::CutAfter).await;

    let without_a_ledger = other.builder::<Sqlx>(1).build().unwrap();
    assert_eq!(without_a_ledger.resolve(&ticket).await.unwrap(), Outcome::Unknown);
    assert_eq!(other.db::<Sqlx>().await.resolve(&ticket).await.unwrap(), Outcome::Unknown);
    assert_eq!(other.number(ROWS).await, 0);
    assert_eq!(home.db::<Sqlx>().await.resolve(&ticket).await.unwrap(), Outcome::Committed);
}

#[tokio::test]
async fn a_ledger_that_was_made_anew_does_not_answer_for_the_old_one() {
    let fixture = Fixture::new().await;
    let (ticket, _) = fixture.ticket::<Sqlx>(Witness::Ledger, Fault::CutAfter).await;
    fixture.sql("DROP TABLE commit_ledger").await;

    assert_eq!(fixture.db::<Sqlx>().await.resolve(&ticket).await.unwrap(), Outcome::Unknown);
}

#[tokio::test]
async fn a_ledger_of_a_later_format_is_not_fenced() {
    let fixture = Fixture::new().await;
    let (ticket, _) = fixture.ticket::<Sqlx>(Witness::Ledger, Fault::CutBefore).await;
    let db = fixture.db::<Sqlx>().await;
    fixture.sql("UPDATE installation SET version = 3").await;

    assert_eq!(db.resolve(&ticket).await.unwrap(), Outcome::Unknown);
    assert_eq!(fixture.number(ROWS).await, 0);
}

#[tokio::test]
async fn processes_that_are_in_use_prune_expired_rows_and_no_others() {
    let fixture = Fixture::new().await;
    fixture.db::<Sqlx>().await;
    fixture.sql(
        "INSERT INTO commit_ledger SELECT n, gen_random_uuid(), true FROM generate_series(1, 2500) n",
    )
    .await;
    let (one, another) = (fixture.db::<Sqlx>().await, fixture.db::<Sqlx>().await);

    let pruned = wait_until("the expired rows are gone", async || {
        tokio::try_join!(Fixture::pay(&one), Fixture::pay(&another)).unwrap();
        fixture.number(&format!("{ROWS} WHERE expires <= 2500")).await == 0
    });

    pruned.await.unwrap();
    assert_eq!(fixture.number(ROWS).await, fixture.payments().await);
}

#[tokio::test]
async fn the_closures_search_path_does_not_hide_the_ledger() {
    let fixture = Fixture::new().await;
    let db = fixture.db::<Sqlx>().await;

    transact(db.with(), &format!("{PAY}; SET LOCAL search_path = ''")).await.is(End::Ok, 1);

    assert_eq!((fixture.payments().await, fixture.number(ROWS).await), (1, 1));
}

#[tokio::test]
async fn a_ledger_that_has_gone_is_done_without_unless_it_was_asked_for() {
    for Clocked { fixture } in Clocked::all().await {
        let db = fixture.builder::<Sqlx>(1).build().unwrap();
        let insisting = fixture.builder::<Sqlx>(1).witness(Witness::Ledger).build().unwrap();
        for db in [&db, &insisting] {
            transact(db.with(), "SELECT 1").await.is(End::Ok, 1);
        }
        fixture.sql("DROP TABLE commit_ledger").await;

        let ran = transact(insisting.with(), PAY).await;
        let message = ran.is(End::not_committed(FailureKind::Setup), 1).failure().to_string();
        assert!(message.contains("Db::install"), "{message}");

        transact(db.with(), PAY).await.is(End::Ok, 2);
        assert_eq!(fixture.payments().await, 1);
    }
}

/// The server would compile such a scan at every commit, for its cost of ten billion.
#[tokio::test]
async fn the_routines_scan_no_table_where_scans_are_turned_off() {
    let fixture = Fixture::new().await;
    fixture.db::<Sqlx>().await;
    let id = fixture.direct.query_one("SELECT id::text FROM installation", &[]).await.unwrap();
    let scans = "SELECT pg_stat_get_xact_numscans('installation'::regclass)";
    fixture.sql("BEGIN; SET LOCAL enable_seqscan = off").await;
    let before = fixture.number(scans).await;

    fixture
        .sql(&format!(
            "SELECT claim_key('k'); SELECT store_result('k', '1'); SELECT mark_token(9999999999, \
         gen_random_uuid(), '{}', 'commit_ledger'::regclass, false)",
            id.get::<_, &str>(0)
        ))
        .await;

    assert_eq!((fixture.number(scans).await, fixture.number(ROWS).await), (before, 1));
}
