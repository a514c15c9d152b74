//! The catalogs of other engines, as far as the stand-ins have them.

use pgretry::Engine;
use pgretry_lab::{Cockroach, Relay, Yugabyte};
use pgretry_testkit::{Queries, connect_to, shared_cluster};

use super::{ENDS, GOES_ON, TAKES_LOCK, TRIGGER, routines};
use crate::client::Client;
use crate::fixture::{Observations, config, start};

/// What a writer of `x` and a reader of `t` get after a cut: before the trigger takes a lock, and after.
async fn after_cuts(engine: Engine, relay: &Relay, direct_url: &str) -> Vec<String> {
    let direct = connect_to(direct_url).await;
    direct.run(&pgretry::install_sql(engine, "pgretry").unwrap()).await;
    direct
        .run(&format!(
            "CREATE TABLE t (id serial); CREATE TABLE x (a int); {}; {TRIGGER}",
            routines("NULL")
        ))
        .await;
    let database = direct.text("SELECT current_database()").await;
    let proxy = start(config([relay.addr()])).await;
    relay.record();
    let mut replies = Vec::new();
    for body in ["NULL", TAKES_LOCK] {
        direct.run(&routines(body)).await;
        for request in ["Q INSERT INTO x VALUES (1)", "Q TABLE t"] {
            let mut client = Client::log_in(proxy.address(), "postgres", &database).await;
            client.ask(request).await;
            relay.cut_all();
            direct.until_sessions("backend_type = 'client backend'", 1).await;
            replies.push(client.ask("Q SELECT 1").await);
        }
    }
    // Unlike their stand-ins, the engines have no such column.
    assert!(!relay.statements().iter().any(|sql| sql.contains("xmin")));
    replies
}

#[tokio::test]
async fn yugabyte_is_read_as_postgresql_is() {
    let server = Yugabyte::start(shared_cluster().await).await.unwrap();
    let replies = after_cuts(Engine::Yugabyte, server.relay(), &server.direct_url()).await;
    assert_eq!(replies, [GOES_ON, GOES_ON, ENDS, GOES_ON]);
}

#[tokio::test]
async fn on_cockroach_any_statement_may_run_any_routine() {
    let server = Cockroach::start(shared_cluster().await).await.unwrap();
    let replies = after_cuts(Engine::Cockroach, server.relay(), &server.direct_url()).await;
    assert_eq!(replies, [GOES_ON, GOES_ON, ENDS, ENDS]);
}
