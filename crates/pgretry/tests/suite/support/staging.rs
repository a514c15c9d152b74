//! Putting a rig's database in a given state, and waiting for one.

use std::time::Duration;

use pgretry::{Builder, Db, PolicyBuilder, Ticket, Witness};
use pgretry_lab::{Fault, Injection, Plan, Point, connect, wait_until};
use tokio_postgres::Client;

use super::{End, PAY, Pool, Rig, Verb, brisk, run, transact};

/// Takes a row lock, and is not idempotent.
pub(crate) const COUNT: &str = "UPDATE counter SET n = n + 1";

/// Where a witness is asked.
pub(crate) fn question(witness: Witness) -> Point {
    Point::statement(if witness == Witness::Xid {
        "pg_xact_status("
    } else {
        "ON CONFLICT (expires"
    })
}

impl Rig {
    pub(crate) async fn sql(&self, sql: &str) {
        self.judge.batch_execute(sql).await.unwrap();
    }

    pub(crate) async fn number(&self, sql: &str) -> i64 {
        self.judge.query_one(sql, &[]).await.unwrap().get(0)
    }

    /// Another connection that goes past the relay.
    pub(crate) async fn connect(&self) -> Client {
        connect(&format!("{}&application_name={}_direct", self.url, self.schema)).await.unwrap()
    }

    /// Waits until this many of the pools' sessions meet a condition on `pg_stat_activity`.
    pub(crate) async fn wait_for_sessions(&self, count: i64, condition: &str) {
        let sql = format!(
            "SELECT count(*) FROM pg_stat_activity WHERE application_name = '{}' AND {condition}",
            self.schema
        );
        wait_until(&sql, async || self.number(&sql).await == count).await.unwrap();
    }

    pub(crate) async fn create_counter(&self) {
        self.sql("CREATE TABLE counter AS SELECT 0::bigint AS n").await;
    }

    pub(crate) async fn counter(&self) -> i64 {
        self.number("SELECT n FROM counter").await
    }

    /// Has each payment run this PL/pgSQL when it commits.
    pub(crate) async fn at_commit(&self, body: &str) {
        self.sql(&format!(
            "CREATE FUNCTION at_commit() RETURNS trigger LANGUAGE plpgsql
             AS $$ BEGIN {body}; RETURN NULL; END $$;
             CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON payment
             INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION at_commit()"
        ))
        .await;
    }

    /// As [`db`](Self::db), with this witness and policy.
    pub(crate) async fn db_with<D: Pool>(&self, witness: Witness, policy: PolicyBuilder) -> Db<D> {
        Self::warm(self.builder(1).witness(witness).policy(policy.build().unwrap())).await
    }

    /// Installs the tables and looks at the node, so that the next thing on the wire is the test's.
    pub(crate) async fn warm<D: Pool>(builder: Builder<D>) -> Db<D> {
        let db = builder.build().unwrap();
        db.install().await.unwrap();
        assert_eq!(run(db.with(), Verb::Read, "SELECT 1").await.end, End::Ok);
        db
    }

    /// Makes a payment whose COMMIT meets `fault`, and leaves it in doubt.
    pub(crate) async fn ticket<D: Pool>(
        &self,
        witness: Witness,
        fault: Fault,
    ) -> (Ticket, Injection) {
        let db = self.db_with::<D>(witness, Self::hasty()).await;
        self.ticket_from(&db, fault).await
    }

    /// Gives up on a commit in doubt at once.
    pub(crate) fn hasty() -> PolicyBuilder {
        brisk().resolution_timeout(Duration::from_millis(1))
    }

    /// `db` must be [hasty](Self::hasty).
    pub(crate) async fn ticket_from<D: Pool>(
        &self,
        db: &Db<D>,
        fault: Fault,
    ) -> (Ticket, Injection) {
        let injection = self.relay.inject(Point::Commit, fault);
        let ticket = self.leave_in_doubt(db, PAY).await;
        assert_eq!(injection.fired(), 1);
        (ticket, injection)
    }

    /// Runs `sql` while no question reaches a witness. The ticket comes back through its text.
    pub(crate) async fn leave_in_doubt<D: Pool>(&self, db: &Db<D>, sql: &str) -> Ticket {
        let unheard = [Witness::Ledger, Witness::Xid].map(|witness| {
            self.relay.inject_with(Plan::new(question(witness), Fault::CutBefore).always())
        });
        let ran = transact(db.with(), sql).await;
        unheard.iter().for_each(Injection::cancel);
        ran.is(End::IN_DOUBT, 1).failure().ticket().unwrap().to_string().parse().unwrap()
    }
}
