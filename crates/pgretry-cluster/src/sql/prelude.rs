//! What goes before COMMIT, in the same message.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pgretry_core::sqlstate;

use super::connection::Sql;
use crate::error::Fault;

/// The guard, and the witness's statements. No statement holds a semicolon.
#[derive(Debug)]
pub struct Prelude {
    sql: String,
    if_denied: Option<(String, Arc<AtomicBool>)>,
}

impl Prelude {
    pub fn new(sql: String) -> Self {
        Self { sql, if_denied: None }
    }

    /// Sends `write` in the session's present role if that may run `probe`. Otherwise it sets
    /// `denied`, and sends `write_in_role` in another message, with the work intact.
    ///
    /// The savepoint is the guard too. It ends before the write, which would take a second
    /// transaction id inside it.
    pub(crate) fn probing(
        probe: &str,
        write: &str,
        write_in_role: &str,
        denied: Arc<AtomicBool>,
    ) -> Self {
        let again = ["ROLLBACK TO pgretry_probe; RELEASE pgretry_probe; ", write_in_role].concat();
        Self {
            sql: ["SAVEPOINT pgretry_probe; ", probe, "; RELEASE pgretry_probe; ", write].concat(),
            if_denied: Some((again, denied)),
        }
    }

    /// Sends COMMIT, with the prelude if there is one. An error may leave the transaction open, and aborted.
    pub async fn commit(prelude: Option<Self>, conn: &mut dyn Sql) -> Result<(), Fault> {
        let Some(Self { sql, if_denied }) = prelude else {
            return conn.batch("COMMIT").await;
        };
        match (conn.commit_after(sql).await, if_denied) {
            (Err(denial), Some((again, denied)))
                if denial.has_code(sqlstate::INSUFFICIENT_PRIVILEGE) =>
            {
                denied.store(true, Relaxed);
                conn.commit_after(again).await.map_err(|fault| match fault.sqlstate() {
                    // The savepoint had gone, so it was the write or COMMIT that was denied.
                    Some(sqlstate::NO_ACTIVE_SQL_TRANSACTION | sqlstate::NO_SUCH_SAVEPOINT) => {
                        denial
                    }
                    _ => fault,
                })
            }
            (result, _) => result,
        }
    }
}
