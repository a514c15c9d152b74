//! An answer is as durable as its commit asked to be, whatever the asking session's own setting.

use std::fmt::Debug;

use pgretry::{Db, Outcome, Ticket, Witness};
use pgretry_lab::{Cluster, Fault, Point, connect, wait_until};
use pgretry_testkit::{Fixture, PAY, Pool, Sqlx, fast, hasty, pay_once};

const WAITING: &str = "wait_event = 'SyncRep'";
const INSIST: &str = "SET LOCAL synchronous_commit = on";

/// A primary whose synchronous standby is absent, and whose sessions do not wait unless they ask to.
struct Alone {
    _cluster: Cluster,
    fixture: Fixture,
}

impl Alone {
    async fn start() -> Self {
        let builder = Cluster::builder().setting("synchronous_standby_names", "absent");
        let cluster = builder.setting("synchronous_commit", "local").start().await.unwrap();
        let fixture = Fixture::at(&cluster.url()).await;
        fixture.db::<Sqlx>().await;
        Self { _cluster: cluster, fixture }
    }

    /// Drives `call` until a backend waits for the standby. The call must not end first.
    async fn waits<T: Debug>(&self, what: &str, call: impl Future<Output = T>) {
        tokio::select! {
            ended = call => panic!("{what} gave {ended:?}, although no standby has the commit"),
            () = self.fixture.wait_for_sessions(1, WAITING) => {}
        }
        self.end_waits().await;
    }

    /// Their commits become visible on the primary alone.
    async fn end_waits(&self) {
        let end = format!("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {WAITING}");
        let are_gone = async || {
            self.fixture.sql(&end).await;
            self.fixture.sessions(WAITING).await == 0
        };
        wait_until("no commit waits for the standby", are_gone).await.unwrap();
    }

    async fn insistent_ticket(&self, db: &Db<Sqlx>) -> Ticket {
        let work = format!("DO $$ BEGIN {INSIST}; {PAY}; END $$");
        let interrupt = async {
            self.fixture.wait_for_sessions(1, WAITING).await;
            self.end_waits().await;
        };
        tokio::join!(self.fixture.leave_in_doubt(db, &work), interrupt).0
    }

    /// The first column of the last row that `sql` gives, in a session of its own.
    async fn ask(&self, sql: &str) -> Option<String> {
        let client = connect(&self.fixture.relay.url()).await.unwrap();
        let replies = client.simple_query(sql).await.unwrap();
        replies.iter().rev().find_map(|reply| match reply {
            tokio_postgres::SimpleQueryMessage::Row(row) => row.get(0).map(str::to_owned),
            _ => None,
        })
    }
}

#[tokio::test]
async fn a_ticket_waits_for_the_standby_if_its_commit_did() {
    let alone = Alone::start().await;
    for witness in [Witness::Ledger, Witness::Xid] {
        let hurried = alone.fixture.db_with::<Sqlx>(witness, hasty()).await;
        let ticket = alone.insistent_ticket(&hurried).await;

        let db = alone.fixture.db_with::<Sqlx>(witness, fast()).await;
        alone.waits(&witness.to_string(), db.resolve(&ticket)).await;
    }
    assert_eq!(alone.fixture.payments().await, 2);
}

#[tokio::test]
async fn a_ticket_resolved_in_sql_waits_for_the_standby_if_its_commit_did() {
    let alone = Alone::start().await;
    let db = alone.fixture.db_with::<Sqlx>(Witness::Ledger, hasty()).await;
    let ticket = alone.insistent_ticket(&db).await;

    alone.waits("resolve_ticket", alone.ask(&format!("CALL resolve_ticket('{ticket}')"))).await;
    assert_eq!(alone.fixture.payments().await, 1);
}

#[tokio::test]
async fn a_key_waits_for_the_standby_if_its_commit_did() {
    let alone = Alone::start().await;
    let db = alone.fixture.db_with::<Sqlx>(Witness::None, fast()).await;
    let insistent = db.keyed("k", async |tx| {
        Sqlx::execute(tx, PAY).await?;
        Sqlx::execute(tx, INSIST).await.map(|()| 1)
    });
    let mut insistent = Box::pin(insistent);
    alone.waits("the commit", &mut insistent).await;
    alone.waits("the key's witness", insistent).await;
    let in_sql =
        format!("SELECT claim_key('s'); {PAY}; {INSIST}; SELECT store_result('s', '2'); COMMIT");
    alone.waits("the commit", alone.ask(&format!("BEGIN; {in_sql}"))).await;

    for key in ["k", "s"] {
        alone.waits("a replay", pay_once(db.with(), key)).await;
        alone.waits("a lookup", db.look_up_key(key)).await;
        alone.waits("claim_key", alone.ask(&format!("SELECT claim_key('{key}')"))).await;
    }
    assert_eq!(alone.fixture.payments().await, 2);
}

