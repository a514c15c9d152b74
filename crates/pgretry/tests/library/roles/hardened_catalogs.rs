//! Servers that keep their list of roles or of locks from ordinary users.

use pgretry::Witness;
use pgretry_lab::{Cluster, Fault, Point};
use pgretry_testkit::{End, Fixture, PAY, Pool, Sqlx, Verb, run};

#[tokio::test]
async fn the_ledger_and_keys_work_without_them() {
    let cluster = Cluster::start().await.unwrap();
    for view in ["pg_roles", "pg_auth_members", "pg_locks"] {
        let fixture = Fixture::at(&cluster.url()).await;
        let url = fixture.login_as_tenant().await;
        fixture.sql(&format!("REVOKE SELECT ON {view} FROM PUBLIC")).await;
        let db = fixture.on(Sqlx::open(&url, 1)).witness(Witness::Ledger).build().unwrap();

        for verb in [Verb::Transaction, Verb::Keyed] {
            let lost = fixture.relay.inject(Point::Commit, Fault::CutAfter);
            run(db.with(), verb, PAY).await.is(End::Ok, 1);
            assert_eq!(lost.fired(), 1);
        }
        assert_eq!(fixture.payments().await, 2, "{view}");
        fixture.sql(&format!("GRANT SELECT ON {view} TO PUBLIC")).await;
    }
}
