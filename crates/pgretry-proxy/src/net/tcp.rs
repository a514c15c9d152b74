//! The settings of a TCP socket, on either side.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use pgretry_connect::SocketOptions;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;

/// A silent peer is given up after half a minute, unless the connection string says otherwise.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(15);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(5);
const KEEPALIVE_COUNT: u32 = 3;

pub(crate) fn tune(stream: &TcpStream, given: Option<SocketOptions>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let socket = SockRef::from(stream);
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(given.and_then(|given| given.tcp_user_timeout))?;
    if given.is_some_and(|given| !given.keepalives) {
        return Ok(());
    }
    let keepalive = TcpKeepalive::new()
        .with_time(given.and_then(|given| given.keepalives_idle).unwrap_or(KEEPALIVE_IDLE))
        .with_interval(given.and_then(|g| g.keepalives_interval).unwrap_or(KEEPALIVE_INTERVAL))
        .with_retries(given.and_then(|given| given.keepalives_count).unwrap_or(KEEPALIVE_COUNT));
    socket.set_tcp_keepalive(&keepalive)
}

pub(crate) fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}
