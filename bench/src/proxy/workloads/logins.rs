//! A login for each request, with SCRAM and TLS on both sides of the proxy.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use pgretry_lab::Cluster;

use super::pair::{Pair, time_program};
use crate::proxy::child::{Child, command};
use crate::proxy::filter::Filter;
use crate::proxy::ours;
use crate::schedule::Length;
use crate::server::Server;
use crate::table::Table;

const LOGINS: u32 = 160;
const PASSWORD: &str = "bench";
const HBA: &str =
    "host all postgres 127.0.0.1/32 trust\nhostssl all app 127.0.0.1/32 scram-sha-256";
const CERTIFICATE: &str = "req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=localhost \
    -keyout server.key -out server.crt";

pub async fn run(fsync: bool, length: Length, filter: &Filter) -> Result<Vec<Table>> {
    let mut openssl = command("openssl");
    let mut openssl = Child::spawn(openssl.args(CERTIFICATE.split(' ')), tempfile::tempdir()?)?;
    openssl.finish()?;
    let [key, certificate, users, script] = ["server.key", "server.crt", "users", "select.sql"]
        .map(|name| openssl.folder.path().join(name).display().to_string());
    fs::write(&script, "SELECT 1")?;
    fs::write(&users, format!("\"app\" \"{PASSWORD}\"\n"))?;
    fs::set_permissions(&users, Permissions::from_mode(0o600))?;

    let cluster = Cluster::builder()
        .setting("ssl", "on")
        .setting("password_encryption", "scram-sha-256")
        .file("server.key", fs::read(&key)?)
        .file("server.crt", fs::read(&certificate)?)
        .hba(HBA);
    let server = Server::start_with(cluster, fsync).await?;
    server.install().await?;
    server.admin.batch_execute(&format!("CREATE USER app SUPERUSER PASSWORD '{PASSWORD}'")).await?;
    let upstream = format!("postgres://127.0.0.1:{}/?sslmode=require", server.port());
    let flags =
        ["--url", &upstream, "--users", &users, "--tls-cert", &certificate, "--tls-key", &key];
    let (_proxy, port) = ours::start_with(&filter.binary, &flags, &[]).await?;
    let routes = [server.port(), port]
        .map(|port| format!("postgres://app:{PASSWORD}@127.0.0.1:{port}/postgres?sslmode=require"));

    let mut pair = Pair::new("logins", "160 logins, each with a SELECT", length, 9);
    for clients in [1, 16] {
        // pgbench waits for each login, so each client needs a thread.
        let flags = format!("--no-vacuum --connect -c{clients} -j{clients} -t{}", LOGINS / clients);
        let flags = Vec::from_iter(flags.split(' ').chain(["--file", &script]));
        let lap = async |url: &String| time_program("pgbench", &[&flags[..], &[url]].concat());
        pair.race(&format!("{clients} at a time"), &routes, lap).await?;
    }
    Ok(vec![pair.table])
}
