//! A client's side of the login: encryption, the startup message, and the password.

use std::io;
use std::net::SocketAddr;

use pgretry_connect::Identity;
use pgretry_core::sqlstate;
use pgretry_session::{Frame, Opening, ReplyTag, RequestTag, Severity, own_error};
use postgres_protocol::authentication::sasl::{SCRAM_SHA_256, SCRAM_SHA_256_PLUS};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use uuid::Uuid;

use super::scram::Challenge;
use super::users::Users;
use crate::net::{AcceptedSocket, Stream, auth_code, is_loopback, is_own_user, tune};
use crate::upstream::Passwords;

/// PostgreSQL's own limit, which leaves room for the tokens that clouds use as passwords.
const MAX_PASSWORD_LEN: usize = 65_535;
/// The first byte of a TLS handshake.
const TLS_HANDSHAKE: u8 = 0x16;

/// What a client is told before its connection is closed. It may be nothing.
#[derive(Default)]
pub(crate) struct FinalError(pub(crate) Vec<u8>);

impl FinalError {
    pub(crate) fn fatal(code: &str, message: &str) -> Self {
        Self(own_error(Severity::Fatal, code, message, None).bytes().to_vec())
    }

    pub(crate) fn violation(what: impl std::fmt::Display) -> Self {
        Self::fatal(sqlstate::PROTOCOL_VIOLATION, &format!("the client sent {what}"))
    }
}

impl From<io::Error> for FinalError {
    fn from(_: io::Error) -> Self {
        Self::default()
    }
}

pub(crate) struct ClientHandshake {
    pub(crate) stream: Stream,
    /// Whether nobody on the network can read it.
    is_private: bool,
    /// The hash of the certificate that the client was shown.
    binding: Option<Vec<u8>>,
    /// Whether it is on loopback TCP, and runs as the proxy's own system user.
    pub(crate) is_own_user: bool,
    /// `None` on a Unix socket.
    pub(crate) peer: Option<SocketAddr>,
}

type Opened = (ClientHandshake, Result<Opening, FinalError>);

impl ClientHandshake {
    fn new(stream: Stream, is_private: bool, binding: Option<Vec<u8>>) -> Self {
        Self { stream, is_private, binding, is_own_user: false, peer: None }
    }

    pub(crate) async fn open(
        client: AcceptedSocket,
        identity: Option<&Identity>,
    ) -> io::Result<Opened> {
        let tcp = match client {
            AcceptedSocket::Tcp(tcp) => TcpStream::from_std(tcp)?,
            // As with PostgreSQL, a Unix socket has no TLS.
            AcceptedSocket::Local(local) => {
                return Self::negotiate(local.into_stream()?, true, None).await;
            }
        };
        drop(tune(&tcp, None));
        let peer = tcp.peer_addr()?;
        let is_private = is_loopback(peer);
        let mut first = [0];
        tcp.peek(&mut first).await?;
        let is_own_user = is_private && is_own_user(tcp.local_addr()?, peer);
        let (handshake, opening) = match identity.filter(|_| first == [TLS_HANDSHAKE]) {
            Some(identity) => Self::encrypt(Stream::new(tcp), identity, true).await?,
            None => Self::negotiate(Stream::new(tcp), is_private, identity).await?,
        };
        Ok((Self { is_own_user, peer: Some(peer), ..handshake }, opening))
    }

    /// A client may ask once for GSS, which is declined, and once for TLS.
    async fn negotiate(
        mut stream: Stream,
        is_private: bool,
        identity: Option<&Identity>,
    ) -> io::Result<Opened> {
        let mut declined = Vec::new();
        loop {
            match (read_opening(stream.io()).await, identity) {
                (Ok(Opening::Tls), Some(identity)) => {
                    stream.write_all(b"S").await?;
                    return Self::encrypt(stream, identity, false).await;
                }
                (Ok(asked @ (Opening::Tls | Opening::Gss)), _) if !declined.contains(&asked) => {
                    stream.write_all(b"N").await?;
                    declined.push(asked);
                }
                (opening, _) => {
                    let handshake = Self::new(stream, is_private, None);
                    return Ok((handshake, opening));
                }
            }
        }
    }

    async fn encrypt(plain: Stream, identity: &Identity, is_direct: bool) -> io::Result<Opened> {
        let mut tls = TlsAcceptor::from(identity.config.clone()).accept(plain.into_io()).await?;
        let opening = if is_direct && tls.get_ref().1.alpn_protocol().is_none() {
            Err(FinalError::violation("direct TLS without the ALPN protocol \"postgresql\""))
        } else {
            read_opening(&mut tls).await
        };
        let binding = identity.end_point_hash.clone();
        Ok((Self::new(Stream::new(tls), true, binding), opening))
    }

