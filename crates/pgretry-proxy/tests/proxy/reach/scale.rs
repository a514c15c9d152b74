//! A large catalog, and many sessions that recover at once.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use pgretry_lab::{Cluster, Relay};
use pgretry_testkit::Queries;

use super::GOES_ON;
use crate::client::Client;
use crate::fixture::{Observations, config, prepare, start};

/// Each table has a key, two defaults, a constraint, and a trigger with a routine of its own.
const TABLES: &str = "DO $do$ BEGIN FOR n IN 1..{tables} LOOP
    EXECUTE format('CREATE TABLE x%1$s (id serial PRIMARY KEY, n int CHECK (n > 0), at timestamptz DEFAULT now());
        CREATE FUNCTION audit%1$s() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN IF NEW.n > 100 THEN INSERT INTO t (id) VALUES (NEW.id); END IF; RETURN NEW; END $$;
        CREATE TRIGGER audit AFTER INSERT ON x%1$s FOR EACH ROW EXECUTE FUNCTION audit%1$s()', n);
    IF n % 100 = 0 THEN COMMIT; END IF;
    END LOOP; END $do$";

#[derive(Debug)]
struct Recovery {
    time: Duration,
    readings: usize,
    version_checks: usize,
}

/// Cuts all sessions twice: with the catalog as it was at their logins, and after a change.
async fn recover(tables: usize, sessions: usize) -> [Recovery; 2] {
    let cluster = Cluster::builder().setting("max_connections", (sessions + 20).to_string());
    let cluster = cluster.start().await.unwrap();
    let direct = prepare(&cluster.url()).await;
    direct.run(&TABLES.replace("{tables}", &tables.to_string())).await;
    let relay = Relay::start(&cluster.url()).await.unwrap();
    let proxy = start(config([relay.addr()])).await;
    let mut clients = Vec::new();
    for n in 0..sessions {
        let mut client = Client::log_in(proxy.address(), "postgres", "postgres").await;
        let insert = format!("Q INSERT INTO x{} (n) VALUES (1)", n % tables + 1);
        assert_eq!(client.ask(&insert).await, "C INSERT 0 1 | Z I");
        clients.push(client);
    }
    relay.record();
    let mut cut_after = async |change| {
        direct.run(change).await;
        let earlier = relay.statements().len();
        relay.cut_all();
        direct.until_sessions("backend_type = 'client backend'", 1).await;
        let began = Instant::now();
        let replies = join_all(clients.iter_mut().map(|client| client.ask("Q SELECT 1"))).await;
        let time = began.elapsed();
        assert!(replies.iter().all(|reply| reply == GOES_ON), "{replies:?}");
        let sent = relay.statements().split_off(earlier);
        let count = |text| sent.iter().filter(|sql| sql.contains(text)).count();
        Recovery { time, readings: count("'edges'"), version_checks: count("hashtext(version)") }
    };
    let recoveries = [cut_after("SELECT").await, cut_after("CREATE VIEW new AS SELECT").await];
    assert_eq!(recoveries.each_ref().map(|recovery| recovery.readings), [0, 1]);
    assert!(recoveries.iter().all(|r| (1..=sessions).contains(&r.version_checks)));
    recoveries
}

#[tokio::test(flavor = "multi_thread")]
async fn sessions_that_recover_together_share_one_reading() {
    recover(200, 40).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a measurement, which takes about a minute"]
async fn measure_400_sessions_with_10_000_tables() {
    for tables in [1, 10_000] {
        let [unchanged, changed] = recover(tables, 400).await;
        for (catalog, recovery) in [("unchanged", unchanged), ("changed", changed)] {
            let Recovery { time, readings, version_checks } = recovery;
            println!(
                "{tables} tables, {catalog}: {time:.2?}, {readings} readings, {version_checks} version checks"
            );
        }
    }
}
