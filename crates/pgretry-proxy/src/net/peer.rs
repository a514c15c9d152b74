//! Whether a client on loopback TCP runs as the proxy's own system user.

use std::net::SocketAddr;

/// `own` and `peer` are the two ends of a connection that the proxy has accepted.
pub(crate) fn is_own_user(own: SocketAddr, peer: SocketAddr) -> bool {
    owner(peer, own).is_some_and(|user| owner(own, peer) == Some(user))
}

/// The user of the open socket from `local` to `remote`, by the kernel's sock_diag interface.
#[cfg(target_os = "linux")]
fn owner(local: SocketAddr, remote: SocketAddr) -> Option<u32> {
    use std::io::Read;
    use std::net::IpAddr;

    use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
    use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, SocketId, StateFlags};
    use netlink_packet_sock_diag::{
        AF_INET, AF_INET6, AF_NETLINK, IPPROTO_TCP, SockDiagMessage, TCP_ESTABLISHED,
    };
    use socket2::{Socket, Type};

    const NETLINK_SOCK_DIAG: i32 = 4;

    let source_address = local.ip().to_canonical();
    let mut request = NetlinkMessage::from(SockDiagMessage::InetRequest(InetRequest {
        family: if matches!(source_address, IpAddr::V4(_)) { AF_INET } else { AF_INET6 },
        protocol: IPPROTO_TCP,
        extensions: ExtensionFlags::empty(),
        states: StateFlags::all(),
        socket_id: SocketId {
            source_address,
            source_port: local.port(),
            destination_address: remote.ip().to_canonical(),
            destination_port: remote.port(),
            interface_id: 0,
            // Any socket.
            cookie: [0xff; 8],
        },
    }));
    request.header.flags = NLM_F_REQUEST;
    request.finalize();
    let mut buffer = [0; 1024];
    let length = request.buffer_len();
    request.serialize(&mut buffer[..length]);

    // The kernel has answered by the time that `send` returns.
    let kernel =
        Socket::new(i32::from(AF_NETLINK).into(), Type::DGRAM, Some(NETLINK_SOCK_DIAG.into()));
    let mut kernel = kernel.ok()?;
    kernel.set_nonblocking(true).ok()?;
    kernel.send(&buffer[..length]).ok()?;
    let length = kernel.read(&mut buffer).ok()?;
    match NetlinkMessage::deserialize(&buffer[..length]).ok()?.payload {
        // A socket that its process has closed passes for root's.
        NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(socket))
            if socket.header.state == TCP_ESTABLISHED =>
        {
            Some(socket.header.uid)
        }
        _ => None,
    }
}

#[cfg(not(target_os = "linux"))]
fn owner(_: SocketAddr, _: SocketAddr) -> Option<u32> {
    None
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::io::Read;
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn only_an_open_socket_has_an_owner() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let own = listener.local_addr().unwrap();
        let client = TcpStream::connect(own).unwrap();
        let (mut accepted, peer) = listener.accept().unwrap();
        assert!(is_own_user(own, peer));

        drop(client);
        assert_eq!(accepted.read(&mut [0]).unwrap(), 0);
        assert_eq!(owner(peer, own), None);
    }
}
