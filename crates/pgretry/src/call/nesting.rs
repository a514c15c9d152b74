//! Calls made inside another call's closure.

use std::sync::{Arc, Mutex, Weak};

use pgretry_cluster::database::Database;
use pgretry_cluster::error::{Fault, FaultKind};
use pgretry_cluster::plumbing::lock;

use super::Run;

tokio::task_local! {
    static INSIDE: Arc<Closure>;
}

/// A closure that is running on this task.
struct Closure {
    db: usize,
    outer: Option<Arc<Closure>>,
    /// The `Db` and the fault of the latest nested call that failed. The fault lives as long as that
    /// call's `Failure`, which shows whether the closure passed it on, however it was wrapped.
    nested: Mutex<Option<(usize, Weak<Fault>)>>,
}

/// What is known of a closure's error.
pub(super) struct WorkError {
    /// What the driver found in it.
    pub(super) found: Option<Fault>,
    /// A nested call's trouble, for which only this call can retry.
    pub(super) passed_on: Option<Fault>,
    pub(super) a_nested_call_failed: bool,
}

pub(super) async fn watch(database: &Database, run: Run<'_>) -> Result<(), WorkError> {
    let outer = INSIDE.try_with(Arc::clone).ok();
    let closure = Arc::new(Closure { db: id(database), outer, nested: Mutex::default() });
    INSIDE.scope(closure.clone(), run).await.map_err(|found| {
        let nested = lock(&closure.nested).take();
        let passed_on = nested.as_ref().and_then(|(db, fault)| {
            let fault = fault.upgrade()?;
            match fault.kind {
                // That `Db` has had its own attempts, and its trouble says nothing of ours.
                _ if *db != closure.db => Some(Fault::new(FaultKind::Application)),
                FaultKind::Refused | FaultKind::Application => None,
                _ => Some(Arc::unwrap_or_clone(fault)),
            }
        });
        WorkError { found, passed_on, a_nested_call_failed: nested.is_some() }
    })
}

/// The closures that are running, for work that goes on outside the poll of their call.
#[cfg(any(feature = "diesel-2", feature = "postgres-0_19"))]
pub(crate) struct Nest(Option<Arc<Closure>>);

#[cfg(any(feature = "diesel-2", feature = "postgres-0_19"))]
impl Nest {
    pub(crate) fn here() -> Self {
        Self(enclosing().next())
    }

    pub(crate) fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        match self.0 {
            Some(closure) => INSIDE.sync_scope(closure, work),
            None => work(),
        }
    }
}

pub(super) fn is_nested(database: &Database) -> bool {
    enclosing().any(|closure| closure.db == id(database))
}

pub(super) fn report_to_outer(database: &Database, fault: &Arc<Fault>) {
    for closure in enclosing() {
        *lock(&closure.nested) = Some((id(database), Arc::downgrade(fault)));
    }
}

fn enclosing() -> impl Iterator<Item = Arc<Closure>> {
    std::iter::successors(INSIDE.try_with(Arc::clone).ok(), |closure| closure.outer.clone())
}

fn id(database: &Database) -> usize {
    std::ptr::from_ref(database).addr()
}
