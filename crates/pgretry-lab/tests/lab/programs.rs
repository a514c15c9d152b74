//! PostgreSQL's own clients, unmodified, through the relay.

use pgretry_lab::{Cluster, Fault, Plan, Point, Relay, ServerError, bindir};
use tokio::process::Command;

use crate::support::{Bench, Outcome, text};

async fn run(program: &str, args: &[&str]) -> Outcome<String> {
    let output = Command::new(bindir()?.join(program)).args(args).output().await?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

#[tokio::test]
async fn psql_logs_in_with_scram_and_copies_out() -> Outcome {
    let cluster = Cluster::builder().hba("host all all 127.0.0.1/32 scram-sha-256").start().await?;
    cluster.connect().await?.batch_execute("CREATE USER app PASSWORD 'secret'").await?;
    let relay = Relay::start(&format!("postgres://app:secret@{}/postgres", cluster.addr())).await?;
    let copy = "COPY (SELECT generate_series(1, 3)) TO STDOUT";
    assert_eq!(run("psql", &["-Xwc", copy, &relay.url()]).await?, "1\n2\n3\n");
    let refusal = run("psql", &["-Xwc", copy, &relay.url().replace("secret", "wrong")]).await;
    assert!(refusal.unwrap_err().to_string().contains("password authentication failed"));
    Ok(())
}

#[tokio::test]
async fn pgbench_loads_and_runs_in_every_mode_and_meets_the_faults() -> Outcome {
    let bench = Bench::new().await?;
    let url = bench.relay.url();
    run("pgbench", &["-i", "-q", &url]).await?;
    let version = text(&bench.judge, "SELECT current_setting('server_version_num')").await?;
    if version.parse::<u32>()? < 150_000 {
        // Its pgbench has no --max-tries.
        return Ok(());
    }
    for mode in ["simple", "extended", "prepared"] {
        let error = Fault::ErrorAfter(ServerError::new("40001", "injected"));
        let fault = bench.relay.inject_with(Plan::new(Point::Commit, error).skip(3).times(2));
        run("pgbench", &["-n", "-c2", "-t10", "--max-tries=5", "-M", mode, &url]).await?;
        assert_eq!(fault.fired(), 2);
    }
    // pgbench retried the commits that had succeeded.
    assert_eq!(text(&bench.judge, "SELECT count(*) FROM pgbench_history").await?, "66");
    Ok(())
}
