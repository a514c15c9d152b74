//! A setting that can be replaced while it is borrowed.

use std::ops::Deref;
use std::sync::OnceLock;

/// It dereferences to its latest value. Earlier ones are kept, since a session may borrow one for as
/// long as it lasts, so it suits only what an operator changes.
pub struct Reloadable<T> {
    value: T,
    next: OnceLock<Box<Self>>,
}

impl<T> Reloadable<T> {
    pub fn new(value: T) -> Self {
        Self { value, next: OnceLock::new() }
    }

    pub fn replace(&self, value: T) {
        let mut new = Box::new(Self::new(value));
        while let Err(refused) = self.latest().next.set(new) {
            new = refused;
        }
    }

    fn latest(&self) -> &Self {
        let mut latest = self;
        while let Some(next) = latest.next.get() {
            latest = next;
        }
        latest
    }
}

impl<T> Deref for Reloadable<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.latest().value
    }
}
