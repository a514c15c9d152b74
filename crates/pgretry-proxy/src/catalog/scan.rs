//! What the proxy would make of one node, for `pgretry doctor`.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use pgretry_cluster::error::{Fault, within};
use pgretry_cluster::sql::{DbConnection, Sql, json};
use pgretry_connect::Login;
use pgretry_core::Engine;
use pgretry_session::{Reason, Startup};
use pgretry_sql::Effects;

use super::query::CatalogQuery;
use crate::config::Config;
use crate::upstream::{
    ClientTrust, Credential, CredentialKey, Endpoint, LoginFor, MissingCredential, Passwords,
    Upstream, describe,
};

/// Of a routine in C, only a comment can tell anything.
const ROUTINE_NAMES: &str = "SELECT coalesce(json_agg(DISTINCT proname::text), '[]')::text \
    FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_namespace n ON n.oid = pronamespace \
    JOIN pg_catalog.pg_language l ON l.oid = prolang \
    WHERE (lanname NOT IN ('c', 'internal') OR obj_description(p.oid, 'pg_proc') LIKE '%pgretry:%') \
    AND nspname NOT IN ('pg_catalog', 'information_schema', 'crdb_internal')";

/// What [`scan_routines`] found.
#[derive(Clone, Debug, Default)]
pub struct RoutineScan {
    /// The server asks for no password, so the proxy would refuse other system users.
    pub needs_own_user: bool,
    /// It would refuse its own system user too.
    pub needs_trust: bool,
    /// The routines that pin a session.
    pub pinning: Vec<String>,
    /// The others that keep a transaction from being replayed.
    pub unreplayable: Vec<String>,
}

/// Logs in to one of the nodes as the proxy would, and judges each routine as it would.
///
/// # Errors
///
/// Why the login or a question failed.
pub async fn scan_routines(
    config: &Config,
    index: usize,
    engine: Engine,
    login: &Login,
    password: Option<Vec<u8>>,
) -> Result<RoutineScan, String> {
    let node = Arc::new(Mutex::new(config.nodes.get(index).ok_or("no such node")?.clone().into()));
    let endpoint =
        Endpoint { index, node, options: config.socket, channel_binding: config.channel_binding };
    let startup = Startup::default()
        .with("user", login.user.as_bytes())
        .with("database", login.dbname.as_bytes())
        .with("client_encoding", b"UTF8");
    let passwords = password.map_or(Passwords::None, Passwords::Everywhere);
    let with = |trust| Credential::new(CredentialKey { passwords: passwords.clone(), trust });
    let scanning = async {
        let mut trust = ClientTrust::Never;
        let mut upstream = loop {
            trust = match endpoint.log_in(&startup, &with(trust), LoginFor::Session).await {
                Ok(upstream) => break upstream,
                Err(fault) if !MissingCredential::Trust.caused(&fault) => return Err(fault),
                Err(_) if trust == ClientTrust::Never => ClientTrust::OnLoopback,
                Err(_) => ClientTrust::Always,
            };
        };
        let scan = judge_routines(&mut upstream, engine).await?;
        Box::new(upstream).release(Duration::ZERO);
        Ok(RoutineScan {
            needs_own_user: trust != ClientTrust::Never,
            needs_trust: trust == ClientTrust::Always,
            ..scan
        })
    };
    within(config.policy.limits().commit_timeout, scanning).await.map_err(|fault| describe(&fault))
}

async fn judge_routines(upstream: &mut Upstream, engine: Engine) -> Result<RoutineScan, Fault> {
    let names = json(upstream.secure_text(ROUTINE_NAMES).await?);
    let names = names.as_array().ok_or_else(|| Fault::odd_reply("the routines"))?;
    let reply = upstream.secure_text(&CatalogQuery(engine).sql()).await?.unwrap_or_default();
    let reach = CatalogQuery::parse(&reply).ok_or_else(|| Fault::odd_reply("the catalog"))?.build();
    let mut scan = RoutineScan::default();
    for name in names.iter().filter_map(|name| name.as_str()) {
        let effects = reach.of_routine(name);
        if effects.intersects(Effects::ANY_PIN) {
            scan.pinning.push(name.to_owned());
        } else if Reason::against_replay(effects).is_some() {
            scan.unreplayable.push(name.to_owned());
        }
    }
    Ok(scan)
}
