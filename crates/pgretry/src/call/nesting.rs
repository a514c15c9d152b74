//! Calls made inside another call's closure.

use std::sync::{Arc, Mutex, Weak};

use super::job::Run;
use crate::fault::{Fault, What};
use crate::lock;
use crate::shared::Shared;

tokio::task_local! {
    static INSIDE: Arc<Closure>;
}

/// A closure that is running on this task.
struct Closure {
    db: usize,
    outer: Option<Arc<Closure>>,
    /// The fault of the latest nested call that failed. It lives as long as that call's `Failure`,
    /// which shows whether the closure passed the failure on, however it was wrapped.
    nested: Mutex<Option<Weak<Fault>>>,
}

/// What is known of a closure's error.
pub(super) struct WorkError {
    /// What the driver found in it.
    pub(super) found: Option<Fault>,
    /// A nested call's trouble, for which only this call can retry.
    pub(super) passed_on: Option<Fault>,
    pub(super) a_nested_call_failed: bool,
}

pub(super) async fn watch(shared: &Shared, run: Run<'_>) -> Result<(), WorkError> {
    let outer = INSIDE.try_with(Arc::clone).ok();
    let closure = Arc::new(Closure { db: id(shared), outer, nested: Mutex::default() });
    INSIDE.scope(closure.clone(), run).await.map_err(|found| {
        let nested = lock(&closure.nested).take();
        let passed_on = nested.as_ref().and_then(Weak::upgrade);
        WorkError {
            found,
            passed_on: passed_on
                .filter(|fault| !matches!(fault.what, What::Refused | What::Application))
                .map(Arc::unwrap_or_clone),
            a_nested_call_failed: nested.is_some(),
        }
    })
}

pub(super) fn is_nested(shared: &Shared) -> bool {
    enclosing(shared).is_some()
}

pub(super) fn report_to_outer(shared: &Shared, fault: &Arc<Fault>) {
    if let Some(closure) = enclosing(shared) {
        *lock(&closure.nested) = Some(Arc::downgrade(fault));
    }
}

fn enclosing(shared: &Shared) -> Option<Arc<Closure>> {
    std::iter::successors(INSIDE.try_with(Arc::clone).ok(), |closure| closure.outer.clone())
        .find(|closure| closure.db == id(shared))
}

fn id(shared: &Shared) -> usize {
    std::ptr::from_ref(shared).addr()
}
