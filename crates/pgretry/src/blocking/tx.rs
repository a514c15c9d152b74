//! What a blocking transaction's closure gets.

use std::fmt;
use std::ops::{Deref, DerefMut};

use super::manager::Manager;

/// The transaction of one attempt. It dereferences to the driver's connection, so Diesel's queries
/// take `&mut **tx`, and those of `postgres` are called on `tx` itself.
///
/// With either driver, `tx.transaction(|tx| ..)` runs its closure in a savepoint.
pub struct Tx<'c, M: Manager> {
    pub(super) connection: &'c mut M::Connection,
    pub(super) attempt: u32,
}

impl<M: Manager> Tx<'_, M> {
    /// Which attempt this is, counting from 1.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }
}

impl<M: Manager> Deref for Tx<'_, M> {
    type Target = M::Connection;

    fn deref(&self) -> &M::Connection {
        self.connection
    }
}

impl<M: Manager> DerefMut for Tx<'_, M> {
    fn deref_mut(&mut self) -> &mut M::Connection {
        self.connection
    }
}

impl<M: Manager> fmt::Debug for Tx<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tx").field("attempt", &self.attempt).finish_non_exhaustive()
    }
}
