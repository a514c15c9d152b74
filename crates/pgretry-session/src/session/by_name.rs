//! Portals or statements, by their names.

use std::collections::BTreeMap;

/// Most clients only use the unnamed one, which takes no allocation here.
pub(super) struct ByName<T> {
    unnamed: Option<T>,
    named: BTreeMap<Vec<u8>, T>,
}

impl<T> Default for ByName<T> {
    fn default() -> Self {
        Self { unnamed: None, named: BTreeMap::new() }
    }
}

impl<T> ByName<T> {
    pub(super) fn get(&self, name: &[u8]) -> Option<&T> {
        if name.is_empty() { self.unnamed.as_ref() } else { self.named.get(name) }
    }

    pub(super) fn get_mut(&mut self, name: &[u8]) -> Option<&mut T> {
        if name.is_empty() { self.unnamed.as_mut() } else { self.named.get_mut(name) }
    }

    pub(super) fn insert(&mut self, name: &[u8], value: T) {
        match name {
            [] => self.unnamed = Some(value),
            _ => drop(self.named.insert(name.to_vec(), value)),
        }
    }

    pub(super) fn remove(&mut self, name: &[u8]) {
        match name {
            [] => self.unnamed = None,
            _ => drop(self.named.remove(name)),
        }
    }
}
