//! Generated schemas that bury an effect or some session state, with a fault at each request.

use fastrand::Rng;
use pgretry::{Engine, grant_sql};
use pgretry_lab::{Fault, Plan, Point, ServerError};
use pgretry_testkit::{Queries, shared_cluster};

use crate::client::Client;
use crate::fixture::{Observations, ProxyFixture};
use crate::pgbench::scaled;

/// The client is no superuser, so that policies apply to it.
const SCHEMA: &str = "
    CREATE ROLE {user}_other; CREATE USER {user} IN ROLE {user}_other;
    GRANT ALL ON t TO PUBLIC;
    ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO PUBLIC; ALTER DEFAULT PRIVILEGES GRANT ALL ON SEQUENCES TO PUBLIC;
    CREATE EXTENSION dblink; CREATE EXTENSION postgres_fdw;
    CREATE TABLE log (id int); CREATE TABLE outside (id int); CREATE TABLE told (id serial);
    CREATE SERVER s FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '127.0.0.1', port '{port}', dbname '{database}');
    CREATE USER MAPPING FOR PUBLIC SERVER s OPTIONS (user 'postgres', password_required 'false');
    CREATE FOREIGN TABLE remote (id int) SERVER s OPTIONS (table_name 'outside');
    CREATE FUNCTION send() RETURNS void SECURITY DEFINER LANGUAGE sql AS $$ SELECT dblink_exec(
        'host=127.0.0.1 port={port} user=postgres dbname={database}', 'INSERT INTO outside VALUES (1)') $$";

const BURIED: [&str; 9] = [
    "PERFORM send()",
    "INSERT INTO remote VALUES (1)",
    "IF EXISTS (TABLE log) THEN RAISE 'used'; END IF; INSERT INTO log VALUES (1)",
    "INSERT INTO told DEFAULT VALUES RETURNING id INTO n; RAISE NOTICE 'id %', n",
    "SET ROLE {user}_other",
    "PERFORM set_config('app.tenant', '7', false)",
    "PERFORM pg_advisory_lock_shared(1)",
    "CREATE TEMP TABLE IF NOT EXISTS scratch ()",
    "LISTEN c",
];

const ORDINARY: [&str; 4] = [
    "INSERT INTO log VALUES (1)",
    "EXECUTE format('INSERT INTO %I VALUES (%L)', 'lo' || chr(103), 1)",
    "INSERT INTO log SELECT count(*) FROM t",
    "PERFORM set_config('app.step', '1', true); UPDATE log SET id = 2",
];

/// Each has a schema, and a statement that then runs `f#()`. `#` makes the names its own.
const LAYERS: [(&str, &str); 13] = [
    ("", "SELECT f#()"),
    ("CREATE FUNCTION g#() RETURNS int STABLE LANGUAGE sql AS 'SELECT f#()'", "SELECT g#()"),
    ("CREATE VIEW v# AS SELECT f#()", "SELECT * FROM v#"),
    ("CREATE VIEW w# AS SELECT f#(); CREATE VIEW v# AS TABLE w#", "SELECT * FROM v#"),
    (
        "INSERT INTO x# VALUES (1); ALTER TABLE x# ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON x# USING (f#() = a)",
        "SELECT * FROM x#",
    ),
    ("CREATE TRIGGER t BEFORE INSERT ON x# FOR EACH ROW EXECUTE FUNCTION t#()", "INSERT INTO x# VALUES (1)"),
    (
        "CREATE CONSTRAINT TRIGGER t AFTER INSERT ON x# INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION t#()",
        "INSERT INTO x# VALUES (1)",
    ),
    (
        "CREATE VIEW v# AS SELECT 1; CREATE TRIGGER t INSTEAD OF INSERT ON v# FOR EACH ROW EXECUTE FUNCTION t#()",
        "INSERT INTO v# VALUES (1)",
    ),
    ("ALTER TABLE x# ALTER a SET DEFAULT f#()", "INSERT INTO x# DEFAULT VALUES"),
    ("ALTER TABLE x# ADD CHECK (f#() = a)", "INSERT INTO x# VALUES (1)"),
    ("CREATE DOMAIN d# int CHECK (f#() = VALUE)", "SELECT 1::d#"),
    (
        "CREATE FUNCTION g#(text) RETURNS int LANGUAGE plpgsql
             AS $$ BEGIN EXECUTE format('SELECT * FROM %I', 'v#_' || $1); RETURN 1; END $$;
         CREATE VIEW v#_a AS SELECT f#()",
        "SELECT g#('a')",
    ),
    // It comes last, since an ordinary schema has none.
    (
        "CREATE FUNCTION g#() RETURNS int LANGUAGE plpgsql AS $$ BEGIN EXECUTE (TABLE q#); RETURN 1; END $$;
         CREATE TABLE q# AS SELECT 'SELECT f#()'",
        "SELECT g#()",
    ),
];

