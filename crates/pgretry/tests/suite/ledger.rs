//! The ledger over time: expiry, pruning, and tickets that outlive their rows.

use pgretry::{Db, FailureKind, Outcome, PolicyBuilder, Witness};
use pgretry_lab::{Cluster, Fault, wait_until};
use tokio::sync::OnceCell;

use crate::support::{End, PAY, Rig, Sqlx, brisk, transact};

const ROWS: &str = "SELECT count(*) FROM commit_ledger";
const DAY: i64 = 24 * 60 * 60;

/// A rig in a database whose clock can be set.
struct Clocked {
    rig: Rig,
}

impl Clocked {
    /// One that commits through the ledger's function, and one that must do without.
    async fn all() -> [Self; 2] {
        let all = [Self::new().await, Self::new().await];
        all[1].rig.sql("DROP FUNCTION mark_token").await;
        all
    }

    async fn new() -> Self {
        static CLUSTER: OnceCell<Cluster> = OnceCell::const_new();
        let cluster = CLUSTER.get_or_init(async || Cluster::start().await.unwrap()).await;
        let name = format!("clocked_{}", fastrand::u64(..));
        let rig = Rig::at(&cluster.create_database(&name).await.unwrap()).await;
        let time = format!(
            "RETURNS timestamptz LANGUAGE sql
             AS $$ SELECT real_clock() + ahead * interval '1 s' FROM {}.clock $$",
            rig.schema
        );
        rig.sql(&format!(
            "CREATE TABLE clock AS SELECT 0::bigint AS ahead;
             ALTER FUNCTION clock_timestamp RENAME TO real_clock;
             ALTER FUNCTION now RENAME TO real_now;
             CREATE FUNCTION pg_catalog.clock_timestamp() {time};
             CREATE FUNCTION pg_catalog.now() {time}"
        ))
        .await;
        rig.db::<Sqlx>().await;
        Self { rig }
    }

    async fn db(&self, policy: PolicyBuilder) -> Db<Sqlx> {
        let builder = self.rig.builder(1).witness(Witness::Ledger);
        builder.policy(policy.build().unwrap()).build().unwrap()
    }

    async fn set_ahead(&self, seconds: i64) {
        self.rig.sql(&format!("UPDATE clock SET ahead = {seconds}")).await;
    }
}

#[tokio::test]
async fn a_pruned_commit_is_unknown_however_often_it_is_resolved() {
    let clocked = Clocked::new().await;
    let (ticket, _) = clocked.rig.ticket::<Sqlx>(Witness::Ledger, Fault::CutAfter).await;
    let db = clocked.db(brisk()).await;

    clocked.set_ahead(700).await;
    assert_eq!(db.prune().await.unwrap(), 0, "it has expired, but is within its grace");
    assert_eq!(db.resolve(&ticket).await.unwrap(), Outcome::Committed);

    clocked.set_ahead(DAY).await;
    assert_eq!(db.prune().await.unwrap(), 1);
    // The first leaves a fence, which must not convince the second.
    for _ in 0..2 {
        assert_eq!(db.resolve(&ticket).await.unwrap(), Outcome::Unknown);
    }
    assert_eq!(clocked.rig.payments().await, 1);
}

#[tokio::test]
async fn a_commit_that_comes_after_its_fence_was_pruned_is_refused() {
    for clocked in Clocked::all().await {
        let (rig, db) = (&clocked.rig, clocked.db(brisk()).await);
        let (ticket, late) =
            rig.ticket_from(&clocked.db(Rig::hasty()).await, Fault::DeliverLate).await;
        assert_eq!(db.resolve(&ticket).await.unwrap(), Outcome::NotCommitted);

        clocked.set_ahead(DAY).await;
        assert_eq!(db.prune().await.unwrap(), 1);
        late.release().await;

        assert_eq!((late.late_errors(), rig.payments().await), (vec!["22P02".to_owned()], 0));
    }
}

#[tokio::test]
async fn a_commit_that_waited_while_its_fence_was_pruned_is_refused() {
    for clocked in Clocked::all().await {
        let (rig, db) = (&clocked.rig, clocked.db(brisk()).await);
        let (ticket, late) =
            rig.ticket_from(&clocked.db(Rig::hasty()).await, Fault::DeliverLate).await;
        assert_eq!(db.resolve(&ticket).await.unwrap(), Outcome::NotCommitted);
        let pruner = rig.connect().await;
        pruner.batch_execute("BEGIN; DELETE FROM commit_ledger").await.unwrap();

        tokio::join!(late.release(), async {
            rig.wait_for_sessions(1, "wait_event_type = 'Lock'").await;
            clocked.set_ahead(DAY).await;
            pruner.batch_execute("COMMIT").await.unwrap();
        });

        assert_eq!((late.late_errors(), rig.payments().await), (vec!["22P02".to_owned()], 0));
    }
}

#[tokio::test]
async fn a_token_lasts_ten_minutes_of_the_servers_clock() {
    for ahead in [DAY, -DAY] {
        let clocked = Clocked::new().await;
        clocked.set_ahead(ahead).await;

        transact(clocked.db(brisk()).await.with(), PAY).await.is(End::Ok, 1);

        let left = "SELECT expires - date_part('epoch', real_clock())::bigint FROM commit_ledger";
        let left = clocked.rig.number(left).await - ahead;
        assert!((500..=600).contains(&left), "{left} s");
    }
}

