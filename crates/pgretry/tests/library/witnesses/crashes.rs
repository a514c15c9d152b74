//! The server crashes while a commit is in doubt.

use pgretry::{Outcome, Ticket, Witness};
use pgretry_lab::{Cluster, Fault, Point, Replication};
use pgretry_testkit::{End, Fixture, PAY, Sqlx, fast, hasty, transact};

#[derive(Clone, Copy)]
enum Crash {
    /// The server's start time stays.
    Backend,
    Server,
    /// After a clean restart the replay position is empty, as it was before.
    ServerThenRestart,
}

async fn crash(cluster: &Cluster, fixture: &mut Fixture, how: Crash) {
    match how {
        Crash::Backend => cluster.crash_backend().await.unwrap(),
        Crash::Server | Crash::ServerThenRestart => {
            cluster.crash().await.unwrap();
            cluster.restart().await.unwrap();
        }
    }
    if let Crash::ServerThenRestart = how {
        cluster.restart().await.unwrap();
    }
    fixture.direct = fixture.connect().await;
}

async fn resolve(fixture: &Fixture, ticket: &Ticket) -> Outcome {
    fixture.builder::<Sqlx>(1).build().unwrap().resolve(ticket).await.unwrap()
}

#[tokio::test]
async fn an_id_that_was_reused_after_a_crash_is_not_taken_for_a_commit() {
    let cluster = Cluster::builder().setting("autovacuum", "off").start().await.unwrap();
    for how in [Crash::Backend, Crash::Server, Crash::ServerThenRestart] {
        // An id is reused only if none of its WAL was written out, which is likely but not sure.
        for round in 0.. {
            assert!(round < 20, "no id was ever reused");
            let mut fixture = Fixture::at(&cluster.url()).await;
            let (ticket, _) = fixture.ticket::<Sqlx>(Witness::Xid, Fault::Strand).await;
            crash(&cluster, &mut fixture, how).await;
            for _ in 0..10 {
                fixture.sql("INSERT INTO payment VALUES (0)").await;
            }
            let xid = ticket.to_string().split('.').nth(5).unwrap().to_owned();
            let bare = format!("SELECT (pg_xact_status('{xid}') = 'committed')::int::bigint");

            let (reused, outcome) =
                (fixture.number(&bare).await == 1, resolve(&fixture, &ticket).await);

            assert_eq!(fixture.number("SELECT sum(n)::bigint FROM payment").await, 0);
            assert_eq!(outcome, if reused { Outcome::Unknown } else { Outcome::NotCommitted });
            if reused {
                break;
            }
        }
    }
}

#[tokio::test]
async fn after_a_crash_the_ledger_answers_and_xid_vouches_for_no_commit() {
    let cluster = Cluster::start().await.unwrap();
    let mut fixture = Fixture::at(&cluster.url()).await;
    let mut tickets = Vec::new();
    for (witness, fault, outcome) in [
        (Witness::Ledger, Fault::CutAfter, Outcome::Committed),
        (Witness::Xid, Fault::CutAfter, Outcome::Unknown),
        (Witness::Ledger, Fault::Strand, Outcome::NotCommitted),
        (Witness::Xid, Fault::Strand, Outcome::NotCommitted),
    ] {
        tickets.push((fixture.ticket::<Sqlx>(witness, fault).await.0, outcome));
    }

    crash(&cluster, &mut fixture, Crash::Server).await;

    // The last first, while its id is still in the future.
    for (ticket, outcome) in tickets.iter().rev() {
        assert_eq!(resolve(&fixture, ticket).await, *outcome, "{ticket}");
    }
    assert_eq!(fixture.payments().await, 2);

    let db = fixture.db_with::<Sqlx>(Witness::Ledger, fast()).await;
    let silence = fixture.relay.inject(Point::Commit, Fault::SilenceAfter);
    let (ran, ()) = tokio::join!(transact(db.with(), PAY), async {
        silence.wait().await;
        cluster.crash().await.unwrap();
        silence.release().await;
        cluster.restart().await.unwrap();
    });
    ran.is(End::Ok, 1);
    fixture.direct = fixture.connect().await;
    assert_eq!(fixture.payments().await, 3);

    let elsewhere = Fixture::new().await;
    for (ticket, _) in &tickets {
        assert_eq!(resolve(&elsewhere, ticket).await, Outcome::Unknown, "{ticket}");
    }
}

#[tokio::test]
async fn an_id_that_was_reused_on_a_promoted_standby_is_not_taken_for_a_commit() {
    let primary = Cluster::builder().setting("autovacuum", "off").start().await.unwrap();
    let fixture = Fixture::at(&primary.url()).await;
    let db = fixture.db_with::<Sqlx>(Witness::Xid, hasty()).await;
    let standby = primary.standby(Replication::Asynchronous).await.unwrap();
    standby.stop().await.unwrap();
    let (ticket, _) = fixture.ticket_from(&db, Fault::CutAfter).await;
    primary.crash().await.unwrap();
    standby.restart().await.unwrap();
    standby.promote().await.unwrap();
    let survivor = Fixture::at(&standby.url()).await;
    for _ in 0..10 {
        survivor.sql(PAY).await;
    }

    let lost =
        survivor.number(&format!("SELECT count(*) FROM {}.payment", fixture.schema)).await == 0;
    assert_eq!((lost, resolve(&survivor, &ticket).await), (true, Outcome::Unknown));
}
