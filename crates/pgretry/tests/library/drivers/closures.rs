//! Closures that borrow, where the future must be `Send`. A bound that passes in a plain test can
//! still fail to compile in `tokio::spawn` or an axum handler.

use std::error::Error as StdError;

use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::handler::Handler;
use pgretry::{AsError, Db, Driver};
use pgretry_lab::{Fault, Point, ServerError};
use pgretry_testkit::{DieselBb8, Fixture, Pool, SeaOrm, Sqlx, TokioPostgres};

#[derive(Debug, thiserror::Error)]
#[error("a query failed")]
enum AppError<E> {
    Query(#[from] E),
}

struct Newtype(anyhow::Error);

impl<E: StdError + Send + Sync + 'static> From<E> for Newtype {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl AsError for Newtype {
    fn as_error(&self) -> &(dyn StdError + 'static) {
        self.0.as_ref()
    }
}

/// It is not `Clone`.
struct Order {
    amount: i64,
}

/// A macro, since a generic function would hide what the compiler infers for real types.
macro_rules! borrows {
    ($($test:ident: $pool:ty, $error:ty;)+) => {$(
        #[tokio::test]
        async fn $test() {
            async fn handler(State(db): State<Db<$pool, $error>>, table: String) -> String {
                let (order, table, extras) = (Order { amount: 5 }, table.as_str(), vec![1, 2]);
                let paid = db.transaction(async |tx| {
                    let amount = order.amount + extras.iter().sum::<i64>();
                    <$pool>::execute(tx, &format!("INSERT INTO {table} VALUES ({amount})")).await?;
                    Ok(tx.attempt())
                });
                let attempt = paid.await.unwrap();
                let total = db.read(async |conn| {
                    let sql = format!("SELECT sum(n)::bigint FROM {table}");
                    let total = <$pool>::number_on(conn, &sql).await?;
                    Ok(total)
                });
                format!("{} on attempt {attempt}", total.await.unwrap())
            }
            let fixture = Fixture::new().await;
            let db = fixture.db::<$pool>().await.with_error::<$error>();
            let conflict = Fault::Error(ServerError::new("40P01", "deadlock detected"));
            fixture.relay.inject(Point::statement("INSERT INTO payment"), conflict);

            let spawned = tokio::spawn(handler(State(db.clone()), "payment".into())).await.unwrap();
            let response = handler.call(Request::new(Body::from("payment")), db).await;

            assert_eq!(spawned, "8 on attempt 2");
            assert_eq!(to_bytes(response.into_body(), 100).await.unwrap(), "16 on attempt 1");
        }
    )+};
}

borrows! {
    sqlx_with_its_own_error: Sqlx, sqlx::Error;
    sqlx_with_thiserror: Sqlx, AppError<sqlx::Error>;
    sqlx_with_anyhow: Sqlx, anyhow::Error;
    sqlx_with_a_boxed_error: Sqlx, Box<dyn StdError + Send + Sync>;
    sqlx_with_a_newtype: Sqlx, Newtype;
    tokio_postgres_with_its_own_error: TokioPostgres, tokio_postgres::Error;
    tokio_postgres_with_thiserror: TokioPostgres, AppError<tokio_postgres::Error>;
    tokio_postgres_with_anyhow: TokioPostgres, anyhow::Error;
    diesel_with_thiserror: DieselBb8, AppError<<DieselBb8 as Driver>::Error>;
    diesel_with_anyhow: DieselBb8, anyhow::Error;
    sea_orm_with_its_own_error: SeaOrm, sea_orm::DbErr;
    sea_orm_with_a_boxed_error: SeaOrm, Box<dyn StdError + Send + Sync>;
}
