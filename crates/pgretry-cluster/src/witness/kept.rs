//! Whether a server still has a commit that it has acknowledged, after a crash or a promotion.

use super::{ledger, xid};
use crate::database::{Database, DatabaseInfo};
use crate::error::Fault;
use crate::sql::{Sql, literal};
use crate::ticket::{Subject, Ticket};

/// `probed` is the reply that an xid's ticket was read from.
pub async fn is_kept(
    conn: &mut dyn Sql,
    database: &Database,
    info: &DatabaseInfo,
    ticket: &Ticket,
    probed: Option<&str>,
) -> Result<bool, Fault> {
    let sql = match &ticket.0 {
        Subject::Ledger(token) if info.installed.ledger.is_ok() => {
            let role = info.installed.role.as_deref().map(literal);
            let step_in = role.map(|role| format!("SET LOCAL role = {role}; ")).unwrap_or_default();
            step_in + &ledger::is_kept_sql(&database.tables, token)
        }
        Subject::Ledger(_) => return Err(info.installed.refuse("the ledger is gone")),
        _ => match probed.and_then(xid::is_kept_sql) {
            Some(sql) => sql,
            None => return Ok(false),
        },
    };
    // The connection is a client's, whose limits are not for this.
    let sql = format!("SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0; {sql}");
    Ok(conn.secure_text(&sql).await?.as_deref() == Some("true"))
}
