//! A connection to a server: logging in, and running pgretry's own SQL on it.

use std::future::poll_fn;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::BoxFuture;
use pgretry_cluster::error::{Fault, FaultKind, within};
use pgretry_cluster::plumbing::lock;
use pgretry_cluster::sql::{Session, Source, Sql, Step, Usage};
use pgretry_connect::{ChannelBinding, Encryption, SocketOptions, libpq_fails_too};
use pgretry_core::sqlstate;
use pgretry_session::{Frame, Framer, Opening, Piece, Sender, Startup, first_column, read_error};

use super::answers::{Answers, Stage};
use super::config::{Node, is_loopback};
use super::credential::{Credential, Trust, is_about_missing_password, is_own_refusal, refusal};
use super::dial::{Way, lost};
use super::stream::Stream;

/// The most notices and parameters that a login may bring.
const MOST_GREETINGS: usize = 256;

/// Where a node is.
#[derive(Clone)]
pub(super) struct Endpoint {
    /// The node's place in the cluster.
    pub(super) index: usize,
    /// A reload replaces it.
    pub(super) node: Arc<Mutex<Arc<Node>>>,
    pub(super) options: Option<SocketOptions>,
    pub(super) channel_binding: ChannelBinding,
}

pub(super) struct Upstream {
    pub(super) stream: Stream,
    framer: Framer,
    /// The login's ParameterStatus and NoticeResponse messages.
    pub(super) greetings: Vec<Frame>,
    pub(super) key: CancelKey,
}

#[derive(Clone)]
pub(super) struct CancelKey {
    way: Way,
    /// The body of BackendKeyData, which starts with the process id.
    pub(super) data: Vec<u8>,
}

impl Endpoint {
    pub(super) async fn log_in(
        &self,
        startup: &Startup,
        with: &Credential,
    ) -> Result<Upstream, Fault> {
        Box::pin(self.log_in_either_way(startup, with)).await.inspect_err(|fault| with.note(fault))
    }

    /// After a refused certificate or a refusal by pg_hba.conf, `sslmode` may allow the other way.
    async fn log_in_either_way(
        &self,
        startup: &Startup,
        with: &Credential,
    ) -> Result<Upstream, Fault> {
        let node = lock(&self.node).clone();
        let (encryption, second) =
            node.tls.as_ref().map_or((Encryption::Disable, None), |tls| (tls.first, tls.second));
        let mut way = Way { node, options: self.options, encryption, address: None, binding: None };
        let may_depend_on_tls = |fault: &Fault| {
            fault.has_code(sqlstate::INVALID_AUTHORIZATION) && !is_about_missing_password(fault)
        };
        let first = match self.log_in_by(&mut way, startup, with).await {
            Err(fault) if may_depend_on_tls(&fault) => fault,
            result => return result,
        };
        // What the proxy cannot do over TLS, libpq may, so that is no reason to drop the encryption.
        let handshake = first.source.as_ref().and_then(|source| source.downcast_ref());
        let may_go_plain = !is_own_refusal(&first) || handshake.is_some_and(libpq_fails_too);
        let is_allowed = |second: &Encryption| {
            *second != way.encryption && (*second != Encryption::Disable || may_go_plain)
        };
        let Some(encryption) = second.filter(is_allowed) else {
            return Err(first);
        };
        let result =
            self.log_in_by(&mut Way { encryption, binding: None, ..way }, startup, with).await;
        result.map_err(|second| if may_depend_on_tls(&second) { first } else { second })
    }

