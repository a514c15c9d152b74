//! The payments program, as a child process.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::process::Stdio;

use hyper::Request;
use serde_json::json;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::database::Database;
use crate::http::{self, Reply};

pub(crate) struct Service {
    pub(crate) addr: SocketAddr,
    pub(crate) process: Child,
    files: TempDir,
}

impl Service {
    pub(crate) async fn start(database: &Database, policy: &str) -> Self {
        let files = TempDir::new().unwrap();
        let (policy_file, log) = (files.path().join("policy.toml"), files.path().join("log"));
        fs::write(&policy_file, policy).unwrap();
        let mut process = Command::new(env!("CARGO_BIN_EXE_payments"))
            .env_clear()
            .envs([("DATABASE_URL", &*database.relay.url()), ("PORT", "0")])
            .env("POLICY_FILE", policy_file)
            .stdout(Stdio::piped())
            .stderr(File::create(&log).unwrap())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let line = BufReader::new(process.stdout.take().unwrap()).lines().next_line().await;
        let line = line.unwrap().unwrap_or_else(|| panic!("{}", fs::read_to_string(log).unwrap()));
        let addr = line.strip_prefix("listening on http://").unwrap().parse().unwrap();
        Self { addr, process, files }
    }

    pub(crate) fn log(&self) -> String {
        fs::read_to_string(self.files.path().join("log")).unwrap()
    }

    pub(crate) async fn get(&self, path: &str) -> Reply {
        let request = Request::get(path).header("host", "localhost").body(String::new());
        http::send(self.addr, request.unwrap()).await.unwrap()
    }

    pub(crate) async fn post(&self, headers: &[(&str, &str)], body: &str) -> Reply {
        http::send(self.addr, payment(headers, body)).await.unwrap()
    }

    /// Pays from account 1 to account 2.
    pub(crate) async fn pay(&self, key: &str, amount: i64) -> Reply {
        self.post(&[("idempotency-key", key)], &order(1, 2, amount)).await
    }

    /// The sum of the series on /metrics whose line has all of these parts.
    pub(crate) async fn metric(&self, parts: &[&str]) -> u64 {
        let scrape = self.get("/metrics").await.text;
        let samples = scrape.lines().filter(|line| !line.starts_with('#'));
        let wanted = samples.filter(|line| parts.iter().all(|part| line.contains(part)));
        wanted.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    }
}

pub(crate) fn order(payer: i64, payee: i64, amount: i64) -> String {
    json!({ "payer": payer, "payee": payee, "amount": amount }).to_string()
}

pub(crate) fn payment(headers: &[(&str, &str)], body: &str) -> Request<String> {
    let mut request = Request::post("/payments");
    let common = [("host", "localhost"), ("content-type", "application/json")];
    for (name, value) in common.iter().chain(headers) {
        request = request.header(*name, *value);
    }
    request.body(body.to_owned()).unwrap()
}
