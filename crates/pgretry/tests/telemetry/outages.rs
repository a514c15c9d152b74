//! What goes wrong quietly is logged, at a bounded rate and without secrets.

use std::time::Instant;

use diesel::ConnectionError;
use diesel_async::AsyncPgConnection;
use diesel_async::pooled_connection::{AsyncDieselConnectionManager, ManagerConfig, deadpool};
use pgretry::blocking::{Bridge, Manager};
use pgretry::{Builder, Db, Driver, Witness};
use pgretry_lab::{Cluster, connect};
use pgretry_testkit::{Capture, fast};
use r2d2_postgres::PostgresConnectionManager;
use tracing::Level;

use crate::fixture::{TelemetryFixture, call, pay, raise};

const AWAY: &str = "a node cannot be reached";
const BACK: &str = "a node can be reached again";
const WEAKER: &str = "a weaker witness is in use";
const HIDDEN: &str = "an error hides a conflict, which is not retried";

fn sqlx_pool(url: &str) -> sqlx::PgPool {
    sqlx::PgPool::connect_lazy(url).unwrap()
}

fn diesel_pool(
    manager: AsyncDieselConnectionManager<AsyncPgConnection>,
) -> deadpool::Pool<AsyncPgConnection> {
    deadpool::Pool::builder(manager).build().unwrap()
}

async fn logs_an_outage<D: Driver>(cluster: &Cluster, builder: Builder<D>, error: &str) {
    let (seen, address) = (Capture::start(), cluster.addr().to_string());
    let db = builder.policy(fast().transient_attempts(3).build().unwrap()).build().unwrap();
    let work = async || db.transaction(async |_| Ok(())).await;
    work().await.unwrap();

    cluster.stop().await.unwrap();
    let started = Instant::now();
    for _ in 0..10 {
        work().await.unwrap_err();
    }
    let (lines, lasted) = (seen.events(AWAY), started.elapsed().as_secs() as usize);
    assert!((1..=1 + lasted / 10).contains(&lines.len()), "{lines:?}");
    assert_eq!((lines[0].level, lines[0].get("address")), (Level::WARN, &*address));
    assert!(lines[0].get("error").contains(error), "{lines:?}");
    assert!(seen.events(BACK).is_empty());

    cluster.restart().await.unwrap();
    for _ in 0..3 {
        work().await.unwrap();
    }
    assert_eq!(seen.only_event(BACK).get("address"), address);
    assert!(!seen.everything().contains("hunter2"));
}

#[tokio::test]
async fn each_driver_logs_a_node_that_goes_and_comes_back() {
    let cluster = Cluster::start().await.unwrap();
    let url = format!("postgres://postgres:hunter2@{}/postgres", cluster.addr());
    let refused = "Connection refused";

    logs_an_outage(&cluster, Db::builder(sqlx_pool(&url)), refused).await;
    let sea = sea_orm::DatabaseConnection::from(sqlx_pool(&url));
    logs_an_outage(&cluster, Db::builder(sea), refused).await;
    let manager = deadpool_postgres::Manager::new(url.parse().unwrap(), tokio_postgres::NoTls);
    let pool = deadpool_postgres::Pool::builder(manager).build().unwrap();
    logs_an_outage(&cluster, Db::builder(pool), refused).await;
    let diesel = Db::builder(diesel_pool(AsyncDieselConnectionManager::new(&url)));
    logs_an_outage(&cluster, diesel.address(cluster.addr().to_string()), "error connecting").await;
}

#[tokio::test]
async fn the_blocking_drivers_log_it_too() {
    fn on_r2d2<M: Manager>(manager: impl Fn() -> M) -> Builder<Bridge<M>> {
        Db::builder(Bridge::new(
            r2d2::Pool::builder().max_size(1).build_unchecked(manager()),
            manager(),
        ))
    }

    let cluster = Cluster::start().await.unwrap();
    let address = cluster.addr().to_string();
    let url = format!("postgres://postgres:hunter2@{address}/postgres");

    let diesel = on_r2d2(|| diesel::r2d2::ConnectionManager::<diesel::PgConnection>::new(&url));
    logs_an_outage(&cluster, diesel.address(&address), "Connection refused").await;
    let postgres =
        on_r2d2(|| PostgresConnectionManager::new(url.parse().unwrap(), postgres::NoTls));
    logs_an_outage(&cluster, postgres.address(&address), "Connection refused").await;
}

#[tokio::test]
async fn a_connection_string_is_logged_neither_as_an_error_nor_as_an_address() {
    let (seen, url) = (Capture::start(), "postgres://app:hunter2@db/shop");
    let mut config = ManagerConfig::default();
    config.custom_setup = Box::new(|url| {
        Box::pin(async move { Err(ConnectionError::BadConnection(format!("no way to {url}"))) })
    });
    let pool = diesel_pool(AsyncDieselConnectionManager::new_with_config(url, config));
    let refusal = Db::builder(pool.clone()).address(url).build().unwrap_err().to_string();
    assert!(refusal.starts_with("address: ") && !refusal.contains("hunter2"));

    let db = Db::builder(pool).policy(fast().build().unwrap()).build().unwrap();
    db.read(async |_| Ok(())).await.unwrap_err();

    assert!(!seen.events(AWAY).is_empty() && !seen.everything().contains("hunter2"));
}

#[tokio::test]
async fn a_refused_login_is_no_outage() {
    let fixture = TelemetryFixture::new().await;
    let stranger = fixture.url.replace("//postgres", "//nobody_at_all");
    pay(call(&fixture.builder_at(&stranger, fast()).build().unwrap())).await.unwrap_err();
    assert!(fixture.seen.events(AWAY).is_empty());
}

