//! The settings that a session has changed, and what a transaction does to them.

use std::sync::Arc;

use pgretry_sql::Setting;

/// A session whose settings take more bytes than this to restore is pinned.
const MAX_SETTINGS_LEN: usize = 64 << 10;

/// Past this depth of savepoints, a rollback to one leaves the settings in doubt.
const MAX_SAVEPOINTS: usize = 256;

/// The changes that still matter, oldest first. It is cheap to clone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct SessionSettings {
    changes: Arc<Vec<Setting>>,
    replay_is_off: bool,
    replay_locks: Option<bool>,
    is_incomplete: bool,
}

impl SessionSettings {
    pub(crate) fn statements(&self) -> impl Iterator<Item = &[u8]> {
        self.changes.iter().map(|change| &change.sql[..])
    }

    /// The value that the session has given a parameter, unless a RESET ALL has followed.
    pub(crate) fn value(&self, name: &[u8]) -> Option<&[u8]> {
        let latest = self.changes.iter().rfind(|change| change.key == name || change.key == b"all");
        latest.filter(|change| change.key == name).map(|change| &change.value[..])
    }

    /// `pgretry.replay` is off.
    pub(crate) fn replay_is_off(&self) -> bool {
        self.replay_is_off
    }

    /// `pgretry.replay_locks`, if it is set.
    pub(crate) fn replay_locks(&self) -> Option<bool> {
        self.replay_locks
    }

    /// Some changes were too long to keep.
    pub(crate) fn is_incomplete(&self) -> bool {
        self.is_incomplete
    }

    fn add(&mut self, new: Setting) {
        self.replay_is_off = new.replay.map_or(self.replay_is_off, |replay| !replay);
        self.replay_locks = new.replay_locks.unwrap_or(self.replay_locks);
        let changes = Arc::make_mut(&mut self.changes);
        changes.retain(|old| old.key != new.key || old.governs_others());
        changes.push(new);
        // A role or an encoding stays for as long as a change does that was made under it.
        let mut overridden = Vec::new();
        changes.reverse();
        changes.retain(|change| {
            if !change.governs_others() {
                overridden.clear();
            } else if overridden.contains(&change.key) {
                return false;
            } else {
                overridden.push(change.key.clone());
            }
            true
        });
        changes.reverse();
        if self.statements().map(<[u8]>::len).sum::<usize>() > MAX_SETTINGS_LEN {
            self.changes = Arc::default();
            self.is_incomplete = true;
        }
    }
}

/// The settings as they will be if the open transaction commits.
#[derive(Default)]
pub(crate) struct PendingSettings {
    /// `None` while they are as at its start.
    now: Option<SessionSettings>,
    savepoints: Vec<(Vec<u8>, Option<SessionSettings>)>,
    /// It has gone back to a savepoint that is not on record.
    is_in_doubt: bool,
}

impl PendingSettings {
    pub(crate) fn is_in_doubt(&self) -> bool {
        self.is_in_doubt
    }

    pub(crate) fn set(&mut self, at_start: &SessionSettings, changes: Vec<Setting>) {
        let now = self.now.get_or_insert_with(|| at_start.clone());
        for change in changes {
            now.add(change);
        }
    }

    pub(crate) fn savepoint(&mut self, name: Vec<u8>) {
        if self.savepoints.len() == MAX_SAVEPOINTS {
            self.savepoints.remove(0);
        }
        self.savepoints.push((name, self.now.clone()));
    }

    pub(crate) fn release(&mut self, name: &[u8]) {
        self.savepoints.truncate(self.latest(name).unwrap_or(0));
    }

    pub(crate) fn roll_back_to(&mut self, name: &[u8]) {
        self.savepoints.truncate(self.latest(name).map_or(0, |at| at + 1));
        match self.savepoints.last() {
            Some((_, then)) => self.now = then.clone(),
            None => self.is_in_doubt = true,
        }
    }

    pub(crate) fn has_savepoint(&self, name: &[u8]) -> bool {
        self.latest(name).is_some()
    }

    fn latest(&self, name: &[u8]) -> Option<usize> {
        self.savepoints.iter().rposition(|(other, _)| other == name)
    }

    pub(super) fn commit(self, settings: &mut SessionSettings) {
        if let Some(now) = self.now {
            *settings = now;
        }
    }
}
