//! Each fault on each protocol, judged by the rows.

use std::time::{Duration, Instant};

use pgretry_lab::{Fault, Injection, Plan, Point, ServerError};
use tokio::task::JoinHandle;
use tokio_postgres::Client;

use crate::support::{Bench, Outcome, code};

#[derive(Clone, Copy)]
enum Protocol {
    Simple,
    Extended,
}

impl Protocol {
    async fn run(self, client: &Client, sql: &str) -> String {
        match self {
            Self::Simple => code(client.batch_execute(sql).await),
            Self::Extended => code(client.execute(sql, &[]).await),
        }
    }
}

/// A payment whose COMMIT has met a fault.
struct Payment {
    bench: Bench,
    fault: Injection,
    commit: JoinHandle<(String, Client)>,
}

async fn pay(protocol: Protocol, fault: Fault) -> Outcome<Payment> {
    let bench = Bench::new().await?;
    let fault = bench.relay.inject(Point::Commit, fault);
    let client = bench.client().await?;
    for sql in ["BEGIN", "INSERT INTO payment VALUES (1)"] {
        assert_eq!(protocol.run(&client, sql).await, "ok");
    }
    assert_eq!(fault.fired(), 0);
    let commit = tokio::spawn(async move { (protocol.run(&client, "COMMIT").await, client) });
    fault.wait().await;
    assert_eq!(fault.fired(), 1);
    Ok(Payment { bench, fault, commit })
}

fn error() -> ServerError {
    ServerError::new("XX000", "injected")
}

macro_rules! on_both_protocols {
    ($(async fn $name:ident($protocol:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            async fn check($protocol: Protocol) -> Outcome {
                $body
                Ok(())
            }

            #[tokio::test]
            async fn simple() -> Outcome {
                check(Protocol::Simple).await
            }

            #[tokio::test]
            async fn extended() -> Outcome {
                check(Protocol::Extended).await
            }
        }
    )*};
}

on_both_protocols! {
    async fn cut_before_loses_the_commit(protocol) {
        let Payment { bench, commit, .. } = pay(protocol, Fault::CutBefore).await?;
        assert_eq!(commit.await?.0, "closed");
        bench.no_writers().await?;
        assert_eq!(bench.rows().await, []);
    }

    async fn cut_after_loses_only_the_reply(protocol) {
        let Payment { bench, commit, .. } = pay(protocol, Fault::CutAfter).await?;
        assert_eq!(bench.rows().await, [1]);
        assert_eq!(commit.await?.0, "closed");
    }

    async fn a_strand_holds_its_locks_until_released(protocol) {
        let Payment { bench, fault, commit } = pay(protocol, Fault::Strand).await?;
        assert_eq!(commit.await?.0, "closed");
        assert_eq!(bench.writers().await, 1);
        fault.release().await;
        assert_eq!((bench.writers().await, bench.rows().await), (0, vec![]));
    }

    async fn a_late_commit_lands_on_release(protocol) {
        let Payment { bench, fault, commit } = pay(protocol, Fault::DeliverLate).await?;
        assert_eq!(commit.await?.0, "closed");
        assert_eq!(bench.rows().await, []);
        fault.release().await;
        assert_eq!(bench.rows().await, [1]);
        assert!(fault.late_errors().is_empty());
    }

    async fn a_late_statement_reports_its_error(protocol) {
        let bench = Bench::new().await?;
        let fault = bench.relay.inject(Point::statement("INSERT"), Fault::DeliverLate);
        let insert = "INSERT INTO payment VALUES (1)";
        assert_eq!(protocol.run(&bench.client().await?, insert).await, "closed");
        bench.judge.batch_execute(insert).await?;
        fault.release().await;
        assert_eq!(fault.late_errors(), ["23505"]);
    }

    async fn silence_keeps_both_sides_open(protocol) {
        let Payment { bench, fault, commit } = pay(protocol, Fault::Silence).await?;
        assert_eq!(bench.writers().await, 1);
        assert!(!commit.is_finished());
        fault.release().await;
        assert_eq!(commit.await?.0, "closed");
        assert_eq!((bench.writers().await, bench.rows().await), (0, vec![]));
    }

    async fn silence_after_withholds_the_reply(protocol) {
        let Payment { bench, fault, commit } = pay(protocol, Fault::SilenceAfter).await?;
        assert_eq!(bench.rows().await, [1]);
        assert!(!commit.is_finished());
        fault.release().await;
        assert_eq!(commit.await?.0, "closed");
    }

    async fn a_delayed_commit_succeeds(protocol) {
        let (bench, delay) = (Bench::new().await?, Duration::from_millis(200));
        let client = bench.client().await?;
        let fault = bench.relay.inject(Point::Any, Fault::Delay(delay));
        let start = Instant::now();
        assert_eq!(protocol.run(&client, "INSERT INTO payment VALUES (1)").await, "ok");
        assert!(start.elapsed() >= delay);
        assert_eq!((fault.fired(), bench.rows().await), (1, vec![1]));
    }

    async fn an_error_at_commit_rolls_back(protocol) {
        let Payment { bench, commit, .. } = pay(protocol, Fault::Error(error())).await?;
        let (reply, client) = commit.await?;
        assert_eq!(reply, "XX000");
        assert_eq!(protocol.run(&client, "INSERT INTO payment VALUES (2)").await, "ok");
        assert_eq!(bench.rows().await, [2]);
    }

    async fn an_error_after_commit_keeps_the_row(protocol) {
        let Payment { bench, commit, .. } = pay(protocol, Fault::ErrorAfter(error())).await?;
        let (reply, client) = commit.await?;
        assert_eq!(reply, "XX000");
        assert_eq!(protocol.run(&client, "INSERT INTO payment VALUES (2)").await, "ok");
        assert_eq!(bench.rows().await, [1, 2]);
    }

    async fn a_fatal_error_closes_the_connection(protocol) {
        let Payment { bench, commit, .. } = pay(protocol, Fault::Error(error().fatal())).await?;
        let (reply, client) = commit.await?;
        assert_eq!(reply, "XX000");
        assert_eq!(protocol.run(&client, "SELECT 1").await, "closed");
        bench.no_writers().await?;
        assert_eq!(bench.rows().await, []);
    }

    async fn an_error_inside_a_transaction_aborts_it(protocol) {
        let bench = Bench::new().await?;
        let client = bench.client().await?;
        for fault in [Fault::Error(error()), Fault::ErrorAfter(error())] {
            bench.relay.inject(Point::statement("(2)"), fault);
            client.batch_execute("BEGIN; INSERT INTO payment VALUES (1)").await?;
            assert_eq!(protocol.run(&client, "INSERT INTO payment VALUES (2)").await, "XX000");
            assert_eq!(protocol.run(&client, "SELECT 1").await, "25P02");
            assert_eq!(protocol.run(&client, "COMMIT").await, "ok");
            assert_eq!(bench.rows().await, []);
        }
    }

    async fn a_hold_time_delivers_without_a_release(protocol) {
        let bench = Bench::new().await?;
        let plan = Plan::new(Point::Any, Fault::DeliverLate).hold(Duration::from_millis(20));
        bench.relay.inject_with(plan);
        let reply = protocol.run(&bench.client().await?, "INSERT INTO payment VALUES (1)").await;
        assert_eq!(reply, "closed");
        let gone = async || bench.relay.open_connections() == 0;
        pgretry_lab::wait_until("the strand has ended", gone).await?;
        assert_eq!(bench.rows().await, [1]);
    }
}
