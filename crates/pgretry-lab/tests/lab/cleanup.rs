//! A cluster must go when its owner does. The owner is this test binary, run again.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpStream;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use pgretry_lab::{Cluster, wait_until};

use crate::support::{Outcome, shared, text};

const AS_OWNER: &str = "PGRETRY_LAB_TEST_OWNER";

/// As an owner, it then tells where the cluster is, and waits for the end of its input.
#[tokio::test]
async fn a_cluster_in_a_static_serves() -> Outcome {
    let cluster = shared().await;
    assert_eq!(
        text(&cluster.connect().await?, "current_setting('server_encoding')").await?,
        "UTF8"
    );
    if std::env::var_os(AS_OWNER).is_some() {
        println!("\ncluster {} {}", cluster.addr(), cluster.socket_dir().display());
        std::io::stdin().read_to_end(&mut Vec::new())?;
    }
    Ok(())
}

fn owner(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.args(["--exact", "cleanup::a_cluster_in_a_static_serves", "--nocapture"]);
    command.env(AS_OWNER, "1").stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
    command
}

async fn goes_with_its_owner(mut owner: Child, signal_to_group: Option<&str>) -> Outcome {
    let mut lines = BufReader::new(owner.stdout.take().unwrap()).lines().map(Result::unwrap);
    let line = lines.find(|line| line.starts_with("cluster ")).ok_or("the owner failed")?;
    let (addr, dir) = line["cluster ".len()..].split_once(' ').unwrap();
    assert!(TcpStream::connect(addr).is_ok() && Path::new(dir).exists());
    let postmaster = std::fs::read_to_string(format!("{dir}/data/postmaster.pid"))?;
    let status = format!("/proc/{}/status", postmaster.lines().next().unwrap());
    if let Some(signal) = signal_to_group {
        let kill = format!("kill -{signal} -{}", owner.id());
        assert!(Command::new("sh").args(["-c", &kill]).status()?.success());
    }
    owner.wait()?;
    wait_until("the folder is gone", async || !Path::new(dir).exists()).await?;
    let ended = || std::fs::read_to_string(&status).map_or(true, |text| text.contains("zombie"));
    Ok(wait_until("the server has ended", async || ended()).await?)
}

#[tokio::test]
async fn it_goes_on_ctrl_c_and_on_sigkill() -> Outcome {
    for signal in ["INT", "KILL"] {
        goes_with_its_owner(owner(&std::env::current_exe()?).spawn()?, Some(signal)).await?;
    }
    Ok(())
}

#[tokio::test]
async fn it_works_for_an_ordinary_user_and_goes_at_exit() -> Outcome {
    let folder = tempfile::tempdir_in("/tmp")?;
    let mut command = owner(&std::env::current_exe()?);
    if folder.path().metadata()?.uid() == 0 {
        // The build folder may be closed to others. Were this process to write the copy, a child
        // that another test starts could inherit the open file and make it busy.
        let copy = folder.path().join("owner");
        assert!(Command::new("cp").arg(std::env::current_exe()?).arg(&copy).status()?.success());
        for path in [folder.path(), &copy] {
            std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o755))?;
        }
        command = owner(&copy);
        command.uid(65534).gid(65534).current_dir(folder.path()).env_remove("TMPDIR");
    }
    goes_with_its_owner(command.spawn()?, None).await
}

#[tokio::test]
async fn it_is_gone_when_drop_returns() -> Outcome {
    let cluster = Cluster::builder().file("server.key", "key").start().await?;
    let (dir, client) = (cluster.socket_dir().to_owned(), cluster.connect().await?);
    assert_eq!(dir.join("data/server.key").metadata()?.mode() & 0o777, 0o600);
    drop(cluster);
    assert!(!dir.exists());
    assert!(client.batch_execute("SELECT 1").await.is_err());
    Ok(())
}

#[test]
fn a_wrong_folder_of_programs_is_an_error_that_names_it() -> Outcome {
    let output = owner(&std::env::current_exe()?).env("PGRETRY_LAB_BINDIR", "/no/such").output()?;
    assert!(String::from_utf8(output.stderr)?.contains("PGRETRY_LAB_BINDIR is /no/such"));
    Ok(())
}
