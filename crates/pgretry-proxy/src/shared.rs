//! What all sessions of a proxy share.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pgretry_cluster::database::{Database, Tables};
use pgretry_cluster::error::ConfigError;
use pgretry_cluster::nodes::Cluster;
use pgretry_cluster::plumbing::lock;
use pgretry_cluster::settings::{Choices, Spec, check_scope_name};
use pgretry_cluster::telemetry::{Listener, Telemetry};
use pgretry_session::{Options, Startup};
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::config::{Access, Config, Node, is_loopback};
use super::credential::{Credential, Passwords, Proof};
use super::key_report::KeyReport;
use super::tally::Counts;
use super::tenant::Tenant;
use super::tickets::Tickets;
use super::upstream::{Endpoint, Logins};

/// A cancel request, which is dropped once it has been acted on.
pub(super) type Cancel = oneshot::Sender<()>;

/// A user and a database.
type Names = (Vec<u8>, Vec<u8>);

pub(super) struct Shared {
    pub(super) cluster: Arc<Cluster>,
    pub(super) endpoints: Vec<Endpoint>,
    pub(super) options: Options,
    pub(super) spec: Spec,
    pub(super) log_room: AtomicUsize,
    pub(super) counts: Counts,
    pub(super) tickets: Arc<Tickets>,
    pub(super) keys: KeyReport,
    pub(super) access: Mutex<Access>,
    pub(super) listens_on_loopback: bool,
    pub(super) login_timeout: Duration,
    /// One for each client that may still come.
    pub(super) seats: Semaphore,
    pub(super) max_clients: usize,
    pub(super) replay_memory: usize,
    /// By the body of the BackendKeyData that each client was given.
    pub(super) sessions: Mutex<HashMap<Vec<u8>, mpsc::Sender<Cancel>>>,
    tables: Tables,
    tenants: Mutex<HashMap<(Names, Proof), Arc<Tenant>>>,
    /// Those whose latest login took a password, so that the server need not be tried without.
    with_password: Mutex<HashSet<Names>>,
}

impl Shared {
    pub(super) fn new(config: Config, listen: SocketAddr) -> Result<Self, ConfigError> {
        let Config { nodes, witness, engine, commit_scope, quorum_commit, .. } = config;
        commit_scope.as_deref().map(check_scope_name).transpose().map_err(ConfigError::new)?;
        let addresses = nodes.iter().map(|node| node.host.label()).enumerate().collect();
        let choices = Choices {
            witness,
            engine,
            commit_scope,
            quorum_commit,
            addresses,
            ..Choices::default()
        };
        let tickets = Arc::new(Tickets::default());
        let hearing = tickets.clone();
        let listener: Listener = Box::new(move |event| hearing.hear(event));
        let telemetry = Telemetry::new("proxy", Some(listener), config.log_error_text);
        let endpoint = |(index, node): (usize, Node)| Endpoint {
            index,
            node: Arc::new(Mutex::new(node.into())),
            options: config.socket,
            channel_binding: config.channel_binding,
        };
        let Config { replay, protect_autocommit, keep, transaction_memory: log_limit, .. } = config;
        Ok(Self {
            tables: Tables::new(&config.schema)?.trusting(config.trusted_roles)?,
            cluster: Cluster::new(nodes.len(), config.policy, choices, telemetry).into(),
            endpoints: nodes.into_iter().enumerate().map(endpoint).collect(),
            options: Options { replay, protect_autocommit, keep, log_limit },
            spec: Spec::own("proxy"),
            log_room: config.replay_memory.into(),
            counts: Counts::new(config.max_clients),
            tickets,
            keys: KeyReport::new(),
            access: config.access.into(),
            listens_on_loopback: is_loopback(listen),
            login_timeout: config.login_timeout,
            seats: Semaphore::new(config.max_clients),
            max_clients: config.max_clients,
            replay_memory: config.replay_memory,
            with_password: Mutex::default(),
            sessions: Mutex::default(),
            tenants: Mutex::default(),
        })
    }

    /// Also forgets the tenants at which no login has succeeded, so that names cannot pile up.
    pub(super) fn tenant(&self, names: &Names, proof: Proof) -> Arc<Tenant> {
        let mut tenants = lock(&self.tenants);
        let login = (names.clone(), proof.clone());
        if !tenants.contains_key(&login) {
            let was_reached = |tenant: &Tenant| {
                tenant.database.routes.all().iter().any(|route| lock(&route.engine).is_some())
            };
            tenants.retain(|_, tenant| Arc::strong_count(tenant) > 1 || was_reached(tenant));
        }
        tenants.entry(login).or_insert_with(|| self.new_tenant(names, proof).into()).clone()
    }

    /// Forgets the user's earlier passwords, unless a session still has one.
    pub(super) fn note_login(&self, names: &Names, tenant: &Tenant) {
        lock(&self.tenants).retain(|(of, _), other| of != names || Arc::strong_count(other) > 1);
        if tenant.credential.proof.passwords != Passwords::None {
            lock(&self.with_password).insert(names.clone());
        }
    }

    pub(super) fn wants_password(&self, names: &Names) -> bool {
        lock(&self.with_password).contains(names)
    }

    pub(super) fn doubt_password(&self, names: &Names) {
        lock(&self.with_password).remove(names);
    }

    fn new_tenant(&self, (user, database): &Names, proof: Proof) -> Tenant {
        let credential = Arc::new(Credential::new(proof));
        let startup = Startup::default()
            .with("user", user)
            .with("database", database)
            .with("client_encoding", b"UTF8")
            .with("application_name", b"pgretry proxy");
        let logins = |endpoint: &Endpoint| {
            Box::new(Logins {
                endpoint: endpoint.clone(),
                startup: startup.clone(),
                credential: credential.clone(),
            }) as _
        };
        let sources = self.endpoints.iter().map(logins).collect();
        Tenant::new(Database::new(self.cluster.clone(), sources, self.tables.clone()), credential)
    }
}
