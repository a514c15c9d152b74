//! Unmodified pgbench. `PGRETRY_SCALE` multiplies the number of transactions.

use std::process::Stdio;
use std::time::Duration;

use pgretry::Policy;
use pgretry_lab::{Fault, Injection, Plan, Point, Relay, bindir};
use pgretry_proxy::Config;
use pgretry_testkit::Queries;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::fixture::{Direct, ProxyFixture};

pub(crate) const INSERT: &str = "INSERT INTO t VALUES (:client_id);";

/// What pgbench was told.
#[derive(Debug)]
pub(crate) struct Told {
    pub(crate) done: u64,
    /// With 40001 or 40P01. Any other error aborts a client, which fails the test.
    pub(crate) failed: u64,
}

pub(crate) fn scaled(transactions: u64) -> u64 {
    transactions * std::env::var("PGRETRY_SCALE").map_or(1, |scale| scale.parse().unwrap())
}

async fn run(url: &str, flags: &str, script: Option<&str>) -> String {
    let mut command = Command::new(bindir().unwrap().join("pgbench"));
    command.env_clear().args(flags.split(' ')).args(script.map(|_| "-f-")).arg(url);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.kill_on_drop(true).spawn().unwrap();
    child.stdin.take().unwrap().write_all(script.unwrap_or_default().as_bytes()).await.unwrap();
    let output = child.wait_with_output().await.unwrap();
    assert!(output.status.success(), "{flags}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Without a script it runs TPC-B.
pub(crate) async fn pgbench(url: &str, flags: &str, script: Option<&str>) -> Told {
    let report = run(url, &format!("-n {flags}"), script).await;
    let number = |label| {
        let (_, rest) = report.split_once(label).unwrap_or_else(|| panic!("{report}"));
        rest.split(|c: char| !c.is_ascii_digit()).next().unwrap().parse().unwrap()
    };
    // Before 15, pgbench counts no failures: each aborts a client.
    let has_count = report.contains("failed transactions: ");
    let failed = if has_count { number("failed transactions: ") } else { 0 };
    Told { done: number("actually processed: "), failed }
}

pub(crate) async fn create_bank(url: &str, branches: u32) {
    run(url, &format!("-i -q -I dtGp -s {branches}"), None).await;
}

/// Each transaction adds its delta to an account, a teller, a branch and the history.
pub(crate) async fn assert_books_balance(direct: &Direct, done: u64) {
    assert_eq!(direct.count("pgbench_history").await, done);
    let total = direct.text("SELECT sum(delta) FROM pgbench_history").await;
    for sum in [
        "abalance) FROM pgbench_accounts",
        "tbalance) FROM pgbench_tellers",
        "bbalance) FROM pgbench_branches",
    ] {
        assert_eq!(direct.text(&format!("SELECT sum({sum}")).await, total);
    }
}

/// Loses the request, loses the reply or delivers the request late, at any request with SQL.
pub(crate) fn break_link(relay: &Relay, chance: f64, seed: u64) -> Injection {
    let faults = [Fault::CutBefore, Fault::CutAfter, Fault::DeliverLate];
    let plan = Plan::mix(Point::Any, faults, seed).chance(chance, seed);
    relay.inject_with(plan.hold(Duration::from_millis(20)))
}

/// Returns how many faults have fired, which must be some.
pub(crate) async fn mend(injections: &[Injection]) -> u64 {
    for injection in injections {
        injection.cancel();
        injection.release().await;
    }
    let fired = injections.iter().map(Injection::fired).sum();
    assert!(fired > 0);
    fired
}

#[tokio::test(flavor = "multi_thread")]
async fn tpc_b_lands_once_over_a_link_that_breaks_anywhere() {
    let fixture = ProxyFixture::new().await;
    create_bank(&fixture.url, 1).await;
    let mut done = 0;
    for (seed, mode) in ["simple", "extended", "prepared"].into_iter().enumerate() {
        let faults = break_link(&fixture.relay, 0.02, seed as u64);
        let told =
            pgbench(&fixture.proxy_url(), &format!("-c4 -t{} -M {mode}", scaled(50)), None).await;
        let fired = mend(&[faults]).await;
        println!("TPC-B, {mode}: {fired} faults, {told:?}");
        done += told.done;
        assert_books_balance(&fixture.direct, done).await;
        assert!(told.failed * 20 <= fired, "{fired} faults, {told:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn autocommit_inserts_land_once_over_a_link_that_breaks_anywhere() {
    let fixture = ProxyFixture::new().await;
    for (seed, mode) in ["simple", "extended", "prepared"].into_iter().enumerate() {
        fixture.direct.run("TRUNCATE t").await;
        let faults = break_link(&fixture.relay, 0.04, seed as u64);
        let flags = format!("-c4 -t{} -M {mode}", scaled(75));
        let told = pgbench(&fixture.proxy_url(), &flags, Some(INSERT)).await;
        println!("INSERT, {mode}: {} faults, {told:?}", mend(&[faults]).await);
        assert_eq!((fixture.direct.count("t").await, told.failed), (told.done, 0));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn serializable_conflicts_hardly_reach_pgbench() {
    let fixture = ProxyFixture::with(|config| Config { policy: Policy::default(), ..config }).await;
    if fixture.direct.major_version().await < 15 {
        // Its pgbench stops at the first conflict.
        return;
    }
    create_bank(&fixture.url, 4).await;
    let database = &fixture.database;
    let sql = format!("ALTER DATABASE {database} SET default_transaction_isolation = serializable");
    fixture.direct.run(&sql).await;
    let flags = format!("-c8 -t{}", scaled(100));
    let direct = pgbench(&fixture.url, &flags, None).await;
    let proxied = pgbench(&fixture.proxy_url(), &flags, None).await;
    println!("SERIALIZABLE: {direct:?} directly, {proxied:?} through the proxy");
    assert_books_balance(&fixture.direct, direct.done + proxied.done).await;
    // The share depends on the machine's load, so this is looser than the manual's figure.
    assert!(direct.failed > 100 && proxied.failed * 20 <= direct.failed, "{direct:?} {proxied:?}");
}