#[tokio::test]
async fn a_fall_to_a_weaker_witness_is_warned_about_once_with_its_cause() {
    for (cause, problem) in [
        ("DROP TABLE commit_ledger", "commit_ledger does not exist"),
        ("BEGIN; LOCK commit_ledger", "locked the ledger"),
    ] {
        let fixture = TelemetryFixture::new().await;
        let db = fixture.db(fast()).await;
        pay(call(&db)).await.unwrap();
        assert!(fixture.seen.events(WEAKER).is_empty());
        let other = connect(&fixture.url).await.unwrap();
        other.batch_execute(cause).await.unwrap();

        for _ in 0..3 {
            pay(call(&db)).await.unwrap();
        }

        let line = fixture.seen.only_event(WEAKER);
        assert_eq!([line.get("witness"), line.get("instead_of")], ["xid", "ledger"]);
        assert!(line.level == Level::WARN && line.get("problem").contains(problem), "{line:?}");
        assert_eq!(fixture.payments().await, 4);
    }
}

#[tokio::test]
async fn a_witness_that_flaps_is_warned_about_at_a_bounded_rate() {
    let fixture = TelemetryFixture::new().await;
    let (db, started) = (fixture.db(fast()).await, Instant::now());

    for _ in 0..4 {
        fixture.direct.batch_execute("DROP TABLE commit_ledger").await.unwrap();
        pay(call(&db)).await.unwrap();
        db.install().await.unwrap();
    }

    let falls =
        fixture.seen.events("witness chosen").into_iter().filter(|l| l.get("witness") == "xid");
    assert_eq!(falls.count(), 4);
    assert!(fixture.seen.events(WEAKER).len() as u64 <= 1 + started.elapsed().as_secs() / 10);
}

#[tokio::test]
async fn a_ledger_that_the_role_may_not_use_is_warned_about_but_one_that_is_absent_is_not() {
    let fixture = TelemetryFixture::new().await;
    let role = format!("app_{}", fixture.schema);
    fixture.direct.batch_execute(&format!("CREATE USER {role}")).await.unwrap();
    let url = fixture.url.replace("//postgres", &format!("//{role}"));
    let warnings = async |witness| {
        let db = fixture.builder_at(&url, fast()).witness(witness).build().unwrap();
        db.transaction(async |_| Ok(())).await.unwrap();
        fixture.seen.events(WEAKER).len()
    };
    assert_eq!(warnings(Witness::Auto).await, 0);

    let owner = fixture.db(fast()).await;
    assert_eq!([warnings(Witness::Xid).await, warnings(Witness::Auto).await], [0, 1]);
    assert!(fixture.seen.only_event(WEAKER).get("problem").contains("--grant"));

    let refusal = fixture.builder_at(&url, fast()).build().unwrap().install().await.unwrap_err();
    assert!(refusal.to_string().contains("GRANT USAGE ON SCHEMA"), "{refusal}");
    // The server would cut the second name down to the first.
    let longest = format!("{role:_<63}");
    fixture.direct.batch_execute(&format!("CREATE USER {longest}")).await.unwrap();
    owner.install_for(&[&(longest + "x")]).await.unwrap_err();
    owner.install_for(&[&role]).await.unwrap();
    assert_eq!(warnings(Witness::Auto).await, 1);
}

#[derive(Debug, thiserror::Error)]
enum Opaque {
    #[error("query failed: {0}")]
    Text(String),
}

#[derive(Debug, thiserror::Error)]
#[error("query failed")]
struct Unmarked(sqlx::Error);

#[derive(Debug, thiserror::Error)]
#[error("query failed")]
struct Marked(#[source] sqlx::Error);

async fn fail_as<E>(db: &Db<sqlx::PgPool>, error: [&'static str; 3], wrap: fn(sqlx::Error) -> E)
where
    E: std::error::Error + Send + Sync + 'static,
{
    let db = db.with_error::<E>();
    db.transaction(async |tx| raise(tx, error).await.map_err(wrap)).await.unwrap_err();
}

#[tokio::test]
async fn a_conflict_in_an_error_without_a_source_is_warned_about_without_its_text() {
    let fixture = TelemetryFixture::new().await;
    let db = fixture.db(fast()).await;
    let conflict = ["40001", "could not serialize access to card 4111", ""];
    let as_text = |error: sqlx::Error| Opaque::Text(error.to_string());
    fail_as(&db, conflict, Marked).await;
    fail_as(&db, ["23505", "order 40001 exists", ""], as_text).await;
    let only_far_in = |error: sqlx::Error| Opaque::Text("é".repeat(3000) + &error.to_string());
    fail_as(&db, conflict, only_far_in).await;
    assert!(fixture.seen.events(HIDDEN).is_empty());

    let started = Instant::now();
    for _ in 0..5 {
        fail_as(&db, conflict, as_text).await;
        fail_as(&db, ["40P01", "Verklemmung entdeckt", ""], Unmarked).await;
    }

    let lines = fixture.seen.events(HIDDEN);
    assert!(lines.len() as u64 <= 2 * (1 + started.elapsed().as_secs() / 10), "{lines:?}");
    assert!(lines[0].get("error_type").ends_with("Opaque"));
    assert!(lines[1].get("error_type").ends_with("Unmarked"));
    assert!(!format!("{lines:?}").contains("4111"));
}
