//! The same messages directly and through the proxy, without faults and with one at each request.

use std::time::Duration;

use fastrand::Rng;
use pgretry_lab::{Fault, Plan, Point};
use pgretry_testkit::Queries;

use crate::client::{Client, encode};
use crate::fixture::{Observations, ProxyFixture};
use crate::pgbench::scaled;

const SCHEMA: &str = "
    CREATE TABLE deferred (id int UNIQUE DEFERRABLE INITIALLY DEFERRED);
    CREATE FUNCTION add(int) RETURNS int LANGUAGE sql AS 'INSERT INTO t VALUES ($1) RETURNING id';
    CREATE FUNCTION say() RETURNS int LANGUAGE plpgsql AS $$ BEGIN RAISE NOTICE 'hi'; RETURN 1; END $$;
    CREATE PROCEDURE twice(n int) LANGUAGE plpgsql AS
        $$ BEGIN INSERT INTO t VALUES (n); COMMIT; INSERT INTO t VALUES (-n); END $$";

const INSERT: &str = "INSERT INTO t VALUES (#)";

/// What drivers send. At `~` the client waits; `@` is an INSERT, and `#` a new id.
const DRIVERS: [(&str, &str); 17] = [
    ("psycopg", "Q BEGIN ~ P @ | B | D | E | S ~ P s: @ | S ~ B s | D | E | S ~ Q COMMIT"),
    (
        "psycopg, rollback",
        "Q BEGIN ~ P s: @ | S ~ B s | E | S | H ~ Q ROLLBACK ~ Q DEALLOCATE ALL ~ Q ~ S",
    ),
    (
        "psycopg, pipeline",
        "P BEGIN | B | D | E | S ~ P @ | B | D | E | H | P COMMIT | B | D | E | S",
    ),
    ("executemany", "P @ | B | E | P @ | B | E | P @ | B | E | S"),
    ("psycopg2", "Q BEGIN ~ Q @; @ ~ Q COMMIT ~ Q @; @ ~ Q DISCARD ALL"),
    ("psycopg2, large object", "Q BEGIN ~ F 745 ~ Q @ ~ Q COMMIT"),
    (
        "asyncpg",
        "P s: @ RETURNING id | D Ss | H | B s | E 1 | S ~ Q BEGIN; ~ Q @ ~ Q COMMIT; \
        ~ Q SELECT pg_advisory_unlock_all(); CLOSE ALL; UNLISTEN *; RESET ALL; ~ Q @",
    ),
    ("node-postgres, pipeline", "Q BEGIN | P @ | B | D | E | S | Q COMMIT"),
    (
        "postgres.js",
        "P c: commit | D Sc | S ~ Q begin  ~ P @ | B | E | S | P @ | B | E | S ~ B c | E | S",
    ),
    (
        "pgjdbc",
        "P SET extra_float_digits = 3 | B | E 1 | S ~ P BEGIN | B | E | P @ | B | D | E 1 | S \
        ~ C old | P c: COMMIT | B c | E 1 | S ~ P | B | D | E 1 | S ~ Q SHOW extra_float_digits",
    ),
    (
        "pgjdbc, autosave",
        "P BEGIN | B | E | Q SAVEPOINT s | P @ | B | D | E 1 | S ~ P COMMIT | B | E 1 | S",
    ),
    ("pgjdbc, one batch", "P begin | B | D | E | P @ | B | D | E | P commit | B | D | E | S"),
    (
        "pgjdbc, fetch size",
        "P BEGIN | B | E | P SELECT generate_series(1, 3) | B >p | E 2 p | S \
        ~ Q @ ~ E 2 p | S ~ Q COMMIT",
    ),
    (
        "lib/pq",
        "Q BEGIN READ WRITE ~ P @ | D S | S ~ B | E | S ~ Q COMMIT ~ P @ | D S | S ~ B | E | S ~ Q ;",
    ),
    ("pgx, copy", "Q COPY t FROM STDIN | d # | d # | c ~ Q COPY t TO STDOUT | f late"),
    ("PDO", "P pdo: @ | S ~ B pdo | D | E | S ~ Q DEALLOCATE pdo ~ P pdo: @ | S ~ B pdo | E | S"),
    ("Django", "Q BEGIN ~ Q SAVEPOINT s ~ Q @ ~ Q SELECT 1/0 ~ Q ROLLBACK TO s ~ Q @ ~ Q COMMIT"),
];