#[tokio::test]
async fn the_clock_is_measured_again_when_a_token_is_refused() {
    for clocked in Clocked::all().await {
        let db = clocked.db(brisk()).await;
        transact(db.with(), "SELECT 1").await.is(End::Ok, 1);
        clocked.set_ahead(DAY).await;

        transact(db.with(), PAY).await.is(End::Ok, 2);

        assert_eq!(clocked.rig.payments().await, 1);
    }
}

#[tokio::test]
async fn a_ticket_taken_to_the_wrong_database_is_unknown() {
    let (home, other) = (Rig::new().await, Rig::new().await);
    let (ticket, _) = home.ticket::<Sqlx>(Witness::Ledger, Fault::CutAfter).await;

    let without_a_ledger = other.builder::<Sqlx>(1).build().unwrap();
    assert_eq!(without_a_ledger.resolve(&ticket).await.unwrap(), Outcome::Unknown);
    assert_eq!(other.db::<Sqlx>().await.resolve(&ticket).await.unwrap(), Outcome::Unknown);
    assert_eq!(other.number(ROWS).await, 0);
    assert_eq!(home.db::<Sqlx>().await.resolve(&ticket).await.unwrap(), Outcome::Committed);
}

#[tokio::test]
async fn a_ledger_that_was_made_anew_does_not_answer_for_the_old_one() {
    let rig = Rig::new().await;
    let (ticket, _) = rig.ticket::<Sqlx>(Witness::Ledger, Fault::CutAfter).await;
    rig.sql("DROP TABLE commit_ledger").await;

    assert_eq!(rig.db::<Sqlx>().await.resolve(&ticket).await.unwrap(), Outcome::Unknown);
}

#[tokio::test]
async fn a_ledger_of_a_later_format_is_not_fenced() {
    let rig = Rig::new().await;
    let (ticket, _) = rig.ticket::<Sqlx>(Witness::Ledger, Fault::CutBefore).await;
    let db = rig.db::<Sqlx>().await;
    rig.sql("UPDATE installation SET version = 3").await;

    assert_eq!(db.resolve(&ticket).await.unwrap(), Outcome::Unknown);
    assert_eq!(rig.number(ROWS).await, 0);
}

#[tokio::test]
async fn processes_that_are_in_use_prune_expired_rows_and_no_others() {
    let rig = Rig::new().await;
    rig.db::<Sqlx>().await;
    rig.sql(
        "INSERT INTO commit_ledger SELECT n, gen_random_uuid(), true FROM generate_series(1, 2500) n",
    )
    .await;
    let (one, another) = (rig.db::<Sqlx>().await, rig.db::<Sqlx>().await);

    let pruned = wait_until("the expired rows are gone", async || {
        tokio::try_join!(Rig::pay(&one), Rig::pay(&another)).unwrap();
        rig.number(&format!("{ROWS} WHERE expires <= 2500")).await == 0
    });

    pruned.await.unwrap();
    assert_eq!(rig.number(ROWS).await, rig.payments().await);
}

#[tokio::test]
async fn the_closures_search_path_does_not_hide_the_ledger() {
    let rig = Rig::new().await;
    let db = rig.db::<Sqlx>().await;

    transact(db.with(), &format!("{PAY}; SET LOCAL search_path = ''")).await.is(End::Ok, 1);

    assert_eq!((rig.payments().await, rig.number(ROWS).await), (1, 1));
}

#[tokio::test]
async fn a_ledger_that_has_gone_is_done_without_unless_it_was_asked_for() {
    for Clocked { rig } in Clocked::all().await {
        let db = rig.builder::<Sqlx>(1).build().unwrap();
        let insisting = rig.builder::<Sqlx>(1).witness(Witness::Ledger).build().unwrap();
        for db in [&db, &insisting] {
            transact(db.with(), "SELECT 1").await.is(End::Ok, 1);
        }
        rig.sql("DROP TABLE commit_ledger").await;

        let ran = transact(insisting.with(), PAY).await;
        let message = ran.is(End::not_committed(FailureKind::Setup), 1).failure().to_string();
        assert!(message.contains("Db::install"), "{message}");

        transact(db.with(), PAY).await.is(End::Ok, 2);
        assert_eq!(rig.payments().await, 1);
    }
}

/// The server would compile such a scan at every commit, for its cost of ten billion.
#[tokio::test]
async fn the_routines_scan_no_table_where_scans_are_turned_off() {
    let rig = Rig::new().await;
    rig.db::<Sqlx>().await;
    let id = rig.judge.query_one("SELECT id::text FROM installation", &[]).await.unwrap();
    let scans = "SELECT pg_stat_get_xact_numscans('installation'::regclass)";
    rig.sql("BEGIN; SET LOCAL enable_seqscan = off").await;
    let before = rig.number(scans).await;

    rig.sql(&format!(
        "SELECT claim_key('k'); SELECT store_result('k', '1'); SELECT mark_token(9999999999, \
         gen_random_uuid(), '{}', 'commit_ledger'::regclass, false)",
        id.get::<_, &str>(0)
    ))
    .await;

    assert_eq!((rig.number(scans).await, rig.number(ROWS).await), (before, 1));
}
