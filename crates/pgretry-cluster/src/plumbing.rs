//! Small helpers that any layer may use.

use std::pin::pin;
use std::sync::{Mutex, MutexGuard, PoisonError};

use futures_util::future::select;
use sha2::{Digest, Sha256};

/// No code that can panic runs under these locks, so a poisoned one is still sound.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// For a destructor, which may run where there is no runtime.
pub fn spawn(task: impl Future<Output = ()> + Send + 'static) {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn(task);
    }
}

/// The output of whichever ends first, and of `preferred` if both can.
pub async fn first_of<T>(preferred: impl Future<Output = T>, other: impl Future<Output = T>) -> T {
    select(pin!(preferred), pin!(other)).await.factor_first().0
}
