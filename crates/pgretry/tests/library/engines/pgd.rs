//! The PGD stand-in, with a fixture in its database.

use pgretry::{Builder, Db, NodeReport};
use pgretry_lab::{Fault, Injection, Pgd, Plan, Point};
use pgretry_testkit::{Fixture, Pool, on_nodes, shared_cluster};

pub(super) struct Pair {
    pub(super) pgd: Pgd,
    /// Its relay is not used.
    pub(super) fixture: Fixture,
}

impl Pair {
    pub(super) async fn start(group_default: Option<&str>) -> Self {
        let pgd = Pgd::start(shared_cluster().await).await.unwrap();
        pgd.set_default_scope(group_default).await.unwrap();
        let fixture = Fixture::at(&pgd.direct_url()).await;
        Self { pgd, fixture }
    }

    /// The nodes' URLs, for sessions with one more setting, such as `role=x`.
    pub(super) fn urls(&self, setting: Option<&str>) -> [String; 2] {
        let more = setting.map(|s| format!("%20-c{}", s.replace('=', "%3D"))).unwrap_or_default();
        [0, 1].map(|node| {
            format!("{}?options=-csearch_path%3D{}{more}", self.pgd.url(node), self.fixture.schema)
        })
    }

    pub(super) fn builder<D: Pool>(&self) -> Builder<D> {
        on_nodes(&self.fixture, &self.urls(None))
    }

    /// With one pool, as behind a proxy that leads to the write leader.
    pub(super) fn origin_only<D: Pool>(&self) -> Builder<D> {
        on_nodes(&self.fixture, &self.urls(None)[..1])
    }

    /// Makes a role with rights on the fixture's tables only, and gives the nodes' URLs for it.
    pub(super) async fn unprivileged(&self) -> [String; 2] {
        let role = &self.fixture.schema;
        let sql = format!(
            "CREATE ROLE {role}; GRANT USAGE ON SCHEMA {role} TO {role};
             GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {role} TO {role}"
        );
        self.fixture.sql(&sql).await;
        self.urls(Some(&format!("role={role}")))
    }

    /// Cuts off every question about a status on this node.
    pub(super) fn mute(&self, node: usize) -> Injection {
        self.pgd.relay(node).inject_with(Plan::new(status_question(), Fault::CutBefore).always())
    }

    pub(super) fn in_session<D: Pool>(&self, scope: &str) -> Builder<D> {
        on_nodes(&self.fixture, &self.urls(Some(&format!("bdr.commit_scope={scope}"))))
    }

    /// How often the origin and the partner were asked for a status.
    pub(super) async fn questions(&self) -> [u64; 2] {
        [self.pgd.status_calls(0).await.unwrap(), self.pgd.status_calls(1).await.unwrap()]
    }
}

pub(super) fn status_question() -> Point {
    Point::statement("logical_transaction_status(")
}

pub(super) async fn report<D: Pool>(db: &Db<D>) -> NodeReport {
    db.inspect().await.remove(0).unwrap()
}
