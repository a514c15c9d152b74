use pgretry::Engine;
use pgretry_lab::{Citus, Relay};
use pgretry_testkit::shared_cluster;

use super::{INSERT, Stage, UNKNOWN};
use crate::fixture::config;

#[tokio::test]
async fn a_commit_that_only_the_worker_has_made_is_unknown() {
    let citus = Citus::start(shared_cluster().await).await.unwrap();
    let relay = Relay::start(&citus.url()).await.unwrap();
    let stage = Stage::new(Engine::Postgres, &citus.url(), "", config([relay.addr()])).await;
    citus.distribute("t").await.unwrap();
    for (rows, request) in (1..).zip([INSERT, "Q BEGIN; INSERT INTO t VALUES (1); COMMIT"]) {
        citus.fail_after_next_row().await.unwrap();

        let reply = stage.client().await.ask(request).await;

        assert!(reply.ends_with(UNKNOWN), "{reply}");
        assert_eq!(citus.worker_rows().await.unwrap(), rows);
    }
    assert_eq!(stage.unprotected("no_witness"), 2);
}
