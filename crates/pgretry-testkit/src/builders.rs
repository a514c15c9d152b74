//! A `Db` on a fixture, in each state that tests start from.

use pgretry::{Builder, Db, PolicyBuilder, Witness};

use crate::{End, Fixture, Pool, TokioPostgres, Verb, fast, patient, run};

impl Fixture {
    /// Through the relay, with a pool of `size`.
    pub fn builder<D: Pool>(&self, size: u32) -> Builder<D> {
        Db::builder(D::open(&self.relay.url(), size)).schema(&self.schema)
    }

    /// With the ledger installed and a pool of one that has connected, so that the next thing on
    /// the wire is the test's.
    pub async fn db<D: Pool>(&self) -> Db<D> {
        let db = self.builder(1).build().unwrap();
        db.install().await.unwrap();
        db.read(async |conn| D::execute_on(conn, "SELECT 1").await).await.unwrap();
        db
    }

    /// As [`db`](Self::db), with this witness and policy.
    pub async fn db_with<D: Pool>(&self, witness: Witness, policy: PolicyBuilder) -> Db<D> {
        Self::warm(self.builder(1).witness(witness).policy(policy.build().unwrap())).await
    }

    /// Installs the tables and looks at the node, so that the next thing on the wire is the test's.
    pub async fn warm<D: Pool>(builder: Builder<D>) -> Db<D> {
        let db = builder.build().unwrap();
        db.install().await.unwrap();
        assert_eq!(run(db.with(), Verb::Read, "SELECT 1").await.end, End::Ok);
        db
    }

    /// With the fast policy.
    pub fn on<D: Pool>(&self, pool: D) -> Builder<D> {
        Db::builder(pool).schema(&self.schema).policy(fast().build().unwrap())
    }

    /// Through the relay, and yet to look at its node.
    pub fn cold<D: Pool>(&self, size: u32) -> Db<D> {
        self.on(D::open(&self.relay.url(), size)).build().unwrap()
    }

    /// Past the relay, as another process would be.
    pub fn elsewhere<D: Pool>(&self) -> Db<D> {
        self.on(D::open(&self.url, 1)).build().unwrap()
    }

    pub async fn install(&self) {
        self.elsewhere::<TokioPostgres>().install().await.unwrap();
    }
}

/// A `Db` on these nodes, with the patient policy.
pub fn on_nodes<D: Pool>(fixture: &Fixture, urls: &[String]) -> Builder<D> {
    let first = Db::builder(D::open(&urls[0], 2));
    let all = urls[1..].iter().fold(first, |builder, url| builder.node(D::open(url, 2)));
    all.schema(&fixture.schema).policy(patient().build().unwrap())
}

pub async fn installed<D: Pool>(builder: Builder<D>) -> Db<D> {
    let db = builder.build().unwrap();
    db.install().await.unwrap();
    db
}

/// Installed, through the relay, with a pool of four.
pub async fn pooled_db<D: Pool>(fixture: &Fixture, policy: PolicyBuilder) -> Db<D> {
    installed(fixture.builder(4).policy(policy.build().unwrap())).await
}
