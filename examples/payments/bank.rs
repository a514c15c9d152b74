//! The database work.

use pgretry::{BreakerState, Db, Error, Keyed};
use serde::{Deserialize, Serialize};
use sqlx::{Executor, PgConnection, PgPool};

use crate::error::AppError;
use crate::request_id::RequestId;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Order {
    payer: i64,
    payee: i64,
    amount: i64,
}

/// Stored under the idempotency key, so a new release must still read what the old one wrote.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Receipt {
    payment: i64,
    payer_balance: i64,
}

#[derive(Clone)]
pub(crate) struct Bank {
    db: Db<PgPool, AppError>,
}

impl Bank {
    pub(crate) async fn open(db: Db<PgPool, AppError>) -> Result<Self, AppError> {
        db.install().await?;
        db.with()
            .name("migrate")
            .idempotent()
            .transaction(async |tx| Ok(tx.execute(include_str!("schema.sql")).await?))
            .await
            .map_err(Error::merge)?;
        Ok(Self { db })
    }

    /// Pays once for `key`, however often it is called.
    pub(crate) async fn pay(
        &self,
        request: &RequestId,
        key: &str,
        order: &Order,
    ) -> Result<Keyed<Receipt>, AppError> {
        let &Order { payer, payee, amount } = order;
        if amount <= 0 || payer == payee {
            return Err(AppError::Invalid("pay a positive amount to another account".into()));
        }
        self.db
            .with()
            .name("pay")
            .request_id(request)
            // With logins, the scope would be the user, so that nobody can replay another's key.
            .key_scope(payer)
            // Of the values and not of the body, whose spacing and order may change on a resend.
            .fingerprint(format!("{payer} {payee} {amount}"))
            .keyed(key, async |tx| transfer(tx, order).await)
            .await
            .map_err(Error::merge)
    }

    pub(crate) async fn balance(&self, request: &RequestId, account: i64) -> Result<i64, AppError> {
        self.db
            .with()
            .name("balance")
            .request_id(request)
            .read(async |conn| {
                let sql = "SELECT balance FROM payments_example.account WHERE id = $1";
                let balance = sqlx::query_scalar(sql).bind(account).fetch_optional(conn).await?;
                balance.ok_or(AppError::NoAccount(account))
            })
            .await
            .map_err(Error::merge)
    }

    /// Half open counts as ready, since only a call can close the breaker.
    pub(crate) fn breaker(&self) -> (bool, &'static str) {
        let state = self.db.breaker();
        (!matches!(state, BreakerState::Open { .. }), state.as_str())
    }
}

/// Plain sqlx, which pgretry may run more than once. An error rolls it back.
async fn transfer(conn: &mut PgConnection, order: &Order) -> Result<Receipt, AppError> {
    let &Order { payer, payee, amount } = order;
    // Locked in order of id, so that opposite payments do not deadlock.
    let sql = "SELECT id, balance FROM payments_example.account \
               WHERE id IN ($1, $2) ORDER BY id FOR UPDATE";
    let accounts: Vec<(i64, i64)> =
        sqlx::query_as(sql).bind(payer).bind(payee).fetch_all(&mut *conn).await?;
    let balance_of = |account| {
        let found = accounts.iter().find(|(id, _)| *id == account);
        found.map(|(_, balance)| *balance).ok_or(AppError::NoAccount(account))
    };
    balance_of(payee)?;
    let payer_balance = balance_of(payer)? - amount;
    if payer_balance < 0 {
        return Err(AppError::InsufficientFunds);
    }

    let sql = "UPDATE payments_example.account \
               SET balance = balance + CASE id WHEN $1 THEN -$3 ELSE $3 END WHERE id IN ($1, $2)";
    sqlx::query(sql).bind(payer).bind(payee).bind(amount).execute(&mut *conn).await?;
    let sql = "INSERT INTO payments_example.payment (payer, payee, amount) \
               VALUES ($1, $2, $3) RETURNING id";
    let payment =
        sqlx::query_scalar(sql).bind(payer).bind(payee).bind(amount).fetch_one(conn).await?;
    Ok(Receipt { payment, payer_balance })
}
