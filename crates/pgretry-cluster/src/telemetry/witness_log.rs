//! Which witness one database's calls get, logged when it changes.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use pgretry_core::Engine;
use pgretry_core::notices::Throttle;
use tracing::{info, warn};

use super::meters::TARGET;
use super::reporter::Telemetry;
use crate::plumbing::lock;
use crate::settings::Witness;

/// Not the cluster's, since a proxy's databases and roles have witnesses of their own.
#[derive(Default)]
pub(crate) struct WitnessLog(Mutex<HashMap<usize, Logged>>);

#[derive(Default)]
struct Logged {
    choice: Option<Result<Witness, String>>,
    /// Whether a fall to this choice has been warned about.
    is_warned: bool,
    best: Option<Witness>,
    falls: Throttle,
}

/// What one probe of a node found.
pub(crate) struct WitnessProbe<'a> {
    pub node: usize,
    pub address: Option<&'a str>,
    pub engine: Engine,
    /// The error says why there is none.
    pub(crate) choice: Result<Witness, String>,
    /// Whether the ledger is there, and would be chosen if it could be used.
    pub(crate) expects_ledger: bool,
    /// What is in the way of a stronger one.
    pub(crate) obstacle: &'a str,
}

fn strength(witness: Witness) -> u8 {
    match witness {
        Witness::Ledger | Witness::Camo => 2,
        Witness::Xid => 1,
        Witness::Auto | Witness::None => 0,
    }
}

impl WitnessLog {
    pub(crate) fn note(&self, telemetry: &Telemetry, probe: WitnessProbe<'_>, now: Duration) {
        let WitnessProbe { node, address, engine, choice, expects_ledger, obstacle } = probe;
        let db = telemetry.db;
        let system = engine.as_str();
        let mut nodes = lock(&self.0);
        let logged = nodes.entry(node).or_default();
        let is_news = logged.choice.replace(choice.clone()).as_ref() != Some(&choice);
        logged.is_warned &= !is_news;
        let known = logged.best.into_iter().chain(expects_ledger.then_some(Witness::Ledger));
        logged.best = known.chain(choice.clone()).max_by_key(|witness| strength(*witness));
        let fall = logged.best.zip(choice.clone().ok()).filter(|(best, chosen)| {
            strength(*chosen) < strength(*best)
                && !logged.is_warned
                && logged.falls.admit(now).is_some()
        });
        logged.is_warned |= fall.is_some();
        drop(nodes);

        match choice.map(Witness::as_str) {
            _ if !is_news => {}
            Ok(witness) => {
                info!(target: TARGET, db, node, db.system.name = system, witness, "witness chosen");
            }
            Err(problem) => {
                warn!(target: TARGET, db, node, db.system.name = system, problem, "witness unusable");
            }
        }
        if let Some((best, chosen)) = fall {
            let instead_of = best.as_str();
            let witness = chosen.as_str();
            warn!(
                target: TARGET,
                db, node, address, witness, instead_of, problem = obstacle,
                "a weaker witness is in use"
            );
        }
    }
}
