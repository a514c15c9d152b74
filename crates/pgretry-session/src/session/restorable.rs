//! What a session has that a new connection can be given: settings and prepared statements.

use std::collections::BTreeMap;
use std::sync::Arc;

use pgretry_sql::{Edit, StatementInfo};

use super::prepared::Prepared;
use super::settings::Settings;
use crate::protocol::request::{self, cut_name};

/// A session whose named statements add up to more bytes than this is pinned.
const MOST_PREPARED: usize = 16 << 20;

/// What happens once a request has succeeded.
#[derive(Clone, Debug)]
pub(super) enum Change {
    Parse(Arc<Prepared>),
    Close(Vec<u8>),
    Sql(Edit),
}

/// It is cheap to clone, as it is at each transaction's start.
#[derive(Clone, Debug, Default)]
pub(super) struct Restorable {
    pub(super) unnamed: Option<Arc<Prepared>>,
    pub(super) named: Arc<BTreeMap<Vec<u8>, Arc<Prepared>>>,
    named_size: usize,
    /// A statement was prepared whose text is not kept.
    pub(super) lacks_text: bool,
    /// As of the latest commit.
    pub(super) settings: Settings,
}

impl Restorable {
    pub(super) fn statement(&self, name: &[u8]) -> Option<&Arc<Prepared>> {
        if name.is_empty() { self.unnamed.as_ref() } else { self.named.get(cut_name(name)) }
    }

    pub(super) fn has_room(&self, name: &[u8], size: usize) -> bool {
        name.is_empty() || self.named_size + size <= MOST_PREPARED
    }

    /// No rollback undoes these changes. The others wait for their transaction's end.
    pub(super) fn apply(&mut self, change: &Change) {
        match change {
            Change::Parse(prepared) => self.add(prepared.clone()),
            Change::Sql(Edit::Prepare { name, sql, effects }) => {
                let source = self.has_room(name, sql.len()).then(|| request::query(sql));
                self.add(Prepared::new(name, source, StatementInfo::with(*effects)));
            }
            Change::Close(name) | Change::Sql(Edit::Deallocate(name)) => self.remove(name),
            Change::Sql(Edit::DeallocateAll) => (self.named, self.named_size) = (Arc::default(), 0),
            Change::Sql(Edit::DiscardAll) => {
                *self = Self { unnamed: self.unnamed.take(), ..Self::default() };
            }
            Change::Sql(_) => {}
        }
    }

    fn add(&mut self, prepared: Arc<Prepared>) {
        self.remove(&prepared.name);
        self.lacks_text |= prepared.source.is_none();
        if prepared.name.is_empty() {
            self.unnamed = Some(prepared);
        } else {
            self.named_size += prepared.size();
            Arc::make_mut(&mut self.named).insert(prepared.name.clone(), prepared);
        }
    }

    fn remove(&mut self, name: &[u8]) {
        if name.is_empty() {
            self.unnamed = None;
        } else if let Some(old) = Arc::make_mut(&mut self.named).remove(cut_name(name)) {
            self.named_size -= old.size();
        }
    }
}
