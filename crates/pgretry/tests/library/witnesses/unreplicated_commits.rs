//! A commit that is visible on the primary, and that the synchronous standby lacks.

use std::pin::pin;

use pgretry::{Db, Outcome, Witness};
use pgretry_lab::{Cluster, Fault, Replication, connect, wait_until, with_addr};
use pgretry_testkit::{Fixture, Queries, Sqlx, on_nodes, pay_once};

const WAITERS: &str = "pg_stat_activity WHERE wait_event = 'SyncRep'";

struct Pair {
    primary: Cluster,
    standby: Cluster,
    fixture: Fixture,
}

impl Pair {
    async fn start() -> Self {
        // Its workers would wait for the standby too.
        let primary = Cluster::builder().setting("autovacuum", "off").start().await.unwrap();
        let standby = primary.standby(Replication::Synchronous).await.unwrap();
        let fixture = Fixture::at(&primary.url()).await;
        fixture.db::<Sqlx>().await;
        Self { primary, standby, fixture }
    }

    fn db(&self, witness: Witness) -> Db<Sqlx> {
        on_nodes(&self.fixture, &[self.fixture.relay.url()]).witness(witness).build().unwrap()
    }

    /// Drives `call` until a backend waits for the standby. The call must not end first.
    async fn until_it_waits<T: std::fmt::Debug>(&self, call: impl Future<Output = T>) {
        let waits = async || self.fixture.direct.count(WAITERS).await > 0;
        tokio::select! {
            ended = call => panic!("{ended:?}, although the standby lacks the commit"),
            waiting = wait_until("a commit waits for the standby", waits) => waiting.unwrap(),
        }
    }

    /// Lets `call` commit on the primary alone, and ends its backend, which makes that visible.
    async fn commit_locally<T: std::fmt::Debug>(&self, call: impl Future<Output = T>) {
        self.standby.stop().await.unwrap();
        let before = self.fixture.payments().await;
        self.until_it_waits(call).await;
        self.fixture.direct.terminate(WAITERS).await;
        assert_eq!(self.fixture.payments().await, before + 1);
    }

    /// `call` must wait for the standby, and end once that is back.
    async fn finish<T: std::fmt::Debug>(&self, call: impl Future<Output = T>) -> T {
        let mut call = pin!(call);
        self.until_it_waits(&mut call).await;
        self.standby.restart().await.unwrap();
        call.await
    }

    /// The payments that outlive the primary.
    async fn survivors(self) -> u64 {
        self.primary.crash().await.unwrap();
        self.standby.promote().await.unwrap();
        let url = with_addr(&self.fixture.relay.url(), self.standby.addr());
        connect(&url).await.unwrap().count("payment").await
    }
}

#[tokio::test]
async fn a_resolver_does_not_say_committed_until_the_standby_has_it() {
    let pair = Pair::start().await;

    for witness in [Witness::Ledger, Witness::Xid] {
        let db = pair.db(witness);
        let mut call = pin!(Fixture::pay(&db));
        pair.commit_locally(&mut call).await;
        assert_eq!(pair.finish(call).await.unwrap(), 1, "{witness}");
    }
    let db = pair.db(Witness::None);
    let mut call = Box::pin(pay_once(db.with(), "k"));
    pair.commit_locally(&mut call).await;
    assert_eq!(pair.finish(call).await.unwrap(), (3, false));

    assert_eq!(pair.survivors().await, 3);
}

#[tokio::test]
async fn a_replay_does_not_return_until_the_standby_has_the_key() {
    let pair = Pair::start().await;
    let db = pair.db(Witness::None);
    pair.commit_locally(pay_once(db.with(), "k")).await;

    assert_eq!(pair.finish(pay_once(db.with(), "k")).await.unwrap(), (1, true));

    // If the standby stays away, the answer is unknown.
    pair.commit_locally(pay_once(db.with(), "other")).await;
    let hurried = db.with().deadline(std::time::Duration::from_millis(300));
    assert_eq!(pay_once(hurried, "other").await.unwrap_err().outcome(), Outcome::Unknown);
    pair.primary.crash().await.unwrap();
    pair.standby.restart().await.unwrap();

    assert_eq!(pair.survivors().await, 1);
}

#[tokio::test]
async fn a_lookup_does_not_return_until_the_standby_has_the_key() {
    let pair = Pair::start().await;
    let db = pair.db(Witness::None);
    pair.commit_locally(pay_once(db.with(), "k")).await;

    assert!(pair.finish(db.look_up_key("k")).await.unwrap().is_some());
}

#[tokio::test]
async fn a_ticket_resolved_in_sql_is_unknown_if_a_timeout_ends_the_wait_for_the_standby() {
    let pair = Pair::start().await;
    let (ticket, _) = pair.fixture.ticket::<Sqlx>(Witness::Ledger, Fault::CutAfter).await;
    let resolve = async || -> String {
        let ticket = ticket.to_string();
        pair.fixture.direct.query_one("CALL resolve_ticket($1)", &[&ticket]).await.unwrap().get(0)
    };
    pair.fixture.sql("SET statement_timeout = '1h'").await;
    assert_eq!(resolve().await, "committed");

    pair.standby.stop().await.unwrap();
    pair.fixture.sql("SET statement_timeout = '2s'").await;
    assert_eq!(resolve().await, "unknown");
}
