//! A loopback port that stays ours while its server is down.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::net::TcpSocket;

use crate::error::{Error, Result};

/// Below the ports that Linux and macOS give to outgoing connections.
const PORTS: std::ops::Range<u16> = 15_000..30_000;

#[derive(Debug)]
pub(crate) struct Port {
    pub(crate) addr: SocketAddr,
    /// The UDP port of the same number is a lock that every process and user sees, and that the
    /// kernel frees when its owner dies.
    _lock: UdpSocket,
}

impl Port {
    pub(crate) fn reserve() -> Result<Self> {
        // Each search starts further on, so that a stale URL does not reach a newer server.
        static SEARCHES: AtomicUsize = AtomicUsize::new(0);
        let first = (std::process::id() as usize * 61 + SEARCHES.fetch_add(1, Ordering::Relaxed))
            % PORTS.len();
        PORTS
            .cycle()
            .skip(first)
            .take(PORTS.len())
            .find_map(|port| Self::take((Ipv4Addr::LOCALHOST, port).into()).ok())
            .ok_or_else(|| Error::new(format!("no free loopback port in {PORTS:?}")))
    }

    fn take(addr: SocketAddr) -> std::io::Result<Self> {
        let lock = UdpSocket::bind(addr)?;
        let probe = TcpSocket::new_v4()?;
        probe.set_reuseaddr(true)?;
        probe.bind(addr)?;
        Ok(Self { addr, _lock: lock })
    }
}
