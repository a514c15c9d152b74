use pgretry::Engine;
use pgretry_lab::Cockroach;
use pgretry_testkit::{Queries, shared_cluster};

use super::{COMMITTED, INSERT, Stage, lose_reply};
use crate::fixture::config;

#[tokio::test]
async fn a_release_that_commits_is_never_replayed() {
    let server = Cockroach::start(shared_cluster().await).await.unwrap();
    let config = config([server.relay().addr()]);
    let stage = Stage::new(Engine::Cockroach, &server.direct_url(), "", config).await;
    for (rows, (begin, name, commits)) in (1..).zip([
        ("Q BEGIN", "cockroach_restart", true),
        ("Q BEGIN", "cockroach_restart_2", true),
        ("Q BEGIN; SET LOCAL force_savepoint_restart = on", "s", true),
        ("Q BEGIN", "s", false),
    ]) {
        let mut client = stage.client().await;
        for request in [begin, &format!("Q SAVEPOINT {name}"), INSERT] {
            client.ask(request).await;
        }

        let release = format!("Q RELEASE SAVEPOINT {name}");
        let reply = lose_reply(&mut client, server.relay(), "RELEASE SAVEPOINT", &release).await;

        if commits {
            assert!(reply.starts_with("E 08007"), "{name}: {reply}");
        } else {
            assert_eq!(client.ask("Q COMMIT").await, COMMITTED);
        }
        assert_eq!(stage.direct.count("t").await, rows, "{name}");
    }
}
