//! Finding the driver's error in the closure's, and what the caller gets back.

use std::error::Error as StdError;

use anyhow::anyhow;
use pgretry::{Db, Error, FailureKind, Witness};
use pgretry_lab::{Fault, Point, ServerError};
use pgretry_testkit::{End, Fixture, PAY, Pool, Sqlx, Verb, fast, on_each_driver, run, transact};

on_each_driver!(@and_blocking
    a_wrapped_error_is_judged_by_its_code_and_never_by_its_detail,
    a_refused_login_is_not_retried,
    a_deferred_constraint_is_a_failure_that_keeps_its_source,
);

#[derive(Debug, thiserror::Error)]
enum Layered<E> {
    #[error("the order failed")]
    Order(#[source] Repository<E>),
    #[error(transparent)]
    Transparent(E),
}

#[derive(Debug, thiserror::Error)]
#[error("the repository failed")]
struct Repository<E>(#[source] E);

async fn a_wrapped_error_is_judged_by_its_code_and_never_by_its_detail<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = fixture.db_with::<D>(Witness::Ledger, fast()).await.with_error::<Layered<D::Error>>();
    let conflict = "serialization_failure";
    let disguised = "unique_violation USING DETAIL = '40001 deadlock detected'";
    // Behind a transparent variant, nothing is left of Diesel's error.
    let when_transparent = if D::NAME.starts_with("diesel") { End::Own } else { End::Ok };

    for (error, transparent, end) in [
        (conflict, false, End::Ok),
        (disguised, false, End::Own),
        (conflict, true, when_transparent),
    ] {
        let sql = format!("DO $$ BEGIN RAISE {error}; END $$");
        let call = db.transaction(async |tx| {
            let sql = if tx.attempt() == 1 { &sql } else { PAY };
            D::execute(tx, sql).await.map_err(|error| match transparent {
                true => Layered::Transparent(error),
                false => Layered::Order(Repository(error)),
            })
        });
        assert_eq!(End::of(&call.await), end, "{error}, transparent: {transparent}");
    }
}

async fn a_refused_login_is_not_retried<D: Pool>() {
    let fixture = Fixture::new().await;
    let refusal = Fault::Error(ServerError::new("28P01", "password authentication failed"));
    fixture.relay.inject_with(pgretry_lab::Plan::new(Point::Connect, refusal).always());
    let db = fixture.builder::<D>(1).build().unwrap();

    let ran = transact(db.with(), PAY).await;

    let failure = ran.is(End::not_committed(FailureKind::Rejected), 0).failure();
    assert_eq!((failure.attempts(), failure.sqlstate()), (1, Some("28P01")));
}

async fn a_deferred_constraint_is_a_failure_that_keeps_its_source<D: Pool>() {
    let fixture = Fixture::new().await;
    fixture.sql("ALTER TABLE payment ADD UNIQUE (n) INITIALLY DEFERRED").await;
    let db = fixture.db_with::<D>(Witness::Ledger, fast()).await;

    let ran = transact(db.with(), &format!("{PAY}; {PAY}")).await;

    let failure = ran.is(End::not_committed(FailureKind::Rejected), 1).failure();
    assert_eq!(failure.sqlstate(), Some("23505"));
    assert!(failure.source().unwrap().is::<D::Error>());
}

#[tokio::test]
async fn a_business_error_rolls_back_and_comes_back_as_it_was() {
    let fixture = Fixture::new().await;
    let db = fixture.db::<Sqlx>().await.with_error::<anyhow::Error>();

    // An I/O error of the closure's own is not a lost connection.
    let call = db.transaction(async |tx| {
        Sqlx::execute(tx, PAY).await?;
        Err::<(), _>(::sqlx::Error::Io(std::io::Error::other(tx.attempt().to_string())).into())
    });

    let error = call.await.map_err(Error::merge).unwrap_err();
    assert!(matches!(error.downcast_ref(), Some(::sqlx::Error::Io(io)) if io.to_string() == "1"));
    assert_eq!(fixture.payments().await, 0);
}

#[tokio::test]
async fn an_error_turned_into_a_string_is_rerun_only_after_a_lost_link() {
    let fixture = Fixture::new().await;
    let db = fixture.db::<Sqlx>().await.with_error::<anyhow::Error>();
    let conflict = Fault::Error(ServerError::new("40001", "could not serialize access"));

    for (fault, end) in [(conflict, End::Own), (Fault::CutAfter, End::Ok)] {
        let fault = fixture.relay.inject(Point::statement(PAY), fault);
        let call =
            db.transaction(async |tx| Sqlx::execute(tx, PAY).await.map_err(|e| anyhow!("{e}")));
        assert_eq!((End::of(&call.await), fault.fired()), (end, 1));
    }

    assert_eq!(fixture.payments().await, 1);
}

#[tokio::test]
async fn a_chain_of_sources_that_is_a_cycle_ends() {
    #[derive(Debug)]
    struct Cycle;
    impl std::fmt::Display for Cycle {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("cycle")
        }
    }
    impl StdError for Cycle {
        fn source(&self) -> Option<&(dyn StdError + 'static)> {
            Some(self)
        }
    }
    let fixture = Fixture::new().await;
    let db = fixture.db::<Sqlx>().await.with_error::<Cycle>();

    assert_eq!(End::of(&db.transaction(async |_| Err::<(), _>(Cycle)).await), End::Own);
}

#[tokio::test]
async fn an_option_that_the_verb_cannot_honour_is_refused_by_name() {
    let fixture = Fixture::new().await;
    let db: Db<Sqlx> = fixture.db().await;

    for (options, verb, name) in [
        (db.with().serializable(), Verb::Statement, "isolation"),
        (db.with().serializable(), Verb::Read, "isolation"),
        (db.with().read_only(), Verb::Statement, "read_only"),
        (db.with().commit_scope("camo"), Verb::Statement, "commit_scope"),
        (db.with().commit_scope("a\0b"), Verb::Transaction, "commit_scope"),
        (db.with().key_scope("customer"), Verb::Transaction, "key_scope"),
        (db.with().fingerprint("body"), Verb::Transaction, "fingerprint"),
        (db.with().take_turns(), Verb::Transaction, "take_turns"),
    ] {
        let ran = run(options, verb, PAY).await;
        let message = ran.is(End::not_committed(FailureKind::Setup), 0).failure().to_string();
        assert!(message.contains(name), "{message}");
    }
}

#[tokio::test]
async fn an_earlier_attempts_error_is_not_given_as_the_cause() {
    let fixture = Fixture::new().await;
    let db = fixture.db_with::<Sqlx>(Witness::Ledger, fast()).await;
    fixture
        .relay
        .inject(Point::statement(PAY), Fault::Error(ServerError::new("40P01", "the first")));
    fixture.relay.inject(Point::Commit, Fault::Error(ServerError::new("23505", "the last")));

    let ran = transact(db.with(), PAY).await;

    let cause = ran.is(End::not_committed(FailureKind::Rejected), 2).failure().source().unwrap();
    assert!(cause.to_string().contains("the last"), "{cause}");
}
