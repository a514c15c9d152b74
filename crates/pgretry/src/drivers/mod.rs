//! The drivers. Each file only translates, and decides nothing.

#[cfg(any(feature = "tokio-postgres-0_7", feature = "diesel-async-0_10"))]
mod deadpool;
#[cfg(feature = "diesel-async-0_10")]
mod diesel;
#[cfg(any(feature = "diesel-async-0_10", feature = "diesel-2"))]
pub(crate) mod diesel_query;
#[cfg(any(
    feature = "tokio-postgres-0_7",
    feature = "diesel-async-0_10",
    feature = "postgres-0_19"
))]
mod labels;
#[cfg(any(feature = "tokio-postgres-0_7", feature = "postgres-0_19"))]
pub(crate) mod postgres_errors;
#[cfg(feature = "sea-orm-2")]
mod sea_orm;
#[cfg(feature = "sqlx-0_9")]
mod sqlx;
#[cfg(any(feature = "sqlx-0_9", feature = "sea-orm-2"))]
mod sqlx_pool;
#[cfg(feature = "sqlx-0_9")]
mod sqlx_url;
#[cfg(any(
    feature = "sqlx-0_9",
    feature = "sea-orm-2",
    feature = "tokio-postgres-0_7",
    feature = "postgres-0_19"
))]
mod tls;
#[cfg(feature = "tokio-postgres-0_7")]
mod tokio_postgres;
