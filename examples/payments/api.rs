//! The routes.

use axum::extract::rejection::JsonRejection;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Extension, Json, Router, middleware};
use metrics_exporter_prometheus::PrometheusHandle;
use serde_json::json;

use crate::bank::{Bank, Order};
use crate::error::AppError;
use crate::request_id::{self, RequestId};

pub(crate) fn router(bank: Bank, metrics: PrometheusHandle) -> Router {
    Router::new()
        .route("/payments", post(pay))
        .route("/accounts/{id}", get(account))
        .route("/ready", get(ready))
        .route("/metrics", get(async move || metrics.render()))
        .layer(middleware::from_fn(request_id::assign))
        .with_state(bank)
}

async fn pay(
    State(bank): State<Bank>,
    Extension(request): Extension<RequestId>,
    headers: HeaderMap,
    order: Result<Json<Order>, JsonRejection>,
) -> Result<impl IntoResponse, AppError> {
    let key = headers.get("idempotency-key").and_then(|key| key.to_str().ok());
    let key = key.ok_or(AppError::Invalid("send an Idempotency-Key header, in ASCII".into()))?;
    let Json(order) = order?;

    let paid = bank.pay(&request, key, &order).await?;

    let replayed = [("idempotent-replayed", paid.replayed.to_string())];
    Ok((StatusCode::CREATED, replayed, Json(paid.value)))
}

async fn account(
    State(bank): State<Bank>,
    Extension(request): Extension<RequestId>,
    Path(id): Path<i64>,
) -> Result<impl IntoResponse, AppError> {
    Ok(Json(json!({ "id": id, "balance": bank.balance(&request, id).await? })))
}

async fn ready(State(bank): State<Bank>) -> impl IntoResponse {
    let (ready, breaker) = bank.breaker();
    let status = if ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (status, Json(json!({ "breaker": breaker })))
}