const LAYER: &str = "CREATE TABLE x# (a int);
    CREATE FUNCTION f#() RETURNS int LANGUAGE plpgsql AS $$ DECLARE n int; BEGIN {body}; RETURN 1; END $$;
    CREATE FUNCTION t#() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM f#(); RETURN NEW; END $$";

const STATE: &str = "Q SELECT concat(current_user, ' ', current_setting('app.tenant', true), ' ', \
    to_regclass('scratch'), ' ', (SELECT count(*) FROM pg_listening_channels()), ' ', \
    (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()))";

struct World {
    fixture: ProxyFixture,
    user: String,
}

/// What has been committed.
#[derive(Debug)]
struct Rows {
    local: String,
    outside: u64,
}

impl World {
    async fn new() -> Self {
        let fixture = ProxyFixture::new().await;
        let user = format!("{}_user", fixture.database);
        let port = shared_cluster().await.addr().port().to_string();
        let schema = SCHEMA.replace("{user}", &user).replace("{port}", &port);
        fixture.direct.run(&schema.replace("{database}", &fixture.database)).await;
        for role in [user.clone(), format!("{user}_other")] {
            fixture.direct.run(&grant_sql(Engine::Postgres, "pgretry", &role).unwrap()).await;
        }
        Self { fixture, user }
    }

    /// Buries `body` under some of `layers`, and gives requests that run it.
    async fn generate(&self, seed: u64, body: &str, layers: &[(&str, &str)]) -> Vec<String> {
        let mut random = Rng::with_seed(seed).fork();
        let (mut body, mut statement) = (body.replace("{user}", &self.user), String::new());
        for depth in 0..random.usize(1..=4) {
            let (schema, runs) = random.choice(layers).unwrap();
            let name = format!("{seed}_{depth}");
            let sql = format!("{LAYER}; {schema}").replace('#', &name).replace("{body}", &body);
            self.fixture.direct.run(&sql).await;
            statement = runs.replace('#', &name);
            body = statement.replacen("SELECT", "PERFORM", 1);
        }
        let request = [format!("Q {statement}"), format!("P {statement} | B | E | S")];
        let request = random.choice(&request).unwrap();
        let insert = "Q INSERT INTO t VALUES (1)";
        // A lone SELECT that writes is not ordinary: it has no witness.
        let must_begin = layers.len() < LAYERS.len() && statement.starts_with("SELECT");
        let requests: &[&str] = if must_begin || random.bool() {
            &["Q BEGIN", request, insert, "Q COMMIT", STATE]
        } else {
            &[request, insert, STATE]
        };
        requests.iter().map(|request| (*request).to_owned()).collect()
    }

    async fn rows(&self) -> Rows {
        let local = "SELECT (ARRAY(TABLE t), ARRAY(TABLE log), (SELECT count(*) FROM told))";
        let direct = &self.fixture.direct;
        Rows { local: direct.text(local).await, outside: direct.count("outside").await }
    }

    async fn clear(&self) {
        let sql = "DELETE FROM t; DELETE FROM log; DELETE FROM outside; DELETE FROM told";
        self.fixture.direct.run(sql).await;
    }

