//! The look at a node takes nobody's time, and outlives the call that started it.

use std::time::Duration;

use pgretry_lab::{Fault, Injection, Plan, Point, ServerError, wait_until};
use pgretry_testkit::{
    End, Fixture, PAY, Pool, STUCK, Verb, for_each_case, on_each_driver, run, transact,
};

fn at_each_look(fixture: &Fixture, fault: Fault) -> Injection {
    fixture.relay.inject_with(Plan::new(Point::statement("'version', version()"), fault).always())
}

async fn a_look_that_is_longer_than_any_deadline_is_taken_once<D: Pool>() {
    let deadline = Duration::from_millis(400);
    for_each_case([Verb::Transaction, Verb::Keyed, Verb::Statement], async |fixture, verb| {
        fixture.install().await;
        let db = fixture.cold::<D>(8);
        let looks = at_each_look(&fixture, Fault::Delay(deadline * 2));
        let succeeds = async || {
            let ran = run(db.with().deadline(deadline), verb, PAY).await;
            assert!(looks.fired() <= 1, "{verb:?}: the look died with its caller");
            ran.end == End::Ok
        };
        wait_until("a call succeeds", succeeds).await.unwrap();
        assert_eq!(looks.fired(), 1);
    })
    .await;
}

async fn a_read_never_waits_for_a_look<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    let db = fixture.cold::<D>(2);
    let looks = at_each_look(&fixture, Fault::Silence);
    run(db.with().deadline(STUCK), Verb::Read, "SELECT 1").await.is(End::Ok, 1);
    looks.wait().await;
    run(db.with().deadline(STUCK), Verb::Read, "SELECT 1").await.is(End::Ok, 1);
    assert_eq!(looks.fired(), 1);
}

/// A look that found the ledger locked is soon taken again, as any other is after a minute.
async fn a_later_look_that_hangs_takes_neither_time_nor_a_pooled_connection<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    fixture.install().await;
    let _lock = fixture.holding("LOCK commit_ledger").await;
    let db = fixture.cold::<D>(1);
    let pay = async || {
        transact(db.with().deadline(STUCK), PAY).await.is(End::Ok, 1);
    };
    pay().await;

    let looks = at_each_look(&fixture, Fault::Silence);
    let looks_again = async || {
        pay().await;
        looks.fired() > 0
    };
    wait_until("the node is looked at again", looks_again).await.unwrap();
    pay().await;
    assert_eq!(looks.fired(), 1);
}

async fn a_server_that_refuses_the_look_still_does_the_work<D: Pool>() {
    for_each_case([Verb::Transaction, Verb::Statement], async |fixture, verb| {
        let db = fixture.cold::<D>(1);
        let looks = at_each_look(&fixture, Fault::Error(ServerError::new("42501", "denied")));
        run(db.with(), verb, PAY).await.is(End::Ok, 1);
        assert_eq!((looks.fired() > 0, fixture.payments().await), (true, 1));
    })
    .await;
}

on_each_driver!(
    a_look_that_is_longer_than_any_deadline_is_taken_once,
    a_read_never_waits_for_a_look,
    a_later_look_that_hangs_takes_neither_time_nor_a_pooled_connection,
    a_server_that_refuses_the_look_still_does_the_work,
);
