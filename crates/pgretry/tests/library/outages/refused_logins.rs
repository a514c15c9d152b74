//! No new login succeeds, but the pool's open connections still work.

use std::time::Duration;

use pgretry::{Db, FailureKind};
use pgretry_lab::{Fault, Point, wait_until};
use pgretry_testkit::{
    BLOCKED, COUNT, End, Fixture, PAY, Pool, STUCK, VERBS, Verb, abandon, for_each_case,
    on_each_driver, run, transact, work,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

const REFUSALS: [&str; 3] = ["PASSWORD 'second'", "NOLOGIN", "CONNECTION LIMIT 1"];

/// With a pool of one that has connected, and a role that can log in no more.
async fn locked_out<D: Pool>(fixture: &Fixture, refusal: &str) -> Db<D> {
    fixture.create_counter().await;
    fixture.install().await;
    let db = fixture.on(D::open(&fixture.login().await, 1)).build().unwrap();
    transact(db.with(), "SELECT 1").await.is(End::Ok, 1);
    fixture.sql(&format!("ALTER ROLE {}_app {refusal}", fixture.schema)).await;
    db
}

/// Waits until pgretry has tried a login of its own, and has been turned away.
async fn wait_for_a_refusal(fixture: &Fixture) {
    let before = fixture.relay.connections();
    let refused =
        async || fixture.relay.connections() > before && fixture.relay.open_connections() <= 1;
    wait_until("a login is refused", refused).await.unwrap();
}

async fn calls_that_wait_for_a_busy_pool_commit_on_its_connection<D: Pool>() {
    for_each_case(REFUSALS, async |fixture, refusal| {
        let db = locked_out::<D>(&fixture, refusal).await;
        let lock = fixture.holding(COUNT).await;
        let all_verbs = async || {
            let calls = VERBS.map(|verb| run(db.with(), verb, work(verb).0));
            for ran in futures_util::future::join_all(calls).await {
                ran.is(End::Ok, 1);
            }
        };
        let (first, ()) = tokio::join!(transact(db.with(), COUNT), async {
            fixture.wait_for_sessions(1, BLOCKED).await;
            tokio::join!(all_verbs(), async {
                wait_for_a_refusal(&fixture).await;
                lock.batch_execute("ROLLBACK").await.unwrap();
            });
        });
        first.is(End::Ok, 1);
        all_verbs().await;
        assert_eq!(fixture.payments().await, 6);
    })
    .await;
}

async fn a_dropped_call_does_not_cost_the_pool_its_last_connection<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    let db = locked_out::<D>(&fixture, REFUSALS[0]).await;
    let lock = fixture.holding(COUNT).await;
    abandon(transact(db.with(), COUNT), fixture.wait_for_sessions(1, BLOCKED)).await;
    // Long enough for pgretry to wonder about the statement, where it can.
    let _ = tokio::time::timeout(Duration::from_secs(1), wait_for_a_refusal(&fixture)).await;
    lock.batch_execute("ROLLBACK").await.unwrap();

    transact(db.with().deadline(STUCK), PAY).await.is(End::Ok, 1);
    assert_eq!((fixture.payments().await, fixture.counter().await), (1, 0));
}

async fn a_failed_statement_whose_text_is_given_is_still_the_closures_own_error<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    let db = locked_out::<D>(&fixture, REFUSALS[0]).await;
    let sql = "INSERT INTO payment VALUES (NULL)";
    run(db.with().sql(sql), Verb::Statement, sql).await.is(End::Own, 1);
    // Without the text, only a second connection could tell what the first has sent.
    let ran = run(db.with().deadline(STUCK), Verb::Statement, sql).await;
    assert!(ran.end == End::Own || ran.error.contains("the option `sql`"), "{}", ran.error);
    run(db.with(), Verb::Statement, PAY).await.is(End::Ok, 1);
}

async fn a_commit_in_doubt_is_settled_on_a_pooled_connection<D: Pool>() {
    let fixture = Fixture::with_passwords().await;
    fixture.create_counter().await;
    fixture.install().await;
    let db = fixture.on(D::open(&fixture.login().await, 2)).build().unwrap();
    let lock = fixture.holding("LOCK counter").await;
    let read = || transact(db.with(), "TABLE counter");
    tokio::join!(read(), read(), async {
        fixture.wait_for_sessions(2, BLOCKED).await;
        lock.batch_execute("ROLLBACK").await.unwrap();
    });
    fixture.sql(&format!("ALTER ROLE {}_app NOLOGIN", fixture.schema)).await;

    let lost = fixture.relay.inject(Point::Commit, Fault::CutAfter);
    transact(db.with().deadline(STUCK), PAY).await.is(End::Ok, 1);
    assert_eq!((lost.fired(), fixture.payments().await), (1, 1));
}

/// Answers as a server does whose `lc_messages` is `fr_FR.ISO-8859-1`.
async fn refuse_in_latin_1(mut client: TcpStream) -> std::io::Result<()> {
    const SSL_REQUEST_LENGTH: u32 = 8;
    const FIELDS: &[u8] = b"SFATAL\0VFATAL\0C28P01\0Mauthentification \xe9chou\xe9e\0\0";
    loop {
        let length = client.read_u32().await?;
        client.read_exact(&mut vec![0; length as usize - 4]).await?;
        if length != SSL_REQUEST_LENGTH {
            let length = (FIELDS.len() as u32 + 4).to_be_bytes();
            return client.write_all(&[b"E", &length[..], FIELDS].concat()).await;
        }
        client.write_all(b"N").await?;
    }
}

async fn a_refusal_that_is_not_utf_8_is_not_taken_for_a_lost_connection<D: Pool>() {
    let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("postgres://app:wrong@{}/shop", server.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((client, _)) = server.accept().await {
            tokio::spawn(refuse_in_latin_1(client));
        }
    });
    for verb in VERBS {
        let db = Db::new(D::open(&url, 1));
        let ran = run(db.with().deadline(STUCK), verb, work(verb).0).await;
        // SeaORM's `read` logs in inside the closure.
        if (D::NAME, verb) == ("sea-orm", Verb::Read) {
            assert!(ran.is(End::Own, 1).error.contains("non-UTF-8"), "{}", ran.error);
            continue;
        }
        let failure = ran.failure();
        assert_eq!((failure.kind(), failure.attempts()), (FailureKind::Rejected, 1), "{failure}");
        let explained = failure.to_string().contains("could not decode");
        assert!(explained || failure.sqlstate() == Some("28P01"), "{failure}");
    }
}

on_each_driver!(
    calls_that_wait_for_a_busy_pool_commit_on_its_connection,
    a_dropped_call_does_not_cost_the_pool_its_last_connection,
    a_failed_statement_whose_text_is_given_is_still_the_closures_own_error,
    a_commit_in_doubt_is_settled_on_a_pooled_connection,
    a_refusal_that_is_not_utf_8_is_not_taken_for_a_lost_connection,
);