    /// Asks for the password itself, which only the server can judge.
    pub(crate) async fn ask_password(&mut self) -> Result<Passwords, FinalError> {
        if !self.is_private {
            let why = "a password would cross the network in clear text; use sslmode=require";
            return Err(FinalError::fatal(sqlstate::INVALID_AUTHORIZATION, why));
        }
        match self.ask(auth_code::CLEARTEXT, b"").await?.strip_suffix(b"\0") {
            Some([]) => Err(FinalError::fatal(sqlstate::INVALID_PASSWORD, "the password is empty")),
            Some(password) if !password.contains(&0) => Ok(Passwords::Everywhere(password.into())),
            _ => Err(FinalError::violation("a malformed password message")),
        }
    }

    /// Gives what the servers are told for this user, once the client has proved its password.
    pub(crate) async fn check_password(
        &mut self,
        users: &Users,
        user: &[u8],
    ) -> Result<Passwords, FinalError> {
        let (verifier, passwords) = users.find(user);
        let plus = self.binding.as_ref().map(|_| format!("{SCRAM_SHA_256_PLUS}\0"));
        let offer = format!("{}{SCRAM_SHA_256}\0\0", plus.unwrap_or_default());
        let answer = self.ask(auth_code::SASL, offer.as_bytes()).await?;
        let mechanism = answer.split(|byte| *byte == 0).next().unwrap_or_default();
        // A length stands between the mechanism and the message.
        let first = answer.get(mechanism.len() + 5..).unwrap_or_default();
        let nonce = Uuid::new_v4().simple().to_string();
        let challenge =
            Challenge::new(&verifier, mechanism, first, self.binding.as_deref(), &nonce)
                .map_err(FinalError::violation)?;
        let proof = self.ask(auth_code::SASL_CONTINUE, challenge.message.as_bytes()).await?;
        let Some(last) = challenge.check(&verifier, &proof) else {
            let why = format!(
                "password authentication failed for user \"{}\"",
                String::from_utf8_lossy(user)
            );
            return Err(FinalError::fatal(sqlstate::INVALID_PASSWORD, &why));
        };
        self.stream.write_all(auth_message(auth_code::SASL_FINAL, last.as_bytes()).bytes()).await?;
        Ok(passwords)
    }

    async fn ask(&mut self, code: u32, data: &[u8]) -> Result<Vec<u8>, FinalError> {
        self.stream.write_all(auth_message(code, data).bytes()).await?;
        let io = self.stream.io();
        match (io.read_u8().await?, io.read_u32().await? as usize) {
            (auth_code::PASSWORD_TAG, length @ 4..=MAX_PASSWORD_LEN) => {
                Ok(read(io, length - 4).await?)
            }
            (tag, _) if RequestTag::from(tag) == RequestTag::Terminate => {
                Err(FinalError::default())
            }
            _ => Err(FinalError::violation("something other than a password of at most 64 KiB")),
        }
    }
}

/// An Authentication message.
pub(crate) fn auth_message(code: u32, data: &[u8]) -> Frame {
    Frame::new(ReplyTag::Authentication, &[&code.to_be_bytes(), data])
}

/// Reads no further, so that no plain text can pass for the start of what TLS protects.
async fn read_opening(from: &mut (impl AsyncRead + Unpin)) -> Result<Opening, FinalError> {
    let header = from.read_u32().await?.to_be_bytes();
    let body = read(from, Opening::length(header).map_err(FinalError::violation)?).await?;
    Opening::read(&body).map_err(FinalError::violation)
}

async fn read(from: &mut (impl AsyncRead + Unpin), length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    from.read_exact(&mut bytes).await.map(|_| bytes)
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn no_password_is_asked_for_where_the_network_could_read_it() {
        let (ours, mut theirs) = tokio::io::duplex(64);
        theirs
            .write_all(Frame::new(auth_code::PASSWORD_TAG, &[b"secret\0"]).bytes())
            .await
            .unwrap();
        let mut handshake = ClientHandshake::new(Stream::new(ours), false, None);
        let FinalError(error) = handshake.ask_password().await.err().unwrap();
        assert!(String::from_utf8_lossy(&error).contains("sslmode=require"));
    }
}
