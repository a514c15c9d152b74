//! A small HTTP client, with a connection for each request.

use std::net::SocketAddr;

use axum::body::{Body, to_bytes};
use hyper::{HeaderMap, Request};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpStream;

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) text: String,
    headers: HeaderMap,
}

impl Reply {
    pub(crate) fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap()
    }
}

/// Dropping the future closes the connection, as a client that gives up does.
pub(crate) async fn send(addr: SocketAddr, request: Request<String>) -> anyhow::Result<Reply> {
    let stream = TokioIo::new(TcpStream::connect(addr).await?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
    let exchange = async move {
        let (head, body) = sender.send_request(request).await?.into_parts();
        let text = String::from_utf8(to_bytes(Body::new(body), usize::MAX).await?.to_vec())?;
        Ok(Reply { status: head.status.as_u16(), text, headers: head.headers })
    };
    tokio::join!(exchange, connection).0
}
