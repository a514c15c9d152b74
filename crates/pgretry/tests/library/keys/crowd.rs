//! Many callers, in processes of their own.

use std::process::Stdio;

use futures_util::future::join_all;
use pgretry::{Db, Isolation};
use pgretry_lab::{Fault, Point};
use pgretry_testkit::{
    Fixture, PAY, Pool, Sqlx, TokioPostgres, installed, patient, pay_once, wait_for_claims,
};
use tokio::process::{Child, Command};

const LEVELS: [Isolation; 3] =
    [Isolation::ReadCommitted, Isolation::RepeatableRead, Isolation::Serializable];

/// Makes a test play a service: the number of callers, the level's index, the schema and the URL.
const SERVICE: &str = "PGRETRY_TEST_SERVICE";

/// Runs the test of this name again, in a process that plays the service.
fn start_service(test: &str, fixture: &Fixture, callers: usize, level: usize) -> Child {
    Command::new(std::env::current_exe().unwrap())
        .args([&format!("keys::crowd::{test}"), "--exact", "--nocapture"])
        .env(SERVICE, format!("{callers} {level} {} {}", fixture.schema, fixture.relay.url()))
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap()
}

/// Each caller pays under one key, and would store a value of its own.
async fn play_service(orders: &str) {
    let [callers, level, schema, url] = orders.splitn(4, ' ').collect::<Vec<_>>()[..] else {
        panic!("{SERVICE} is malformed");
    };
    let (callers, level): (u32, usize) = (callers.parse().unwrap(), level.parse().unwrap());
    let builder = Db::builder(TokioPostgres::open(url, callers)).schema(schema);
    let db = builder.policy(patient().build().unwrap()).build().unwrap();
    let calls = (0..callers).map(async |caller| {
        let value = i64::from(std::process::id()) * 100 + i64::from(caller);
        let sql = format!("SELECT FROM gate FOR SHARE; INSERT INTO payment VALUES ({value})");
        let call = db.with().isolation(LEVELS[level]);
        call.keyed("k", async |tx| TokioPostgres::execute(tx, &sql).await.map(|()| value)).await
    });
    for paid in join_all(calls).await {
        let paid = paid.unwrap();
        println!("\nresult {} {}", paid.value, paid.replayed);
    }
}

async fn results(service: Child) -> Vec<String> {
    let output = service.wait_with_output().await.unwrap();
    assert!(output.status.success());
    let text = String::from_utf8(output.stdout).unwrap();
    text.lines().filter_map(|line| Some(line.strip_prefix("result ")?.to_owned())).collect()
}

/// While the test locks the gate's row, the caller that won the key cannot finish.
async fn rig_with_gate() -> Fixture {
    let fixture = Fixture::new().await;
    fixture.db::<Sqlx>().await;
    fixture.sql("CREATE TABLE gate (n int); INSERT INTO gate VALUES (1)").await;
    fixture
}

#[tokio::test]
async fn callers_in_four_processes_share_one_payment_at_each_isolation_level() {
    const NAME: &str = "callers_in_four_processes_share_one_payment_at_each_isolation_level";
    if let Ok(orders) = std::env::var(SERVICE) {
        return play_service(&orders).await;
    }
    for (level, name) in LEVELS.iter().enumerate() {
        let fixture = rig_with_gate().await;
        fixture.sql("BEGIN; SELECT FROM gate FOR UPDATE").await;
        fixture.relay.record();

        let services = [(); 4].map(|()| start_service(NAME, &fixture, 16, level));
        wait_for_claims(&fixture.relay, 64).await;
        fixture.sql("ROLLBACK").await;
        let mut all = join_all(services.map(results)).await.concat();

        assert_eq!(fixture.payments().await, 1, "{name:?}");
        let value = fixture.number("SELECT n FROM payment").await;
        all.sort();
        let expected = [vec![format!("{value} false")], vec![format!("{value} true"); 63]];
        assert_eq!(all, expected.concat(), "{name:?}");
    }
}

#[tokio::test]
async fn a_process_killed_right_after_commit_gets_its_result_when_it_starts_again() {
    const NAME: &str = "a_process_killed_right_after_commit_gets_its_result_when_it_starts_again";
    if let Ok(orders) = std::env::var(SERVICE) {
        return play_service(&orders).await;
    }
    let fixture = rig_with_gate().await;
    let unheard = fixture.relay.inject(Point::Commit, Fault::SilenceAfter);

    let mut first = start_service(NAME, &fixture, 1, 0);
    let value = i64::from(first.id().unwrap()) * 100;
    unheard.wait().await;
    first.kill().await.unwrap();

    assert_eq!(results(start_service(NAME, &fixture, 1, 0)).await, [format!("{value} true")]);
    assert_eq!(fixture.payments().await, 1);
}

#[tokio::test]
async fn different_keys_add_no_serialization_failures() {
    let fixture = Fixture::new().await;
    let policy = patient().conflict_attempts(1).build().unwrap();
    let db = installed(fixture.builder::<Sqlx>(8).policy(policy)).await;
    // The planner now knows that the table is small, and would scan it for a read.
    pay_once(db.with(), "first").await.unwrap();
    fixture.sql("ANALYZE idempotency_keys").await;
    let together = tokio::sync::Barrier::new(8);

    // In each round all eight transactions overlap, and their keys are neighbours in the index.
    let callers = (0..8).map(async |caller| {
        for round in 0..25 {
            let key = format!("order {round:02}{caller}");
            let paid = db.with().serializable().keyed(&key, async |tx| {
                together.wait().await;
                Sqlx::execute(tx, PAY).await
            });
            paid.await.unwrap();
        }
    });
    join_all(callers).await;

    assert_eq!(fixture.payments().await, 201);
}
