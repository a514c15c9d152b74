//! The shared fixture, with a record of what pgretry reports.

use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pgretry::{Builder, Error, Event, Options, PolicyBuilder};
use pgretry_lab::{Cluster, Fault, Injection, Plan, Point, ServerError};
use pgretry_testkit::{Capture, Fixture, PAY, fast, shared_cluster};
use sqlx::PgPool;
use sqlx::postgres::PgPoolOptions;

pub(crate) type Db = pgretry::Db<PgPool>;

const SCHEMA: &str = "
    ALTER TABLE payment DROP n, ADD card text UNIQUE;
    CREATE FUNCTION fail(code text, message text, detail text) RETURNS void LANGUAGE plpgsql
    AS 'BEGIN RAISE USING ERRCODE = code, MESSAGE = message, DETAIL = detail; END'";

pub(crate) struct TelemetryFixture {
    pub(crate) seen: Capture,
    base: Fixture,
    heard: Arc<Mutex<Vec<String>>>,
}

impl Deref for TelemetryFixture {
    type Target = Fixture;

    fn deref(&self) -> &Fixture {
        &self.base
    }
}

impl TelemetryFixture {
    pub(crate) async fn new() -> Self {
        Self::on(shared_cluster().await).await
    }

    pub(crate) async fn on(cluster: &Cluster) -> Self {
        let seen = Capture::start();
        let base = Fixture::at(&cluster.url()).await;
        base.sql(SCHEMA).await;
        Self { seen, base, heard: Arc::default() }
    }

    /// A `Db` named `shop` behind the relay, whose callback fills [`heard`](Self::heard).
    pub(crate) fn builder(&self, policy: PolicyBuilder) -> Builder<PgPool> {
        self.builder_at(&self.relay.url(), policy)
    }

    pub(crate) fn builder_at(&self, url: &str, policy: PolicyBuilder) -> Builder<PgPool> {
        let pool = PgPoolOptions::new().test_before_acquire(false).connect_lazy(url).unwrap();
        let heard = self.heard.clone();
        Db::builder(pool)
            .name("shop")
            .schema(&self.schema)
            .policy(policy.build().unwrap())
            .on_event(move |event| heard.lock().unwrap().push(describe(event)))
    }

    /// With the ledger and the key table installed.
    pub(crate) async fn db(&self, policy: PolicyBuilder) -> Db {
        let db = self.builder(policy).build().unwrap();
        db.install().await.unwrap();
        db
    }

    pub(crate) fn heard(&self) -> Vec<String> {
        self.heard.lock().unwrap().clone()
    }

    /// Answers the next payments' INSERT with an error.
    pub(crate) fn refuse_payments(&self, times: u64, code: &str, message: &str) -> Injection {
        let fault = Fault::Error(ServerError::new(code, message));
        self.relay.inject_with(Plan::new(Point::statement(PAY), fault).times(times))
    }
}

fn describe(event: Event<'_>) -> String {
    match event {
        Event::Retry { name, request_id, attempt, rule, sqlstate, .. } => {
            format!("retry {name} {request_id:?} {attempt} {rule} {sqlstate:?}")
        }
        Event::UnknownOutcome { name, request_id, ticket, .. } => {
            format!("unknown {name} {request_id:?} {:?}", ticket.map(ToString::to_string))
        }
        Event::Breaker { state, .. } => format!("breaker {}", state.as_str()),
        Event::Settled { name, request_id, outcome, why_unknown, .. } => {
            format!("settled {name} {request_id:?} {outcome} {why_unknown:?}")
        }
        other => panic!("{other:?}"),
    }
}

/// One attempt a call, and a breaker that the first transient error opens.
pub(crate) fn touchy(open_for: Duration) -> PolicyBuilder {
    fast()
        .transient_attempts(1)
        .breaker_min_attempts(1)
        .breaker_threshold(0.001)
        .breaker_open_for(open_for)
}

/// A call named `pay`, for request `r-1`.
pub(crate) fn call(db: &Db) -> Options<'_, PgPool, sqlx::Error> {
    db.with().name("pay").request_id("r-1")
}

pub(crate) async fn pay(call: Options<'_, PgPool, sqlx::Error>) -> Result<(), Error<sqlx::Error>> {
    call.transaction(async |tx| sqlx::query(PAY).execute(&mut **tx).await.map(drop)).await
}

/// Has the real server raise an error that is made of bind values.
pub(crate) async fn raise(
    conn: &mut sqlx::PgConnection,
    [code, message, detail]: [&str; 3],
) -> sqlx::Result<()> {
    let query = sqlx::query("SELECT fail($1, $2, $3)").bind(code).bind(message).bind(detail);
    query.execute(conn).await.map(drop)
}
