//! One host of a connection string: its settings, and the opening of a connection to it.

use std::error::Error as _;
use std::future::poll_fn;

use futures_util::future::BoxFuture;
use pgretry_connect::{
    Encryption, Host, Login, PasswordFile, Refusal, Settings, SocketOptions, Tls, Tries,
};
use tokio::task::JoinHandle;
use tokio_postgres::config::{ChannelBinding, SslMode, SslNegotiation};
use tokio_postgres::error::DbError;
use tokio_postgres::{AsyncMessage, CancelToken, Client, Config, Error};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::contact::Contact;
use crate::output;
use crate::problem::Problem;
use crate::streams::Stream;

type Opened = Result<(Client, JoinHandle<()>), Error>;

#[derive(Clone)]
pub(crate) struct Node {
    host: Host,
    pub(crate) config: Config,
    pub(super) on_notice: fn(&DbError),
    connector: MakeRustlsConnect,
    tries: Tries,
    pub(super) contact: Contact,
}

impl Node {
    pub(crate) fn all(settings: &Settings) -> anyhow::Result<Vec<Self>> {
        let hosts = Host::all(settings)?;
        let login = Login::new(settings)?;
        let shared = shared_config(&login, SocketOptions::new(settings)?);
        let warn = |error: &_| output::note(format_args!("warning: {error:#}"));
        let passwords = match login.password {
            Some(_) => PasswordFile::default(),
            None => PasswordFile::read(settings).inspect_err(warn).unwrap_or_default(),
        };
        let node = |host: Host| {
            let mut config = shared.clone();
            config.host(&host.name).port(host.port);
            if let Some(address) = host.address {
                config.hostaddr(address);
            }
            if let Some(password) = passwords.find(&host, &login.dbname, &login.user) {
                // To libpq, too, it is part of the password.
                if password.ends_with([' ', '\t']) {
                    output::note("warning: the line in the password file ends in white space");
                }
                config.password(password);
            }
            let tls = Tls::new(settings, &host)?;
            config.ssl_mode(ssl_mode(tls.tries.first));
            if tls.is_direct {
                config.ssl_negotiation(SslNegotiation::Direct);
            }
            Ok(Self {
                host,
                config,
                on_notice: |_| {},
                connector: MakeRustlsConnect::new(tls.config),
                tries: tls.tries,
                contact: Contact::default(),
            })
        };
        hosts.into_iter().map(node).collect()
    }

    /// `host:port`, for messages.
    pub(crate) fn name(&self) -> String {
        self.host.label()
    }

    /// The `host:port` to dial, unless it is a Unix socket.
    pub(crate) fn tcp_address(&self) -> Option<String> {
        self.host.tcp_address()
    }

    pub(crate) fn requires_tls(&self) -> bool {
        self.config.get_ssl_mode() == SslMode::Require
    }

    /// From the settings or the password file.
    pub(crate) fn password(&self) -> Option<Vec<u8>> {
        self.config.get_password().map(<[u8]>::to_vec)
    }

    /// Says where no connection could be made and why, if it was tried and none was.
    pub(super) fn obstacle(&self) -> Option<Problem> {
        let mut problem = self.contact.obstacle()?;
        let name = self.name();
        let dialled = self.tcp_address().filter(|address| *address != name);
        let dialled = dialled.map(|address| format!(" at {address}")).unwrap_or_default();
        problem.message = format!("could not connect to {name}{dialled}: {}", problem.message);
        Some(problem)
    }

    /// Opens a connection outside any pool.
    pub(crate) async fn open(&self) -> Opened {
        self.contact.watch(self.open_either_way()).await
    }

    async fn open_either_way(&self) -> Opened {
        let first = match self.open_with(self.tries.first).await {
            Err(error) => error,
            opened => return opened,
        };
        // tokio-postgres does not tell whether `prefer` came to TLS.
        let second = refusal(&first).and_then(|why| self.tries.second(self.tries.first, why));
        let Some(encryption) = second else { return Err(first) };
        self.open_with(encryption).await.map_err(|second| {
            if first.as_db_error().is_some() && refusal(&second).is_some() { first } else { second }
        })
    }

    /// Asks the server to stop the statement that the token's connection is running.
    pub(crate) async fn cancel(&self, token: &CancelToken) -> Result<(), Error> {
        token.cancel_query(self.connector.clone()).await
    }

    async fn open_with(&self, encryption: Encryption) -> Opened {
        let mut config = self.config.clone();
        let (client, mut connection) =
            config.ssl_mode(ssl_mode(encryption)).connect(self.connector.clone()).await?;
        let on_notice = self.on_notice;
        let task = tokio::spawn(async move {
            while let Some(Ok(message)) = poll_fn(|cx| connection.poll_message(cx)).await {
                if let AsyncMessage::Notice(notice) = message {
                    on_notice(&notice);
                    // The server waits meanwhile, so that notices do not pile up here.
                    Stream::Error.until_not_backed_up().await;
                }
            }
        });
        Ok((client, task))
    }
}

impl deadpool_postgres::Connect for Node {
    fn connect(&self, _: &Config) -> BoxFuture<'_, Opened> {
        Box::pin(self.open())
    }
}

fn refusal(error: &Error) -> Option<Refusal> {
    match error.code() {
        Some(code) => Refusal::of_sqlstate(code.code()),
        None => Refusal::of_handshake(error.source()?.downcast_ref()?),
    }
}

fn ssl_mode(encryption: Encryption) -> SslMode {
    match encryption {
        Encryption::Disable => SslMode::Disable,
        Encryption::Prefer => SslMode::Prefer,
        Encryption::Require => SslMode::Require,
    }
}

fn shared_config(login: &Login, socket: SocketOptions) -> Config {
    let mut config = Config::new();
    config.dbname(&login.dbname).user(&login.user);
    config.application_name(login.application_name.as_deref().unwrap_or("pgretry"));
    if let Some(password) = &login.password {
        config.password(password);
    }
    if let Some(options) = &login.options {
        config.options(options);
    }
    config.channel_binding(match login.channel_binding {
        pgretry_connect::ChannelBinding::Disable => ChannelBinding::Disable,
        pgretry_connect::ChannelBinding::Prefer => ChannelBinding::Prefer,
        pgretry_connect::ChannelBinding::Require => ChannelBinding::Require,
    });

    config.keepalives(socket.keepalives);
    if let Some(time) = socket.connect_timeout {
        config.connect_timeout(time);
    }
    if let Some(time) = socket.keepalives_idle {
        config.keepalives_idle(time);
    }
    if let Some(time) = socket.keepalives_interval {
        config.keepalives_interval(time);
    }
    if let Some(count) = socket.keepalives_count {
        config.keepalives_retries(count);
    }
    if let Some(time) = socket.tcp_user_timeout {
        config.tcp_user_timeout(time);
    }
    config
}