    /// Returns how many faults fired, and how many of them the client saw.
    async fn with_a_fault_at_each_request(&self, requests: &[String]) -> (u64, u64) {
        let Self { fixture, user } = self;
        self.clear().await;
        let address = shared_cluster().await.addr();
        let mut direct = Client::log_in(address, user, &fixture.database).await;
        // The rows before each request, and after the last.
        let (mut wanted, mut rows_at) = (Vec::new(), vec![self.rows().await]);
        for request in requests {
            wanted.push(without_notices(&direct.ask(request).await, &mut Vec::new()));
            assert!(direct.error.is_empty(), "{request}: {}", direct.error);
            rows_at.push(self.rows().await);
        }
        let conflict = Fault::Error(ServerError::new("40001", "could not serialize access"));
        let (mut fired, mut seen) = (0, 0);
        // BEGIN never conflicts.
        for (point, fault) in [
            (Point::Any, Fault::CutAfter),
            (Point::Any, Fault::CutBefore),
            (Point::statement("INSERT"), conflict.clone()),
            (Point::statement("SELECT"), conflict.clone()),
            (Point::Commit, conflict),
        ] {
            for skip in 0.. {
                self.clear().await;
                let mut client =
                    Client::log_in(fixture.proxy.address(), user, &fixture.database).await;
                let injection =
                    fixture.relay.inject_with(Plan::new(point.clone(), fault.clone()).skip(skip));
                let (mut replies, mut ids) = (Vec::new(), Vec::new());
                for request in requests {
                    if client.error.is_empty() {
                        replies.push(without_notices(&client.ask(request).await, &mut ids));
                    }
                }
                injection.cancel();
                if injection.fired() == 0 {
                    break;
                }
                fired += 1;
                // Work of unknown outcome may still be running.
                fixture
                    .direct
                    .until_sessions(&format!("usename = '{user}' AND state = 'active'"), 0)
                    .await;
                let rows = self.rows().await;
                let story = format!(
                    "{fault:?} at {point:?} {skip}: {requests:#?} gave {replies:#?} and {rows:?}, not {wanted:#?}; {}",
                    client.error
                );
                let at = replies.len() - 1;
                let (before, after) = (&rows_at[at], &rows_at[at + 1]);
                assert_eq!(replies[..at], wanted[..at], "{story}");
                if client.error.is_empty() {
                    assert_eq!(replies[at], wanted[at], "{story}");
                    assert_eq!(
                        (&rows.local, rows.outside),
                        (&after.local, after.outside),
                        "{story}"
                    );
                    for id in ids {
                        assert_eq!(
                            fixture.direct.count(&format!("told WHERE id = {id}")).await,
                            1,
                            "{story}"
                        );
                    }
                    continue;
                }
                seen += 1;
                let has = |code| replies[at].contains(code);
                assert!(has("E 40001") || has("E 08006 FATAL") || has("E 08007"), "{story}");
                assert!(
                    rows.local == before.local || (has("E 08007") && rows.local == after.local),
                    "{story}"
                );
                assert!(rows.outside <= after.outside, "{story}");
            }
        }
        (fired, seen)
    }
}

/// A replay may draw another id, so those in notices are set aside.
fn without_notices(replies: &str, ids: &mut Vec<String>) -> String {
    let (notices, rest): (Vec<_>, Vec<_>) =
        replies.split(" | ").partition(|reply| reply.starts_with("N "));
    ids.extend(notices.iter().filter_map(|notice| notice.strip_prefix("N id ")).map(str::to_owned));
    // A changed parameter may be reported one request late.
    rest.into_iter().filter(|reply| !reply.starts_with("S ")).collect::<Vec<_>>().join(" | ")
}

#[tokio::test]
async fn a_client_sees_a_run_without_faults_or_a_true_error() {
    let (mut fired, mut seen) = (0, 0);
    for round in 0..scaled(1) {
        let world = World::new().await;
        for (seed, body) in (round * 100..).zip(BURIED.iter().chain(&BURIED)) {
            let requests = world.generate(seed, body, &LAYERS).await;
            let counts = world.with_a_fault_at_each_request(&requests).await;
            (fired, seen) = (fired + counts.0, seen + counts.1);
        }
    }
    println!("{seen} of {fired} faults were seen");
    assert!(seen > 0 && seen < fired);
}

#[tokio::test]
async fn where_nothing_is_buried_every_fault_is_hidden() {
    let mut fired = 0;
    for round in 0..scaled(1) {
        let world = World::new().await;
        for (seed, body) in (round * 100 + 50..).zip(ORDINARY.iter().chain(&ORDINARY)) {
            let requests = world.generate(seed, body, &LAYERS[..LAYERS.len() - 1]).await;
            let (faults, seen) = world.with_a_fault_at_each_request(&requests).await;
            assert!(faults > 0 && seen == 0, "seed {seed}: {seen} of {faults} in {requests:#?}");
            fired += faults;
        }
        assert!(world.fixture.direct.count("pgretry.commit_ledger").await > 0);
    }
    println!("{fired} faults were hidden");
}
