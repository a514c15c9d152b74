//! The closures that calls take.

use std::fmt;
use std::ops::{Deref, DerefMut};

use super::Driver;

/// The transaction of one attempt. It dereferences to the driver's own handle, so that
/// `&mut **tx` is an executor for sqlx and Diesel, and `&**tx` one for SeaORM.
pub struct Tx<'c, D: Driver> {
    pub(crate) open: D::Open<'c>,
    pub(crate) attempt: u32,
}

impl<D: Driver> Tx<'_, D> {
    /// Which attempt this is, counting from 1.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }
}

impl<'c, D: Driver> Deref for Tx<'c, D> {
    type Target = D::Transaction<'c>;

    fn deref(&self) -> &Self::Target {
        D::handle(&self.open)
    }
}

impl<D: Driver> DerefMut for Tx<'_, D> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        D::handle_mut(&mut self.open)
    }
}

impl<D: Driver> fmt::Debug for Tx<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tx").field("attempt", &self.attempt).finish_non_exhaustive()
    }
}

/// Names an async closure's future, which is the only way to require that it be `Send`.
pub trait SendFn<A, O>: AsyncFnOnce(A) -> O + FnOnce(A) -> <Self as SendFn<A, O>>::Future {
    type Future: Future<Output = O> + Send;
}

impl<A, O, F, Fut> SendFn<A, O> for F
where
    F: AsyncFnOnce(A) -> O + FnOnce(A) -> Fut,
    Fut: Future<Output = O> + Send,
{
    type Future = Fut;
}

/// The work of a transaction: `async |tx| { ..; Ok(value) }`, where `tx` is a `&mut` [`Tx`].
///
/// The closure is cloned for each attempt. It may borrow anything, but not mutably, and what it
/// moves must be `Clone`. Return what you need from it, since a failed attempt's value is dropped.
#[diagnostic::on_unimplemented(
    message = "this is not a closure that pgretry can run again",
    note = "write `async |tx| {{ ..; Ok(value) }}`, not `|tx| async move {{ .. }}`",
    note = "it is cloned for each attempt, so it cannot change what it borrows: return a value"
)]
pub trait TxFn<D: Driver, T, E>:
    for<'a, 'c> SendFn<&'a mut Tx<'c, D>, Result<T, E>> + Clone + Send
{
}

impl<D: Driver, T, E, F> TxFn<D, T, E> for F where
    F: for<'a, 'c> SendFn<&'a mut Tx<'c, D>, Result<T, E>> + Clone + Send
{
}

/// Work in autocommit: `async |conn| { ..; Ok(value) }`, where `conn` is a `&mut` to the driver's
/// [connection](Driver::Connection). It is cloned for each attempt, as a [`TxFn`] is.
///
/// A function of your own that takes one must be generic over `D`: the compiler cannot resolve
/// `impl ConnFn<PgPool, ..>`.
#[diagnostic::on_unimplemented(
    message = "this is not a closure that pgretry can run again",
    note = "write `async |conn| {{ ..; Ok(value) }}`, not `|conn| async move {{ .. }}`",
    note = "it is cloned for each attempt, so it cannot change what it borrows: return a value"
)]
pub trait ConnFn<D: Driver, T, E>:
    for<'a> SendFn<&'a mut D::Connection, Result<T, E>> + Clone + Send
{
}

impl<D: Driver, T, E, F> ConnFn<D, T, E> for F where
    F: for<'a> SendFn<&'a mut D::Connection, Result<T, E>> + Clone + Send
{
}
