use std::net::SocketAddr;
use std::process::Stdio;

use pgretry_lab::{bindir, with_addr};
use serde_json::{Value, json};
use tempfile::tempdir;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

use crate::support::{Database, MAX_WAIT, NOWHERE, finish, run, signal, write};

/// Starts a relay, and gives its first line.
async fn start(database: &Database, args: &[&str]) -> (Child, String) {
    let mut relay = database.pgretry(&["relay", "--listen", "0"]).args(args).spawn().unwrap();
    let mut line = String::new();
    while !line.ends_with('\n') {
        line.push(relay.stdout.as_mut().unwrap().read_u8().await.unwrap().into());
    }
    (relay, line)
}

fn client(program: &str, args: &[&str]) -> Command {
    let mut command = Command::new(bindir().unwrap().join(program));
    command.args(args).env_clear().stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[tokio::test]
async fn psql_loses_the_reply_to_a_commit_that_happened() {
    let database = Database::new().await;
    let (relay, line) = start(&database, &["--rate", "1", "--times", "1"]).await;
    let listen: SocketAddr = line.split(' ').nth(1).unwrap().parse().unwrap();
    assert!(listen.ip().is_loopback());

    let url = with_addr(&database.url, listen);
    let pay = ["-X", "-c", "BEGIN", "-c", "INSERT INTO payment VALUES (1)", "-c", "COMMIT", &url];
    run(&mut client("psql", &pay)).await.exits(2).says("connection to server was lost");
    assert_eq!(database.payments().await, 1);
    run(&mut client("psql", &pay)).await.exits(0);
    assert_eq!(database.payments().await, 2);

    signal(&relay, "INT").await;
    let ran = finish(relay).await.exits(0);
    ran.says("cut-after at COMMIT, connection 1").says("Connections: 2. Faults: 1.");
}

#[tokio::test]
async fn pgbench_retries_the_injected_conflicts() {
    let database = Database::new().await;
    if database.major_version().await < 15 {
        // Its pgbench has no --max-tries.
        return;
    }
    let faults = ["--json", "--match", "INSERT", "--fault", "error", "--rate", "0.3"];
    let (relay, line) = start(&database, &faults).await;
    let listening: Value = serde_json::from_str(&line).unwrap();
    let url = with_addr(&database.url, listening["listen"].as_str().unwrap().parse().unwrap());

    let folder = tempdir().unwrap();
    let script =
        write(&folder, "pay.sql", "BEGIN;\nINSERT INTO payment VALUES (1, 'secret');\nEND;");
    for mode in ["simple", "prepared"] {
        let args = ["-n", "-c2", "-t10", "--max-tries=99", "-M", mode, "-f", &script, &url];
        run(&mut client("pgbench", &args)).await.exits(0).says("20/20");
    }
    assert_eq!(database.payments().await, 40);

    signal(&relay, "TERM").await;
    let printed = finish(relay).await.exits(0).hides("secret").stdout;
    let mut events: Vec<Value> =
        printed.lines().map(|l| serde_json::from_str(l).unwrap()).collect();
    let summary = events.pop().unwrap();
    assert!(!events.is_empty() && events.iter().all(|event| event["at"] == "INSERT"));
    assert_eq!(summary["by_fault"], json!({ "error": events.len() }));
}

#[tokio::test]
async fn a_hangup_ends_it_with_its_summary() {
    let (relay, _) = start(&Database::new().await, &[]).await;
    signal(&relay, "HUP").await;
    finish(relay).await.exits(0).says("Connections: 0. Faults: 0.");
}

#[tokio::test]
async fn it_relays_and_stops_while_nobody_reads_its_output() {
    let database = Database::new().await;
    let faults = ["--match", "SELECT", "--fault", "error", "--rate", "1"];
    let (mut relay, line) = start(&database, &faults).await;
    let _unread = relay.stdout.take();
    let url = with_addr(&database.url, line.split(' ').nth(1).unwrap().parse().unwrap());
    let client = pgretry_lab::connect(&url).await.unwrap();
    // The relay prints a statement's first word, so a few of these fill the pipe.
    let sql = format!("{} SELECT", "a".repeat(100_000));
    let traffic = async {
        for _ in 0..20 {
            let error = client.batch_execute(&sql).await.unwrap_err();
            assert_eq!(error.code().unwrap().code(), "40001");
        }
    };
    tokio::time::timeout(MAX_WAIT, traffic).await.expect("the relay hangs");
    signal(&relay, "TERM").await;
    finish(relay).await.exits(1).says("not read in time");
}

#[tokio::test]
async fn what_it_cannot_relay_is_refused() {
    let database = Database::new().await;
    let relay = |args: &[&str]| database.pgretry(&[&["relay", "--listen", "0"], args].concat());
    run(&mut relay(&["--rate", "5"])).await.exits(2).says("0.05 for 5%");
    run(&mut relay(&["--url", &format!("host={NOWHERE}")])).await.exits(2).says("Unix socket");
    run(relay(&[]).env("PGSSLMODE", "require")).await.exits(2).says("no TLS");
}
