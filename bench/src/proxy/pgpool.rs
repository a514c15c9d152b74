//! Pgpool-II in raw mode, in which it neither parses for replicas nor balances.

use std::fs;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::PathBuf;

use anyhow::Result;

use super::child::{Child, command};

pub fn program() -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin".into()]);
    folders.map(|folder| folder.join("pgpool")).find(|file| file.is_file())
}

/// Gives the port on which it listens.
pub async fn start(program: PathBuf, upstream: u16) -> Result<(Child, u16)> {
    let free = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr().map(|at| at.port());
    let (port, control_port, folder) = (free()?, free()?, tempfile::tempdir()?);
    let here = folder.path().display();
    let settings = format!(
        "backend_clustering_mode = 'raw'
         backend_hostname0 = '127.0.0.1'
         backend_port0 = {upstream}
         listen_addresses = '127.0.0.1'
         port = {port}
         pcp_listen_addresses = '127.0.0.1'
         pcp_port = {control_port}
         socket_dir = '{here}'
         pcp_socket_dir = '{here}'
         logdir = '{here}'
         pid_file_name = '{here}/pid'
         pool_passwd = ''
         load_balance_mode = off
         num_init_children = 20
         "
    );
    fs::write(folder.path().join("pgpool.conf"), settings)?;
    fs::write(folder.path().join("pcp.conf"), "")?;
    let mut command = command(program);
    command.args(["-n", "-f", &format!("{here}/pgpool.conf"), "-F", &format!("{here}/pcp.conf")]);
    let mut child = Child::spawn(&mut command, folder)?;
    child.wait_for(|_| TcpStream::connect((Ipv4Addr::LOCALHOST, port)).ok()).await?;
    Ok((child, port))
}