const STATEMENTS: &str = "@,@,@,@ RETURNING id,BEGIN,BEGIN,COMMIT,COMMIT,/* x */ END,ROLLBACK,\
    COMMIT AND CHAIN,BEGIN READ ONLY,SET TRANSACTION READ ONLY,SAVEPOINT s,RELEASE s,ROLLBACK TO s,\
    SELECT 1/0,nonsense,SELECT add(#),SELECT say(),SELECT count(*) FROM t,CALL twice(#),\
    INSERT INTO deferred SELECT 1 UNION ALL SELECT 1,\
    SET application_name = 'n#',SHOW application_name,PREPARE p AS @,EXECUTE p,DEALLOCATE ALL,\
    LOCK t,NOTIFY c,DO $$ BEGIN @; END $$,";

fn generate(random: &mut Rng) -> String {
    let statements: Vec<_> = STATEMENTS.split(',').collect();
    let statement = |random: &mut Rng| *random.choice(&statements).unwrap();
    let request = |random: &mut Rng| {
        let count = random.usize(1..4).min(random.usize(1..4));
        let mut parts: Vec<_> = (0..count).map(|_| statement(random).to_owned()).collect();
        match random.u8(..12) {
            0 => return "Q COPY t FROM STDIN | d # | c".to_owned(),
            1 => {
                return format!(
                    "P COPY t FROM STDIN | B | E | S | d {} | c | S",
                    ["#", "x"][random.usize(..2)]
                );
            }
            2..=6 => return format!("Q {}", parts.join("; ")),
            _ => {}
        }
        for sql in &mut parts {
            let ways = [
                "P % | B | E",
                "P % | B | D | E 1 | H",
                "C s | P s: % | B s | E",
                "B s | E",
                "P % | D S",
            ];
            *sql = ways[random.usize(..5).min(random.usize(..5))].replace('%', sql);
        }
        parts.join(" | ") + " | S"
    };
    (0..random.usize(2..7)).map(|_| request(random)).collect::<Vec<_>>().join(" ~ ")
}

/// Gives each write an id of its own, and ends whatever transaction is left open.
fn numbered(script: &str) -> Vec<String> {
    let script = format!("{} ~ Q COMMIT", script.replace('@', INSERT));
    let mut parts = script.split('#');
    let first = parts.next().unwrap().to_owned();
    let script = parts.zip(1..).fold(first, |text, (part, id)| format!("{text}{id}{part}"));
    script.split(" ~ ").map(str::to_owned).collect()
}

/// The replies to each request, until one has an error of the proxy's own.
async fn converse(mut client: Client, requests: &[String], random: &mut Rng) -> Vec<String> {
    let mut replies = Vec::new();
    for request in requests {
        let bytes = encode(request);
        let (first, second) = bytes.split_at(random.usize(..=bytes.len()));
        client.write(first).await;
        tokio::task::yield_now().await;
        client.write(second).await;
        let ends =
            request.split(" | ").filter(|message| message.starts_with(['Q', 'S', 'F'])).count();
        let mut heard: Vec<String> = Vec::new();
        // The server ignores the first Sync of a COPY that starts.
        let is_copy = request.starts_with("P COPY");
        while heard.len() < ends - usize::from(is_copy && heard.concat().contains("| G |")) {
            heard.push(client.until_ready().await + " |");
        }
        replies.push(heard.join(" "));
        if client.error.contains("pgretry: ") {
            break;
        }
    }
    replies
}

/// The replies and the rows.
async fn run(
    fixture: &ProxyFixture,
    client: Client,
    requests: &[String],
    seed: u64,
) -> (Vec<String>, String) {
    let replies = converse(client, requests, &mut Rng::with_seed(seed)).await;
    let rows = fixture.direct.ids().await;
    fixture.direct.run("DELETE FROM t").await;
    (replies, rows)
}

async fn fixture() -> ProxyFixture {
    let fixture = ProxyFixture::new().await;
    fixture.direct.run(SCHEMA).await;
    fixture
}

#[tokio::test]
async fn generated_messages_get_the_same_replies_and_rows_as_directly() {
    let fixture = fixture().await;
    let version = fixture.direct.major_version().await;
    for seed in 0..scaled(200) {
        let script = match DRIVERS.get(seed as usize) {
            Some((_, script)) => (*script).to_owned(),
            None => generate(&mut Rng::with_seed(seed).fork()),
        };
        let requests = numbered(&script);
        let mut direct = run(&fixture, fixture.direct_client().await, &requests, seed).await;
        let mut proxied = run(&fixture, fixture.client().await, &requests, seed).await;
        // PostgreSQL 13 sends a ParameterStatus at each assignment. Later versions, and the proxy,
        // send only changes, just before ReadyForQuery.
        if version < 14 {
            (direct.0, proxied.0) = (without(&['S'], direct.0), without(&['S'], proxied.0));
        }
        assert_eq!(proxied, direct, "seed {seed}: {requests:#?}");
    }
    assert_eq!(fixture.proxy.stats().shown + fixture.proxy.stats().unknown, 0);
}

