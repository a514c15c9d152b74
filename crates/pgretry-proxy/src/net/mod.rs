//! Sockets and streams, of either side.

pub(crate) mod auth_code;
mod peer;
mod sockets;
mod stream;
mod tcp;

pub(crate) use peer::is_own_user;
pub(crate) use sockets::{AcceptedSocket, Sockets};
pub(crate) use stream::Stream;
pub(crate) use tcp::{is_loopback, tune};
