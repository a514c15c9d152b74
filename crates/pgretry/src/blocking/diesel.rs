//! Diesel, on libpq.

use std::error::Error as StdError;

use diesel::connection::{
    AnsiTransactionManager, CacheSize, SimpleConnection, TransactionManager,
    TransactionManagerStatus,
};
use diesel::r2d2::{ConnectionManager, Error as ConnectError};
use diesel::result::{ConnectionError, DatabaseErrorKind, Error};
use diesel::{Connection, PgConnection, RunQueryDsl};
use pgretry_cluster::error::{Fault, FaultKind};
use pgretry_core::ServerError;

use super::manager::Manager;
use crate::drivers::diesel_query::TextQuery;

/// libpq gives a failed login no SQLSTATE, so the server's words stand in. In another language they
/// count as a lost connection, and are retried.
const REFUSALS: [(&str, &str); 9] = [
    ("password authentication failed", "28P01"),
    ("no password supplied", "28P01"),
    ("authentication failed", "28000"),
    ("pg_hba.conf", "28000"),
    ("FATAL:  role \"", "28000"),
    ("FATAL:  database \"", "3D000"),
    ("permission denied for database", "42501"),
    ("too many c", "53300"),
    ("remaining connection slots", "53300"),
];

/// How libpq starts to complain of a URL.
const MALFORMED: [&str; 8] = [
    "invalid ",
    "missing ",
    "unterminated ",
    "extra key",
    "end of string",
    "unexpected character",
    "forbidden value",
    "IPv6 host",
];

impl Manager for ConnectionManager<PgConnection> {
    type QueryError = Error;

    // As with diesel-async, so that work means the same on both.
    const STATEMENT_IN_TRANSACTION: bool = true;
    const HIDES_CONTEXT: bool = true;
    const LOOKS_UP_TYPES_LATE: bool = false;

    fn connect_fault(error: ConnectError) -> Fault {
        match error {
            ConnectError::ConnectionError(ConnectionError::CouldntSetupConfiguration(error))
            | ConnectError::QueryError(error) => fault(error),
            ConnectError::ConnectionError(ConnectionError::BadConnection(text))
                if !MALFORMED.iter().any(|start| text.starts_with(start)) =>
            {
                let refusal = REFUSALS.iter().find(|(words, _)| text.contains(words));
                refusal
                    .map_or(Fault::new(FaultKind::Lost), |(_, code)| {
                        Fault::server(ServerError::new(*code, &text).with_fatal(true))
                    })
                    .because(ConnectionError::BadConnection(text))
            }
            // libpq's message can quote the password.
            ConnectError::ConnectionError(_) => {
                Fault::setup("libpq cannot read the database's URL")
            }
        }
    }

    fn recognise(error: &(dyn StdError + 'static)) -> Option<Fault> {
        error.downcast_ref().map(work_fault)
    }

    fn batch(conn: &mut PgConnection, sql: &str) -> Result<(), Fault> {
        conn.batch_execute(sql).map_err(fault)
    }

    fn text(conn: &mut PgConnection, sql: &str, params: &[&str]) -> Result<Option<String>, Fault> {
        let rows: Vec<Option<String>> = TextQuery::new(sql, params).load(conn).map_err(fault)?;
        Ok(rows.into_iter().next().flatten())
    }

    // Through Diesel, so that the closure's own `transaction()` makes a savepoint. Diesel hears of
    // the end from libpq.
    fn begin(conn: &mut PgConnection, sql: &str) -> Result<(), Fault> {
        AnsiTransactionManager::begin_transaction_sql(conn, sql).map_err(fault)
    }

    fn depth(conn: &mut PgConnection) -> Option<u32> {
        status(conn).transaction_depth().ok().map(|depth| depth.map_or(0, u32::from))
    }

    fn forget_statements(conn: &mut PgConnection) {
        conn.set_prepared_statement_cache_size(CacheSize::Disabled);
    }

    fn spoil(conn: &mut PgConnection) {
        status(conn).set_in_error();
    }
}

fn status(conn: &mut PgConnection) -> &mut TransactionManagerStatus {
    AnsiTransactionManager::transaction_manager_status_mut(conn)
}

fn fault(error: Error) -> Fault {
    let found = work_fault(&error);
    if found.kind == FaultKind::Server { found } else { Fault::new(FaultKind::Lost) }.because(error)
}

fn work_fault(error: &Error) -> Fault {
    match error {
        // libpq's own errors have no code.
        Error::DatabaseError(kind, info) => {
            info.sqlstate().map_or(Fault::new(FaultKind::Lost), |code| {
                let error = ServerError::new(code.to_string(), info.message());
                let closed = *kind == DatabaseErrorKind::ClosedConnection;
                Fault::server(error.with_detail(info.details()).with_fatal(closed))
            })
        }
        Error::RollbackErrorOnCommit { commit_error, .. } => work_fault(commit_error),
        _ => Fault::new(FaultKind::Application),
    }
}
