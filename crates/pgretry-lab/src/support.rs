//! Small things that every test needs: a connection and a wait.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio_postgres::{Client, NoTls};

use crate::error::{Context, Error, Result};

/// Long enough for a machine that is badly overloaded.
pub(crate) const MAX_WAIT: Duration = Duration::from_secs(90);

/// Connects without TLS, and spawns the connection's task on the current runtime.
///
/// # Errors
/// If the URL is malformed, or the server cannot be reached or refuses the login.
pub async fn connect(url: &str) -> Result<Client> {
    let (client, connection) =
        tokio_postgres::connect(url, NoTls).await.context("cannot connect")?;
    tokio::spawn(connection);
    Ok(client)
}

/// Polls `condition` until it is true. It takes `async || ..` and `|| async { .. }` alike.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), pgretry_lab::Error> {
/// let task = tokio::spawn(async {});
/// pgretry_lab::wait_until("the task has ended", async || task.is_finished()).await?;
/// # Ok(()) }
/// ```
///
/// # Errors
/// After 90 seconds, with a message that names `what`.
pub async fn wait_until<F>(what: &str, mut condition: impl FnMut() -> F) -> Result<()>
where
    F: Future<Output = bool>,
{
    let start = Instant::now();
    while let Some(left) = MAX_WAIT.checked_sub(start.elapsed()) {
        if tokio::time::timeout(left, condition()).await == Ok(true) {
            return Ok(());
        }
        let pause = start.elapsed() / 8;
        tokio::time::sleep(pause.clamp(Duration::from_millis(2), Duration::from_millis(50))).await;
    }
    Err(Error::new(format!("gave up after {MAX_WAIT:?} of waiting until {what}")))
}

/// A test that panicked must not break the others that share its cluster.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