    async fn log_in_by(
        &self,
        way: &mut Way,
        startup: &Startup,
        with: &Credential,
    ) -> Result<Upstream, Fault> {
        let limit = self.options.and_then(|options| options.connect_timeout);
        let stream = within(limit.unwrap_or(Duration::MAX), way.dial()).await?;
        stream.write_all(&startup.message()).await.map_err(lost)?;
        let shows_certificate = way.encryption != Encryption::Disable
            && way
                .node
                .tls
                .as_ref()
                .is_some_and(|tls| tls.config.client_auth_cert_resolver.has_certs());
        let mut answers = Answers {
            user: startup.get("user").unwrap_or_default(),
            password: with.proof.passwords.for_node(self.index),
            may_go_unchecked: match with.proof.trust {
                Trust::Never => false,
                Trust::OnLoopback => way.address.is_some_and(is_loopback) && !shows_certificate,
                Trust::Always => true,
            },
            channel_binding: self.channel_binding,
            binding: way.binding.clone(),
            stage: Stage::Unasked,
        };
        let key = CancelKey { way: way.clone(), data: Vec::new() };
        let framer = Framer::new(Sender::Server);
        let mut upstream = Upstream { stream, framer, greetings: Vec::new(), key };
        loop {
            let frame = upstream.next().await?;
            match frame.tag() {
                b'Z' if matches!(answers.stage, Stage::Accepted) => return Ok(upstream),
                b'Z' => return Err(refusal("the server skipped the end of the login")),
                b'E' => return Err(Fault::server(read_error(&frame).with_fatal(true))),
                b'R' => {
                    if let Some(reply) = answers.to(frame.body()).await? {
                        upstream.stream.write_all(reply.bytes()).await.map_err(lost)?;
                    }
                }
                b'K' => upstream.key.data = frame.body().to_vec(),
                b'S' | b'N' if frame.is_whole() && upstream.greetings.len() < MOST_GREETINGS => {
                    upstream.greetings.push(frame);
                }
                _ => {}
            }
        }
    }
}

impl CancelKey {
    /// Returns once the server has acted on it, which it shows by closing.
    pub(super) async fn cancel(&self) -> Result<(), Fault> {
        let stream = Box::pin(self.way.clone().dial()).await?;
        stream.write_all(&Opening::cancel_message(&self.data)).await.map_err(lost)?;
        stream.read(&mut [0]).await.map(drop).map_err(lost)
    }
}

impl Upstream {
    /// What has been read past the last ReadyForQuery.
    pub(super) fn unread(&self) -> &[u8] {
        self.framer.unread()
    }

    /// The next message. Of a long one it gives only the start.
    async fn next(&mut self) -> Result<Frame, Fault> {
        loop {
            match self.framer.take().map_err(|why| Fault::new(FaultKind::Lost).because(why))? {
                Some(Piece::Start(frame)) => return Ok(frame),
                Some(Piece::More(_)) => {}
                None => {
                    let (had, Self { stream, framer, .. }) =
                        (self.framer.unread().len(), &mut *self);
                    poll_fn(|cx| stream.poll_lend(cx, |bytes| framer.feed(bytes)))
                        .await
                        .map_err(lost)?;
                    if framer.unread().len() == had {
                        return Err(lost(io::ErrorKind::UnexpectedEof.into()));
                    }
                }
            }
        }
    }

    async fn run(&mut self, request: Vec<u8>) -> Result<Option<String>, Fault> {
        self.stream.write_all(&request).await.map_err(lost)?;
        let mut result = None;
        loop {
            let frame = match self.next().await {
                Ok(frame) => frame,
                Err(fault) => return Err(result.and_then(Result::err).map_or(fault, Fault::fatal)),
            };
            match frame.tag() {
                b'Z' => return result.unwrap_or(Ok(None)),
                b'E' => result = Some(Err(Fault::server(read_error(&frame)))),
                b'D' if result.is_none() => result = Some(Ok(first_column(&frame))),
                _ => {}
            }
        }
    }
}

impl Sql for Upstream {
    fn batch<'a>(&'a mut self, sql: &'a str) -> Step<'a, ()> {
        Box::pin(async move { self.text(sql, &[]).await.map(drop) })
    }

    fn text<'a>(&'a mut self, sql: &'a str, params: &'a [&'a str]) -> Step<'a, Option<String>> {
        Box::pin(self.run(pgretry_session::text_request(sql, params)))
    }

    fn reads_batches(&self) -> bool {
        true
    }
}

impl Session for Upstream {
    fn sql(&mut self) -> &mut dyn Sql {
        self
    }

    /// A goodbye keeps the server from logging a lost client.
    fn release(self: Box<Self>, _: Duration) {
        drop(self.stream.try_write(Frame::new(b'X', &[]).bytes()));
    }
}

/// One role's own logins to one database on one node. There is no pool.
pub(super) struct Logins {
    pub(super) endpoint: Endpoint,
    pub(super) startup: Startup,
    pub(super) credential: Arc<Credential>,
}

impl Source for Logins {
    fn pooled(&self) -> Step<'_, Box<dyn Session>> {
        self.direct()
    }

    fn direct(&self) -> Step<'_, Box<dyn Session>> {
        Box::pin(async {
            Ok(Box::new(self.endpoint.log_in(&self.startup, &self.credential).await?) as _)
        })
    }

    fn usage(&self) -> Usage {
        Usage { limit: usize::MAX, ..Usage::default() }
    }

    fn evict(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}
