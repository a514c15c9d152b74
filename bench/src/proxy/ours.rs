//! `pgretry proxy`, run as a user would.

use std::path::Path;

use anyhow::{Context, Result};

use super::child::{Child, command};

/// `wrapper` is a program that runs it, with its arguments. Gives the port on which it listens.
pub async fn start(binary: &Path, upstream: u16, wrapper: &[&str]) -> Result<(Child, u16)> {
    let url = format!("postgres://127.0.0.1:{upstream}/");
    start_with(binary, &["--url", &url, "--trust-clients"], wrapper).await
}

/// `flags` name the server, and say how clients log in.
pub async fn start_with(binary: &Path, flags: &[&str], wrapper: &[&str]) -> Result<(Child, u16)> {
    let binary = binary.canonicalize().with_context(|| {
        format!("found no {}: build pgretry-cli, or name it with --binary", binary.display())
    })?;
    let mut command = command(wrapper.first().map_or(binary.as_path(), Path::new));
    if let [_, arguments @ ..] = wrapper {
        command.args(arguments).arg(&binary);
    }
    // A witness that is asked for by name fails rather than give way to a cheaper one.
    command.args(["proxy", "--listen", "0", "--witness", "ledger"]);
    command.args(["--max-clients", "10000", "--drain-timeout", "1s"]);
    command.args(flags);
    let mut child = Child::spawn(&mut command, tempfile::tempdir()?)?;
    let port = |child: &Child| {
        child.output().split_once("Listening on 127.0.0.1:")?.1.split_once('.')?.0.parse().ok()
    };
    let port = child.wait_for(port).await?;
    Ok((child, port))
}
