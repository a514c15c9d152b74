//! Each recipe does its work once, whether its request or the reply is lost.

use pgretry_lab::{Cluster, Fault, Plan, Point, Relay, Replication, ServerError, wait_until};
use tokio::process::Command;

use crate::database::Database;

fn recipe(url: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_recipes"));
    command.args(arguments).env_clear().env("DATABASE_URL", url).kill_on_drop(true);
    command
}

async fn printed(command: &mut Command) -> String {
    let output = command.output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

async fn writes_once(name: &str, table: &str, point: Point, logged: [&str; 2]) {
    let database = Database::new().await;
    let faults = [Fault::CutBefore, Fault::CutAfter];
    for (run, (fault, logged)) in faults.into_iter().zip(logged).enumerate() {
        let cut = database.relay.inject(point.clone(), fault);

        let output = recipe(&database.relay.url(), &[name]).output().await.unwrap();

        let log = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && log.contains(logged), "{log}");
        assert!(output.stdout.starts_with(table.as_bytes()), "{output:?}");
        let amounts =
            database.numbers(&format!("SELECT amount FROM recipes_example.{table}")).await;
        assert_eq!((cut.fired(), amounts), (1, vec![25; run + 1]));
    }
}

async fn pays_once(recipe: &str) {
    let answers = [r#"answer="not_committed""#, r#"answer="committed""#];
    writes_once(recipe, "payment", Point::Commit, answers).await;
}

#[tokio::test]
async fn tokio_postgres_pays_once() {
    pays_once("tokio-postgres").await;
}

#[tokio::test]
async fn diesel_pays_once() {
    pays_once("diesel").await;
}

#[tokio::test]
async fn sea_orm_pays_once() {
    pays_once("sea-orm").await;
}

#[tokio::test]
async fn a_primary_key_makes_a_repeated_insert_harmless() {
    writes_once("primary-key", "refund", Point::statement("ON CONFLICT"), ["retrying"; 2]).await;
}

#[cfg(feature = "blocking")]
#[tokio::test]
async fn blocking_diesel_pays_once() {
    pays_once("blocking-diesel").await;
}

#[tokio::test]
async fn each_tenant_sees_its_own_invoices_and_has_its_own_keys() {
    let database = Database::new().await;
    let tenants = async || printed(&mut recipe(&database.relay.url(), &["tenants"])).await;
    assert_eq!(tenants().await, "acme owes 50\nglobex owes 80\n");
    let cut = database
        .relay
        .inject(Point::statement("INSERT INTO recipes_example.invoice"), Fault::CutAfter);

    assert_eq!((&*tenants().await, cut.fired()), ("acme owes 75\nglobex owes 120\n", 1));
}

#[tokio::test]
async fn the_outbox_sends_the_receipt_of_a_call_that_ended_unknown() {
    let database = Database::new().await;
    let (relay, judge) = (&database.relay, &database.judge);
    let order = |key| recipe(&relay.url(), &["outbox", key]);
    let sent = printed(&mut order("a")).await;
    assert_eq!(sent, "payment 1, replayed: false\nsent message 1: receipt for payment 1\n");

    // While the payment waits, its reply is set to be lost, and the server to refuse any question.
    judge.batch_execute("BEGIN; LOCK recipes_example.payment").await.unwrap();
    let (output, (cut, refusal)) = tokio::join!(order("b").output(), async {
        let waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted \
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
        wait_until("it waits", async || database.numbers(waiting).await == [1]).await.unwrap();
        let denied = Fault::Error(ServerError::new("42501", "permission denied"));
        let faults = (
            relay.inject(Point::Commit, Fault::CutAfter),
            relay.inject_with(Plan::new(Point::Begin, denied).always()),
        );
        judge.batch_execute("COMMIT").await.unwrap();
        faults
    });
    refusal.cancel();
    let output = output.unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("outcome: unknown"), "{output:?}");
    assert_eq!((cut.fired(), output.stdout.len()), (1, 0));

    let sent = printed(&mut order("b")).await;
    assert_eq!(sent, "payment 2, replayed: true\nsent message 2: receipt for payment 2\n");
    assert_eq!(printed(&mut order("b")).await, "payment 2, replayed: true\n");
}

#[tokio::test]
async fn reads_go_to_the_replica_unless_it_lags_or_is_down() {
    let primary =
        Cluster::builder().setting("synchronous_commit", "remote_apply").start().await.unwrap();
    let standby = primary.standby(Replication::Synchronous).await.unwrap();
    let relay = Relay::start(&standby.url()).await.unwrap();
    let read = async || {
        printed(recipe(&primary.url(), &["replica"]).env("REPLICA_URL", relay.url())).await
    };

    let cancelled = ServerError::new("40001", "canceling statement due to conflict with recovery");
    let cancelled = relay.inject(Point::statement("SELECT amount"), Fault::Error(cancelled));
    assert_eq!((&*read().await, cancelled.fired()), ("payment 1: Some(25), from the replica\n", 1));

    let down = relay.inject_with(Plan::new(Point::Connect, Fault::CutBefore).always());
    assert_eq!(read().await, "payment 2: Some(25), from the primary\n");
    assert!(down.fired() > 0);
    down.cancel();

    standby.connect().await.unwrap().batch_execute("SELECT pg_wal_replay_pause()").await.unwrap();
    let no_waiting = "ALTER DATABASE postgres SET synchronous_commit = local";
    let admin = primary.connect().await.unwrap();
    admin.batch_execute(&format!("SET synchronous_commit = local; {no_waiting}")).await.unwrap();
    assert_eq!(read().await, "payment 3: Some(25), from the primary\n");
}
