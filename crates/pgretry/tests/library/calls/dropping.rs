//! The caller goes away, or the closure panics.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use futures_util::FutureExt;
use pgretry::{Event, Outcome, Ticket, Witness};
use pgretry_lab::{Fault, Point};
use pgretry_testkit::{End, Fixture, PAY, Pool, Sqlx, Verb, fast, on_each_driver, run, transact};

on_each_driver!(@and_blocking a_call_dropped_at_any_await_leaves_a_clean_pool, a_panic_leaves_a_clean_pool,);

/// With a pool of one, a transaction that was left open would swallow the next borrower's write.
async fn assert_clean<D: Pool>(fixture: &Fixture, db: &pgretry::Db<D>) {
    fixture.wait_for_sessions(0, "(xact_start IS NOT NULL OR state LIKE 'idle in%')").await;
    let marks = "SELECT count(*) FROM payment WHERE n = 7";
    let before = fixture.number(marks).await;
    // `read` is the one verb that is autocommit with every driver.
    run(db.with(), Verb::Read, "INSERT INTO payment VALUES (7)").await.is(End::Ok, 1);
    assert_eq!(fixture.number(marks).await, before + 1);
}

async fn a_call_dropped_at_any_await_leaves_a_clean_pool<D: Pool>() {
    for witness in [Witness::Ledger, Witness::Xid] {
        let fixture = Fixture::new().await;
        let db = fixture.db_with::<D>(witness, fast()).await;
        for polls in 1.. {
            let (mut call, mut left) = (transact(db.with().serializable(), PAY), polls);
            let ended = poll_fn(|context| {
                left -= 1;
                match call.as_mut().poll(context) {
                    Poll::Pending if left == 0 => Poll::Ready(None),
                    polled => polled.map(Some),
                }
            });
            let ended = ended.await;
            drop(call);

            assert_clean(&fixture, &db).await;
            if let Some(ran) = ended {
                assert!(ran.end == End::Ok && polls > 3, "{polls} polls: {ran:?}");
                break;
            }
        }
    }
}

async fn a_panic_leaves_a_clean_pool<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = fixture.db_with::<D>(Witness::Ledger, fast()).await;

    let call = db.transaction(async |tx| {
        D::execute(tx, PAY).await.map(|()| std::panic::resume_unwind(Box::new("a bug")))
    });

    assert!(AssertUnwindSafe(call).catch_unwind().await.is_err());
    assert_clean(&fixture, &db).await;
    assert_eq!(fixture.number("SELECT count(*) FROM payment WHERE n = 1").await, 0);
}

#[tokio::test]
async fn a_call_dropped_during_commit_hands_over_its_ticket() {
    let fixture = Fixture::new().await;
    let heard = Arc::new(Mutex::new(Vec::<Option<Ticket>>::new()));
    let tickets = heard.clone();
    let builder = fixture.builder::<Sqlx>(1).on_event(move |event| {
        if let Event::UnknownOutcome { ticket, .. } = event {
            tickets.lock().unwrap().push(ticket.cloned());
        }
    });
    let db = Fixture::warm(builder).await;

    for point in [Point::statement(PAY), Point::Commit] {
        let silence = fixture.relay.inject(point, Fault::SilenceAfter);
        tokio::select! {
            ran = transact(db.with(), PAY) => panic!("{ran:?}"),
            () = silence.wait() => {}
        }
    }

    let heard = heard.lock().unwrap().clone();
    let [Some(ticket)] = &heard[..] else { panic!("only the second is in doubt: {heard:?}") };
    assert_eq!(
        (db.resolve(ticket).await.unwrap(), fixture.payments().await),
        (Outcome::Committed, 1)
    );
}

/// SeaORM has no way to close a connection.
mod except_sea_orm {
    on_each_driver!(@one sqlx Sqlx a_spent_connection_is_closed_although_it_answers);
    on_each_driver!(@one tokio_postgres TokioPostgres a_spent_connection_is_closed_although_it_answers);
    on_each_driver!(@one diesel_bb8 DieselBb8 a_spent_connection_is_closed_although_it_answers);
    on_each_driver!(@one blocking_diesel BlockingDiesel a_spent_connection_is_closed_although_it_answers);
    on_each_driver!(@one blocking_postgres BlockingPostgres a_spent_connection_is_closed_although_it_answers);

    use super::*;

    async fn a_spent_connection_is_closed_although_it_answers<D: Pool>() {
        let fixture = Fixture::new().await;
        let db = fixture.db_with::<D>(Witness::Ledger, fast()).await;
        let pid = "SELECT pg_backend_pid()::bigint";
        let backend = async || db.read(async |conn| D::number_on(conn, pid).await).await.unwrap();

        for verb in [Verb::Transaction, Verb::Read] {
            let before = backend().await;
            let error = pgretry_lab::ServerError::new("08006", "connection failure");
            fixture.relay.inject(Point::statement("payment"), Fault::Error(error));
            run(db.with(), verb, "TABLE payment").await.is(End::Ok, 2);
            assert_ne!(backend().await, before);
        }
    }
}
