//! Another `Db`'s failure inside a closure says nothing of the closure's own connection.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::future::BoxFuture;
use pgretry::Db;
use pgretry_testkit::{End, FAIL_FUNCTION, Fixture, PAY, Pool, for_each_case, on_each_driver};

fn read_fails<'a, D: Pool>(other: &'a Db<D>, code: &'a str) -> BoxFuture<'a, anyhow::Result<()>> {
    Box::pin(async move {
        let sql = format!("SELECT fail('{code}')");
        Ok(other.read(async |conn| D::execute_on(conn, &sql).await).await?)
    })
}

async fn two_dbs<D: Pool>(fixture: &Fixture) -> (Db<D, anyhow::Error>, Db<D>) {
    fixture.sql(FAIL_FUNCTION).await;
    (fixture.db::<D>().await.with_error(), fixture.elsewhere())
}

/// The first ends as the other `Db`'s failure, and the second as its closure's error.
const CODES: [&str; 2] = ["40001", "23505"];

async fn a_statement_that_went_before_it_is_neither_repeated_nor_denied<D: Pool>() {
    for_each_case(CODES, async |fixture, code| {
        let (db, other) = two_dbs::<D>(&fixture).await;
        let call = db.statement(async |conn| {
            D::execute_on(conn, PAY).await?;
            read_fails(&other, code).await
        });
        assert_eq!((End::of(&call.await), fixture.payments().await), (End::IN_DOUBT, 1), "{code}");
    })
    .await;
}

async fn a_transaction_rolls_back_and_returns_it_as_the_closures_own<D: Pool>() {
    for_each_case(CODES, async |fixture, code| {
        let (db, other) = two_dbs::<D>(&fixture).await;
        let runs = AtomicU32::new(0);
        let call = db.transaction(async |tx| {
            runs.fetch_add(1, SeqCst);
            D::execute(tx, PAY).await?;
            read_fails(&other, code).await
        });
        assert_eq!((End::of(&call.await), runs.load(SeqCst)), (End::Own, 1), "{code}");
        assert_eq!(fixture.payments().await, 0);
    })
    .await;
}

on_each_driver!(@autocommit a_statement_that_went_before_it_is_neither_repeated_nor_denied);
on_each_driver!(a_transaction_rolls_back_and_returns_it_as_the_closures_own);