#[tokio::test]
async fn the_routine_look_up_key_waits_for_the_standby() {
    let alone = Alone::start().await;
    let store = format!("{INSIST}; SELECT claim_key('k'); SELECT store_result('k', '1')");
    alone.waits("the commit", alone.ask(&store)).await;
    let look_up = "SELECT result FROM look_up_key('k')";

    alone.waits("look_up_key", alone.ask(look_up)).await;
    let read_only = format!("BEGIN READ ONLY; {look_up}; COMMIT");
    alone.waits("a read-only look_up_key", alone.ask(&read_only)).await;
    let absent = format!("{INSIST}; SELECT result FROM look_up_key('other')");
    assert_eq!(alone.ask(&absent).await, None);

    let harden = format!(
        "CREATE ROLE plain; GRANT USAGE ON SCHEMA {schema} TO plain;
         GRANT SELECT, INSERT, UPDATE ON ALL TABLES IN SCHEMA {schema} TO plain;
         UPDATE pg_proc SET proacl = ARRAY[makeaclitem(proowner, proowner, 'EXECUTE', false)]
         WHERE proname = 'pg_logical_emit_message'",
        schema = alone.fixture.schema
    );
    alone.fixture.sql(&harden).await;
    alone.waits("a hardened look_up_key", alone.ask(&format!("SET ROLE plain; {look_up}"))).await;
}

#[tokio::test]
async fn commits_that_did_not_wait_for_the_standby_are_settled_without_it() {
    let alone = Alone::start().await;
    let fixture = &alone.fixture;
    let db = fixture.db_with::<Sqlx>(Witness::Auto, fast()).await;
    let faults = [
        (Fault::CutAfter, Outcome::Committed, "committed"),
        (Fault::CutBefore, Outcome::NotCommitted, "not_committed"),
    ];
    for (fault, outcome, word) in faults {
        let (ticket, _) = fixture.ticket::<Sqlx>(Witness::Xid, fault.clone()).await;
        assert_eq!(db.resolve(&ticket).await.unwrap(), outcome);
        let (ticket, _) = fixture.ticket::<Sqlx>(Witness::Ledger, fault).await;
        assert_eq!(db.resolve(&ticket).await.unwrap(), outcome);
        assert_eq!(alone.ask(&format!("CALL resolve_ticket('{ticket}')")).await.unwrap(), word);
    }

    let lost = fixture.relay.inject(Point::Commit, Fault::CutAfter);
    let (id, _) = pay_once(db.with(), "k").await.unwrap();
    assert_eq!(lost.fired(), 1);
    alone.ask("SELECT claim_key('s'); SELECT store_result('s', '0')").await;
    for (key, id) in [("k", id), ("s", 0)] {
        assert_eq!(pay_once(db.with(), key).await.unwrap(), (id, true));
        assert!(db.look_up_key(key).await.unwrap().is_some());
        for routine in ["claim_key", "look_up_key"] {
            let found = alone.ask(&format!("SELECT result FROM {routine}('{key}')")).await;
            assert_eq!(found, Some(id.to_string()));
        }
    }
    assert_eq!(fixture.payments().await, 3);
}

#[tokio::test]
async fn a_marker_without_the_routines_records_what_its_commit_asked_for() {
    let alone = Alone::start().await;
    let fixture = &alone.fixture;
    let resolver = fixture.db_with::<Sqlx>(Witness::Ledger, fast()).await;
    fixture.sql("DROP FUNCTION mark_token").await;
    let db = fixture.on(Sqlx::open(&fixture.relay.url(), 2)).witness(Witness::Ledger);
    let db = db.policy(hasty().build().unwrap()).build().unwrap();

    let (ticket, _) = fixture.ticket_from(&db, Fault::CutAfter).await;
    assert_eq!(resolver.resolve(&ticket).await.unwrap(), Outcome::Committed);
    let ticket = alone.insistent_ticket(&db).await;
    alone.waits("the fence", resolver.resolve(&ticket)).await;
    assert_eq!(fixture.payments().await, 2);
}
