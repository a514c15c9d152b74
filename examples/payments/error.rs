//! The service's errors, and their HTTP responses.

use std::time::Duration;

use axum::Json;
use axum::extract::rejection::JsonRejection;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use pgretry::{Failure, FailureKind};
use serde_json::json;

#[derive(Debug, thiserror::Error)]
pub(crate) enum AppError {
    #[error("{0}")]
    Invalid(String),
    #[error("there is no account {0}")]
    NoAccount(i64),
    #[error("the balance is too low")]
    InsufficientFunds,
    /// pgretry finds the driver's error as the source, so do not turn it into a string.
    #[error("a query failed")]
    Query(#[from] sqlx::Error),
    #[error("the database call failed")]
    Database(#[from] Failure),
}

impl From<JsonRejection> for AppError {
    fn from(rejection: JsonRejection) -> Self {
        Self::Invalid(rejection.body_text())
    }
}

impl IntoResponse for AppError {
    fn into_response(self) -> Response {
        let (status, code) = match &self {
            Self::Invalid(_) => (StatusCode::BAD_REQUEST, "invalid_request"),
            Self::NoAccount(_) => (StatusCode::NOT_FOUND, "no_account"),
            Self::InsufficientFunds => (StatusCode::PAYMENT_REQUIRED, "insufficient_funds"),
            Self::Query(error) => {
                // The server's message may hold a customer's values.
                let sqlstate = error.as_database_error().and_then(|error| error.code());
                tracing::error!(sqlstate = sqlstate.as_deref(), "a query failed");
                (StatusCode::INTERNAL_SERVER_ERROR, "internal")
            }
            Self::Database(failure) => return failure_response(failure),
        };
        respond(status, code, &self.to_string())
    }
}

fn failure_response(failure: &Failure) -> Response {
    use FailureKind as Kind;

    // The key makes it safe to send again, also when the outcome is unknown.
    let send_again = |status, code, message| {
        let wait = failure.retry_after().unwrap_or(Duration::from_secs(1));
        let seconds = wait.as_secs_f64().ceil().max(1.0).to_string();
        ([(header::RETRY_AFTER, seconds)], respond(status, code, message)).into_response()
    };
    match failure.kind() {
        Kind::InvalidKey => {
            respond(StatusCode::BAD_REQUEST, "invalid_request", "a key has 1 to 1,024 bytes")
        }
        Kind::KeyMismatch => {
            let message = "this key was used for another payment";
            respond(StatusCode::UNPROCESSABLE_ENTITY, "key_mismatch", message)
        }
        Kind::KeyInProgress => {
            send_again(StatusCode::CONFLICT, "in_progress", "this payment is still being made")
        }
        Kind::BreakerOpen
        | Kind::Exhausted
        | Kind::DeadlineExceeded
        | Kind::PoolBusy
        | Kind::PartnerNotReady
        | Kind::InDoubt => {
            let message = "the database is unavailable; retry with the same key, if there is one";
            send_again(StatusCode::SERVICE_UNAVAILABLE, "unavailable", message)
        }
        _ => {
            tracing::error!(%failure, "a database call failed");
            respond(StatusCode::INTERNAL_SERVER_ERROR, "internal", "the database call failed")
        }
    }
}

fn respond(status: StatusCode, code: &str, message: &str) -> Response {
    (status, Json(json!({ "error": code, "message": message }))).into_response()
}
