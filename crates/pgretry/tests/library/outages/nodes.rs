//! Finding the node that accepts writes, and leaving one that no longer does.

use ::sqlx::postgres::PgPoolOptions;
use pgretry::{Db, FailureKind, Outcome};
use pgretry_lab::{
    Cluster, Fault, Plan, Point, Relay, Replication, connect, wait_until, with_addr,
};
use pgretry_testkit::{
    Fixture, LONG_TIMEOUT, PAY, Pool, Queries, Sqlx, failed, mentions, on_each_driver, on_nodes,
    patient, shared_cluster,
};
use tokio::sync::OnceCell;

on_each_driver!(@and_blocking
    the_write_passes_a_silent_node_and_a_standby,
    a_node_that_turns_read_only_is_evicted_and_the_write_moves_on,
);

/// A fixture on a primary, and the same URL on its standby.
async fn primary_and_standby() -> (Fixture, String) {
    static PAIR: OnceCell<[Cluster; 2]> = OnceCell::const_new();
    let start = async || {
        let primary = Cluster::start().await.unwrap();
        let standby = primary.standby(Replication::Asynchronous).await.unwrap();
        [primary, standby]
    };
    let [primary, standby] = PAIR.get_or_init(start).await;
    let fixture = Fixture::at(&primary.url()).await;
    let standby = with_addr(&fixture.relay.url(), standby.addr());
    (fixture, standby)
}

async fn the_write_passes_a_silent_node_and_a_standby<D: Pool>() {
    let (fixture, standby) = primary_and_standby().await;
    let silent = Relay::start(&fixture.relay.url()).await.unwrap();
    let silence = silent.inject_with(Plan::new(Point::Connect, Fault::Silence).always());
    // The call does not wait for the silent node's time limit.
    let policy = patient().step_timeout(10 * LONG_TIMEOUT).deadline(LONG_TIMEOUT).build().unwrap();
    let nodes = [silent.url(), standby, fixture.relay.url()];
    let db = on_nodes::<D>(&fixture, &nodes).policy(policy).build().unwrap();

    assert_eq!((Fixture::pay(&db).await.unwrap(), fixture.payments().await), (1, 1));

    // It stays there, and looks at the others again only while a call is slow.
    let pays_without_looking = async || {
        let knocks = silence.fired();
        Fixture::pay(&db).await.unwrap();
        knocks > 0 && silence.fired() == knocks
    };
    wait_until("a call leaves the silent node alone", pays_without_looking).await.unwrap();
}

async fn a_node_that_turns_read_only_is_evicted_and_the_write_moves_on<D: Pool>() {
    // Two unrelated servers, so that the rows show where each write went.
    let cluster = Cluster::start().await.unwrap();
    let (old, new) =
        (Fixture::at(&cluster.url()).await, Fixture::at(&shared_cluster().await.url()).await);
    let nodes = [old.relay.url(), new.relay.url()];
    let [db, autocommit] = [(); 2].map(|()| on_nodes::<D>(&old, &nodes).build().unwrap());
    Fixture::pay(&db).await.unwrap();
    Fixture::pay(&autocommit).await.unwrap();
    let others = "FROM pg_stat_activity WHERE client_port > 0 AND pid <> pg_backend_pid()";
    old.sql(&format!("CREATE TABLE earlier AS SELECT pid {others}")).await;

    old.sql("ALTER SYSTEM SET default_transaction_read_only = on").await;
    old.sql("SELECT pg_reload_conf()").await;
    // The postmaster has signalled every session by the time that a new one has the setting.
    wait_until("the node is read-only", async || {
        let read_only = "SELECT current_setting('transaction_read_only')::bool::int::bigint";
        connect(&cluster.url()).await.unwrap().number(read_only).await == 1
    })
    .await
    .unwrap();
    assert!(old.relay.open_connections() >= 2);

    assert_eq!(Fixture::pay(&db).await.unwrap(), 2);
    autocommit.statement(async |conn| D::execute_on(conn, PAY).await).await.unwrap();

    assert_eq!((old.payments().await, new.payments().await), (2, 2));
    let earlier = "SELECT count(*) FROM pg_stat_activity JOIN earlier USING (pid)";
    let is_evicted = async || match D::NAME {
        // r2d2 opens new connections in their place.
        "diesel-r2d2" | "postgres" => old.number(earlier).await == 0,
        _ => old.relay.open_connections() == 0,
    };
    wait_until("it is evicted", is_evicted).await.unwrap();

    // A transaction that made itself read-only is the caller's mistake.
    new.relay.record();
    let sql = format!("SET TRANSACTION READ ONLY; {PAY}");
    let error = db.transaction(async |tx| D::execute(tx, &sql).await).await.unwrap_err();
    assert!(error.failure().is_none(), "{error:?}");
    assert_eq!(new.relay.statements().iter().filter(|sent| **sent == sql).count(), 1);
}

