//! The errors of tokio-postgres, which are those of the blocking `postgres` too.

use std::error::Error as StdError;

use pgretry_cluster::error::{Fault, FaultKind};
use pgretry_core::ServerError;
use tokio_postgres::Error;
use tokio_postgres::error::{DbError, Severity};

use super::labels::kind_by_label;
use super::tls::tls_fault;

pub(crate) fn recognise(error: &(dyn StdError + 'static)) -> Option<Fault> {
    if let Some(error) = error.downcast_ref::<Error>() {
        let without_code = || Fault::new(kind_by_label(&error.to_string()));
        return Some(error.as_db_error().map_or_else(without_code, server_fault));
    }
    error.downcast_ref().map(server_fault)
}

pub(crate) fn connect_fault(error: Error) -> Fault {
    let label = error.to_string();
    if error.code().is_some() || kind_by_label(&label) == FaultKind::Lost {
        fault(error)
    } else if label.contains("TLS handshake") {
        tls_fault(&error).because(error)
    } else {
        Fault::new(FaultKind::Refused).because(error)
    }
}

pub(crate) fn fault(error: Error) -> Fault {
    error.as_db_error().map_or_else(|| Fault::new(FaultKind::Lost), server_fault).because(error)
}

fn server_fault(error: &DbError) -> Fault {
    // PgBouncer sends only the severity that may be translated.
    let fatal = matches!(error.parsed_severity(), Some(Severity::Fatal | Severity::Panic))
        || error.severity() == "FATAL";
    let server =
        ServerError::new(error.code().code(), error.message()).with_context(error.where_());
    Fault::server(server.with_detail(error.detail()).with_fatal(fatal))
}
