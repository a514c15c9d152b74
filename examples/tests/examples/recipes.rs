//! Each recipe writes one row, whether its request or the reply is lost.

use pgretry_lab::{Fault, Point};
use tokio::process::Command;

use crate::database::Database;

async fn writes_once(recipe: &str, table: &str, point: Point, logged: [&str; 2]) {
    let database = Database::new().await;
    let faults = [Fault::CutBefore, Fault::CutAfter];
    for (run, (fault, logged)) in faults.into_iter().zip(logged).enumerate() {
        let cut = database.relay.inject(point.clone(), fault);

        let mut command = Command::new(env!("CARGO_BIN_EXE_recipes"));
        command.arg(recipe).env_clear().env("DATABASE_URL", database.relay.url());
        let output = command.output().await.unwrap();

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