/// When the proxy answers a COMMIT itself, its notices are lost, and a ParameterStatus comes late.
fn without_notices(replies: Vec<String>) -> Vec<String> {
    without(&['N', 'S'], replies)
}

fn without(tags: &[char], replies: Vec<String>) -> Vec<String> {
    let rest = |text: String| text.split_inclusive("| ").filter(|r| !r.starts_with(tags)).collect();
    replies.into_iter().map(rest).collect()
}

/// Returns how many faults fired, and how many of them the client saw.
async fn with_a_fault_at_each_request(
    fixture: &ProxyFixture,
    script: &str,
    seed: u64,
) -> (u64, u64) {
    let requests = numbered(script);
    let mut direct = run(fixture, fixture.direct_client().await, &requests, seed).await;
    direct.0 = without_notices(direct.0);
    let (mut fired, mut seen) = (0, 0);
    for skip in 0.. {
        let kinds = [Fault::CutAfter, Fault::CutBefore, Fault::DeliverLate];
        for fault in [kinds[0].clone(), kinds[1 + (skip + seed) as usize % 2].clone()] {
            let client = fixture.client().await;
            let plan =
                Plan::new(Point::Any, fault.clone()).skip(skip).hold(Duration::from_millis(10));
            let injection = fixture.relay.inject_with(plan);
            let replies = converse(client, &requests, &mut Rng::with_seed(seed)).await;
            let replies = without_notices(replies);
            injection.cancel();
            injection.release().await;
            if injection.fired() == 0 {
                fixture.direct.run("DELETE FROM t").await;
                return (fired, seen);
            }
            let rows = fixture.direct.ids().await;
            fixture.direct.run("DELETE FROM t").await;
            fired += 1;
            let story = format!("{fault:?} at {skip}: {requests:#?} gave {replies:#?} and {rows}");
            if replies == direct.0 {
                assert_eq!(rows, direct.1, "{story}");
                continue;
            }
            seen += 1;
            // Up to its error the client has heard what it would have, and the error is true.
            let (last, earlier) = replies.split_last().unwrap();
            assert_eq!(earlier, &direct.0[..earlier.len()], "{story}");
            let mut with_request = requests[..replies.len()].to_vec();
            let after = run(fixture, fixture.direct_client().await, &with_request, seed).await.1;
            with_request.pop();
            let before = run(fixture, fixture.direct_client().await, &with_request, seed).await.1;
            if last.contains("E 08007") {
                let mut unused: Vec<_> = after.split(' ').chain([""]).collect();
                let mut takes =
                    |id| unused.iter().position(|other| *other == id).map(|at| unused.remove(at));
                assert!(rows.split(' ').all(|id| takes(id).is_some()), "{story}");
            } else {
                assert!(last.contains("E 40001") || last.contains("E 08006"), "{story}");
                assert!(rows == before || last.contains("C COMMIT"), "{story}");
            }
        }
    }
    unreachable!()
}

#[tokio::test]
async fn what_drivers_send_survives_a_fault_at_any_request() {
    let (fixture, mut total) = (fixture().await, 0);
    for (driver, script) in DRIVERS {
        let (fired, seen) = with_a_fault_at_each_request(&fixture, script, 0).await;
        assert!(fired > 0 && seen == 0, "{driver} saw {seen} of {fired} faults");
        total += fired;
    }
    println!("{total} faults");
}

#[tokio::test]
async fn with_a_fault_at_any_request_a_client_sees_nothing_or_a_true_error() {
    let (fixture, mut fired, mut seen) = (fixture().await, 0, 0);
    for seed in 1000..1000 + scaled(12) {
        let script = generate(&mut Rng::with_seed(seed).fork());
        let counts = with_a_fault_at_each_request(&fixture, &script, seed).await;
        (fired, seen) = (fired + counts.0, seen + counts.1);
    }
    println!("{seen} of {fired} faults were seen");
    assert!(seen > 0 && seen * 2 < fired);
}
