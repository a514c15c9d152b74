//! The portals of the open transaction, and the statements that it has only just parsed.

use std::collections::BTreeMap;
use std::sync::Arc;

use pgretry_sql::StatementInfo;

use crate::backend::IdHandling;
use crate::state::Prepared;

#[derive(Default)]
pub(crate) struct Portals {
    portals: ByName<Portal>,
    /// The statements that were parsed since the last Sync, whose replies may be outstanding.
    parsed: ByName<Arc<Prepared>>,
}

pub(crate) struct Portal {
    info: Arc<StatementInfo>,
    statement: Option<Arc<Prepared>>,
    ids: IdHandling,
    has_run: bool,
}

impl Portal {
    pub(crate) fn new(
        info: Arc<StatementInfo>,
        statement: Option<Arc<Prepared>>,
        ids: IdHandling,
    ) -> Self {
        Self { info, statement, ids, has_run: false }
    }

    pub(crate) fn info(&self) -> &Arc<StatementInfo> {
        &self.info
    }

    pub(crate) fn statement(&self) -> Option<&Arc<Prepared>> {
        self.statement.as_ref()
    }

    pub(crate) fn ids(&self) -> IdHandling {
        self.ids
    }

    /// Returns whether this Execute runs its statement. A later one only fetches more rows.
    pub(crate) fn execute(&mut self) -> bool {
        !std::mem::replace(&mut self.has_run, true)
    }
}

impl Portals {
    pub(crate) fn get(&self, name: &[u8]) -> Option<&Portal> {
        self.portals.get(name)
    }

    pub(crate) fn get_mut(&mut self, name: &[u8]) -> Option<&mut Portal> {
        self.portals.get_mut(name)
    }

    pub(crate) fn bind(&mut self, name: &[u8], portal: Portal) {
        self.portals.insert(name, portal);
    }

    pub(crate) fn close(&mut self, name: &[u8]) {
        self.portals.remove(name);
    }

    pub(crate) fn parsed(&self, name: &[u8]) -> Option<&Arc<Prepared>> {
        self.parsed.get(name)
    }

    pub(crate) fn parse(&mut self, name: &[u8], prepared: Arc<Prepared>) {
        self.parsed.insert(name, prepared);
    }

    /// Each Parse has by now succeeded, and is in the session's state, or has failed.
    pub(crate) fn on_ready(&mut self) {
        self.parsed = ByName::default();
    }
}

/// A map in which the unnamed entry, the only one that most clients use, takes no allocation.
struct ByName<T> {
    unnamed: Option<T>,
    named: BTreeMap<Vec<u8>, T>,
}

impl<T> Default for ByName<T> {
    fn default() -> Self {
        Self { unnamed: None, named: BTreeMap::new() }
    }
}

impl<T> ByName<T> {
    fn get(&self, name: &[u8]) -> Option<&T> {
        if name.is_empty() { self.unnamed.as_ref() } else { self.named.get(name) }
    }

    fn get_mut(&mut self, name: &[u8]) -> Option<&mut T> {
        if name.is_empty() { self.unnamed.as_mut() } else { self.named.get_mut(name) }
    }

    fn insert(&mut self, name: &[u8], value: T) {
        match name {
            [] => self.unnamed = Some(value),
            _ => drop(self.named.insert(name.to_vec(), value)),
        }
    }

    fn remove(&mut self, name: &[u8]) {
        match name {
            [] => self.unnamed = None,
            _ => drop(self.named.remove(name)),
        }
    }
}
