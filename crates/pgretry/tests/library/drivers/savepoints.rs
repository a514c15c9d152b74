//! The drivers' own nested transactions.

use std::future::pending;

use ::sea_orm::{ConnectionTrait, TransactionTrait};
use ::sqlx::Connection;
use diesel_async::AsyncConnection;
use pgretry::{FailureKind, Outcome, Witness};
use pgretry_testkit::{
    DieselDeadpool, End, Fixture, PAY, Pool, SeaOrm, Sqlx, TokioPostgres, fast, widening,
};
use tokio::sync::Notify;

const ENDED: End = End::Failed(FailureKind::TransactionEnded, Outcome::Unknown);
const CONFLICT: &str = "DO $$ BEGIN RAISE serialization_failure; END $$";

#[tokio::test]
async fn a_drivers_nested_transaction_is_only_a_savepoint() {
    let fixture = Fixture::new().await;
    let db = fixture.db::<Sqlx>().await;
    let with_sqlx = db.transaction(async |tx| {
        let mut inner = tx.begin().await?;
        Sqlx::execute_on(&mut inner, PAY).await?;
        inner.commit().await?;
        Sqlx::execute(tx, "SELECT 1 / (1 - count(*)) FROM payment").await
    });
    let db = fixture.db::<TokioPostgres>().await;
    let with_tokio_postgres = db.transaction(async |tx| {
        let inner = tx.transaction().await?;
        inner.batch_execute(PAY).await?;
        inner.commit().await?;
        tx.batch_execute("SELECT 1 / (1 - count(*)) FROM payment").await
    });
    let db = fixture.db::<DieselDeadpool>().await;
    let with_diesel = db.transaction(async |tx| {
        tx.transaction(async |inner| DieselDeadpool::execute_on(inner, PAY).await).await?;
        DieselDeadpool::execute(tx, "SELECT 1 / (1 - count(*)) FROM payment").await
    });
    let db = fixture.db::<SeaOrm>().await;
    let with_sea_orm = db.transaction(async |tx| {
        let inner = tx.begin().await?;
        inner.execute_unprepared(PAY).await?;
        inner.commit().await?;
        tx.execute_unprepared("SELECT 1 / (1 - count(*)) FROM payment").await
    });

    for error in [
        format!("{:?}", with_sqlx.await),
        format!("{:?}", with_tokio_postgres.await),
        format!("{:?}", with_diesel.await),
        format!("{:?}", with_sea_orm.await),
    ] {
        assert!(error.contains("division by zero"), "{error}");
    }
    assert_eq!(fixture.payments().await, 0);
}

/// Has sqlx roll the whole transaction back, and then pays in autocommit.
macro_rules! pay_after_a_failed_begin {
    ($driver:ty, $tx:ident) => {
        assert!(<$driver as Pool>::execute($tx, "SELECT 1 / 0").await.is_err());
        assert!($tx.begin().await.is_err());
        // This takes the error of the ROLLBACK TO that sqlx has queued.
        let _ = <$driver as Pool>::execute($tx, "SELECT 1").await;
        <$driver as Pool>::execute($tx, PAY).await?;
    };
}

#[tokio::test]
async fn work_after_a_nested_begin_that_failed_is_unknown_and_not_rerun() {
    let fixture = Fixture::new().await;
    let db = fixture.db::<Sqlx>().await;
    let with_sqlx = db.transaction(async |tx| {
        pay_after_a_failed_begin!(Sqlx, tx);
        Sqlx::execute(tx, CONFLICT).await
    });
    assert_eq!((End::of(&with_sqlx.await), fixture.payments().await), (ENDED, 1));

    let db = fixture.db::<SeaOrm>().await;
    let with_sea_orm = db.transaction(async |tx| {
        pay_after_a_failed_begin!(SeaOrm, tx);
        <SeaOrm as Pool>::execute(tx, CONFLICT).await
    });
    assert_eq!((End::of(&with_sea_orm.await), fixture.payments().await), (ENDED, 2));
}

#[tokio::test]
async fn sqlxs_failed_begin_is_noticed_also_when_the_closure_is_interrupted() {
    let fixture = Fixture::new().await;
    let db = fixture.db::<Sqlx>().await;
    for limit in widening() {
        let call = db.with().deadline(limit).transaction(async |tx| {
            pay_after_a_failed_begin!(Sqlx, tx);
            pending::<Result<(), _>>().await
        });
        let end = End::of(&call.await);
        if fixture.payments().await > 0 {
            return assert_eq!(end, ENDED);
        }
    }
}

#[tokio::test]
async fn a_savepoint_that_outlives_the_closure_is_not_released_in_place_of_commit() {
    let fixture = Fixture::new().await;
    let db = fixture.db_with::<Sqlx>(Witness::Xid, fast()).await;
    let with_sqlx = db.transaction(async |tx| {
        Sqlx::execute(tx, PAY).await?;
        tx.begin().await.map(std::mem::forget)
    });
    assert_eq!(End::of(&with_sqlx.await), End::not_committed(FailureKind::AbortedTransaction));
    let next_borrower = db.read(async |c| Sqlx::number_on(c, "SELECT count(*) FROM payment").await);
    assert_eq!(next_borrower.await.unwrap(), 0);

    let db = fixture.db_with::<SeaOrm>(Witness::Xid, fast()).await;
    let with_sea_orm = db.transaction(async |tx| {
        <SeaOrm as Pool>::execute(tx, PAY).await?;
        tx.begin().await
    });
    let _savepoint = with_sea_orm.await.unwrap();
    assert_eq!(fixture.payments().await, 1);
}

#[tokio::test]
async fn half_of_a_dropped_diesel_transaction_is_not_committed() {
    let fixture = Fixture::new().await;
    let db = fixture.db::<DieselDeadpool>().await;
    let half_done = Notify::new();
    let call = db.transaction(async |tx| {
        let nested = tx.transaction(async |inner| {
            DieselDeadpool::execute_on(inner, PAY).await?;
            half_done.notify_one();
            pending::<diesel::QueryResult<()>>().await
        });
        tokio::select! {
            result = nested => result,
            () = half_done.notified() => Ok(()),
        }
    });
    assert_eq!(End::of(&call.await), End::not_committed(FailureKind::AbortedTransaction));
    assert_eq!((Fixture::pay(&db).await.unwrap(), fixture.payments().await), (1, 1));
}
