//! The programs of `./dev clients`, which save an order and its lines through an ORM.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::sync::Mutex;

use super::pair::Pair;
use crate::proxy::child::command;
use crate::proxy::filter::Filter;
use crate::proxy::ours;
use crate::schedule::Length;
use crate::server::Server;
use crate::table::Table;

const ORDERS: u32 = 200;
const LINES: [u32; 2] = [1, 20];

/// Each with its command, from the project's root, and the type of its keys.
const PROGRAMS: [(&str, &str, &str); 3] = [
    (
        "SQLAlchemy on psycopg",
        "target/clients/venv/bin/python tests/drivers/orms/with_sqlalchemy.py",
        "serial",
    ),
    ("Prisma on node-postgres", "node tests/drivers/orms/prisma/orders.js", "serial"),
    (
        "Hibernate on pgjdbc",
        "java @target/clients/orms/arguments WithHibernate identity",
        "bigserial",
    ),
];

pub async fn run(fsync: bool, length: Length, filter: &Filter) -> Result<Vec<Table>> {
    let mut prepare = Command::from(command("tests/drivers/run"));
    prepare.args(["sqlalchemy", "prisma", "hibernate", "--prepare-only"]);
    prepare.env("PGRETRY_LAB_BINDIR", pgretry_lab::bindir()?).stdout(std::io::stderr());
    ensure!(prepare.status().await?.success(), "the programs could not be installed");

    let mut pair = Pair::new("orms", "200 orders, one client", length, 9);
    for (name, program, key) in PROGRAMS {
        let server = Server::start(fsync).await?;
        server.install().await?;
        let columns = format!(
            "id {key} PRIMARY KEY, reference int NOT NULL, created_at timestamp(3) DEFAULT now()"
        );
        let tables = format!(
            "CREATE TABLE orders ({columns});
             CREATE TABLE lines ({columns}, item int NOT NULL, order_id int REFERENCES orders);
             CREATE INDEX ON lines (order_id)"
        );
        server.admin.batch_execute(&tables).await?;
        let (_proxy, port) = ours::start(&filter.binary, server.port(), &[]).await?;
        let routes =
            [Client::start(program, server.port()).await?, Client::start(program, port).await?];
        for lines in LINES {
            let lap = async |client: &Mutex<Client>| client.lock().await.order(lines).await;
            // For the runtimes' compilers.
            for client in &routes {
                lap(client).await?;
            }
            pair.race(&format!("{name}, lines ×{lines}"), &routes, lap).await?;
        }
    }
    Ok(vec![pair.table])
}

/// A program that answers each line of its input with one of its own.
struct Client {
    _process: Child,
    requests: ChildStdin,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Client {
    async fn start(program: &str, port: u16) -> Result<Mutex<Self>> {
        let mut words = program.split(' ');
        let mut command = Command::from(command(words.next().context("no program")?));
        command.args(words).env("PGHOST", "127.0.0.1").env("PGPORT", port.to_string());
        command.env("PGUSER", "postgres").env("PGDATABASE", "postgres");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut process = command.spawn().with_context(|| format!("cannot run {program}"))?;
        let requests = process.stdin.take().context("no input")?;
        let mut answers = BufReader::new(process.stdout.take().context("no output")?).lines();
        answers.next_line().await?.with_context(|| format!("{program} gave no version"))?;
        Ok(Mutex::new(Self { _process: process, requests, answers }))
    }

    async fn order(&mut self, lines: u32) -> Result<Duration> {
        let requests = format!("1 {lines}\n").repeat(ORDERS as usize);
        let started = Instant::now();
        self.requests.write_all(requests.as_bytes()).await?;
        for _ in 0..ORDERS {
            let answer = self.answers.next_line().await?.unwrap_or_default();
            ensure!(answer.starts_with("placed"), "an order failed: {answer}");
        }
        Ok(started.elapsed())
    }
}