#[tokio::test]
async fn behind_one_address_the_connections_to_a_demoted_node_are_all_replaced() {
    let fixture = Fixture::at(&shared_cluster().await.url()).await;
    let pool = Sqlx::open(&fixture.relay.url(), 4);
    let db = Db::builder(pool.clone()).policy(patient().build().unwrap()).build().unwrap();
    Fixture::pay(&db).await.unwrap();
    // As after an Aurora failover: the open connections cannot write, and new ones can.
    let mut stale = futures_util::future::join_all([(); 4].map(|()| pool.acquire())).await;
    for conn in stale.iter_mut().map(|conn| conn.as_mut().unwrap()) {
        Sqlx::execute_on(conn, "SET default_transaction_read_only = on").await.unwrap();
    }
    drop(stale);
    wait_until("they are back in the pool", async || pool.num_idle() == 4).await.unwrap();

    // The connection that met the error may be on its way back while the others are evicted.
    assert!((2..=3).contains(&Fixture::pay(&db).await.unwrap()));
    assert_eq!(fixture.payments().await, 2);
}

#[tokio::test]
async fn without_a_writable_node_the_work_never_runs_and_a_wrong_login_does_not_hide_that() {
    let (fixture, standby) = primary_and_standby().await;
    let stranger = fixture.relay.url().replacen("postgres@", "stranger@", 1);
    for nodes in [[standby.clone(), stranger.clone()], [stranger, standby]] {
        let policy = patient().transient_attempts(2).build().unwrap();
        let db = on_nodes::<Sqlx>(&fixture, &nodes).policy(policy).build().unwrap();

        let failure =
            failed(Fixture::pay(&db).await, FailureKind::Exhausted, Outcome::NotCommitted);

        assert_eq!((failure.attempts(), fixture.payments().await), (2, 0));
        let mut writable: Vec<_> =
            db.inspect().await.into_iter().map(|node| Some(node.ok()?.writable)).collect();
        writable.sort();
        assert_eq!(writable, [None, Some(false)]);
    }
}

#[tokio::test]
async fn a_multi_host_url_gives_sqlx_a_node_for_each_host() {
    let (fixture, standby) = primary_and_standby().await;
    let dead = Relay::start(&standby).await.unwrap();
    dead.set_down(true);
    let hosts = format!("@{},{},", dead.addr(), standby.split(['@', '/']).nth(3).unwrap());
    let url = fixture.relay.url().replacen('@', &hosts, 1) + "&target_session_attrs=read-write\r\n";

    let builder = Db::builder_from_url(&url, PgPoolOptions::new()).unwrap();
    let db = builder.policy(patient().build().unwrap()).build().unwrap();

    assert_eq!((Fixture::pay(&db).await.unwrap(), fixture.payments().await), (1, 1));
    let writable = db.inspect().await.into_iter().map(|node| Some(node.ok()?.writable));
    assert_eq!(writable.collect::<Vec<_>>(), [None, Some(false), Some(true)]);

    let bad = Db::builder_from_url("postgres://u:secret@a:1,b:port/d", PgPoolOptions::new());
    assert_eq!(bad.unwrap_err().to_string(), "url: host 2 or the parameters are not valid");
    let reader = Db::builder_from_url(&url.replace("read-write", "standby"), PgPoolOptions::new());
    mentions(reader.unwrap_err(), "target_session_attrs");
}
