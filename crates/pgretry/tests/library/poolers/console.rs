//! Real PgBouncer, while an operator works at its admin console.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use pgretry::{Db, Outcome};
use pgretry_lab::{PgBouncer, connect, wait_until};
use pgretry_testkit::{
    End, PAY, Pool, Queries, mentions, on_each_driver, patient, shared_cluster, transact,
};
use tokio_postgres::Client;

const PAY_PREPARED: &str = "INSERT INTO payment DEFAULT VALUES RETURNING 1::bigint";

// The other drivers need a PgBouncer that keeps prepared statements.
on_each_driver!(
    @one with_sqlx Sqlx
    a_killed_database_is_ridden_out
    a_disabled_database_is_ridden_out
    a_transaction_prepares_a_lost_statement_again
    a_statement_that_is_lost_again_names_the_remedy
);
on_each_driver!(
    @one with_tokio_postgres TokioPostgres
    a_killed_database_is_ridden_out
    a_disabled_database_is_ridden_out
    a_transaction_prepares_a_lost_statement_again
    a_read_prepares_a_lost_statement_again
    a_statement_that_is_lost_again_names_the_remedy
);

/// A database of its own, behind a PgBouncer that keeps no prepared statements.
struct Pooled {
    name: String,
    pooler: PgBouncer,
    console: Client,
    direct: Client,
}

impl Pooled {
    async fn start(settings: &[(&str, &str)]) -> Self {
        let name = format!("console_{:x}", fastrand::u64(..));
        let url = shared_cluster().await.create_database(&name).await.unwrap();
        let direct = connect(&url).await.unwrap();
        direct.run("CREATE TABLE payment (n bigint)").await;
        let settings = [&[("admin_users", "postgres")], settings].concat();
        let pooler = PgBouncer::start_with(&url, &settings).await.unwrap();
        let console = connect(&pooler.url().replace(&name, "pgbouncer")).await.unwrap();
        if pooler.keeps_prepared_statements() {
            console.run("SET max_prepared_statements = 0").await;
        }
        // The console knows a database only once a client has asked for it.
        connect(&pooler.url()).await.unwrap().run("SELECT").await;
        Self { name, pooler, console, direct }
    }

    /// With one connection, so that a call meets what the one before it prepared.
    fn db<D: Pool>(&self) -> Db<D> {
        let builder = Db::builder(D::open(&self.pooler.url(), 1));
        builder.policy(patient().build().unwrap()).build().unwrap()
    }

    async fn command(&self, verb: &str) {
        self.console.run(&format!("{verb} {}", self.name)).await;
    }

    /// Replaces the server's sessions, and so loses what was prepared in them.
    async fn reconnect(&self) {
        self.command("RECONNECT").await;
        self.command("WAIT_CLOSE").await;
    }

    async fn payments(&self) -> u64 {
        self.direct.count("payment").await
    }
}

async fn a_killed_database_is_ridden_out<D: Pool>() {
    let pooled = Pooled::start(&[]).await;
    let db = pooled.db::<D>();
    pooled.direct.run("SELECT pg_advisory_lock(1)").await;
    let blocked = "pg_locks WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid))";
    let sql = format!("{PAY}; SELECT pg_advisory_xact_lock(1)");

    let (ran, ()) = tokio::join!(transact(db.with(), &sql), async {
        let waiting = async || pooled.direct.count(blocked).await > 0;
        wait_until("the work is under way", waiting).await.unwrap();
        pooled.command("KILL").await;
        pooled.direct.run("SELECT pg_advisory_unlock(1)").await;
        pooled.command("RESUME").await;
    });

    ran.is(End::Ok, 2);
    assert_eq!(pooled.payments().await, 1);
}

async fn a_disabled_database_is_ridden_out<D: Pool>() {
    let pooled = Pooled::start(&[]).await;
    pooled.command("DISABLE").await;
    let db = pooled.db::<D>();
    let log = || pooled.pooler.log();
    let refusals =
        || log().lines().filter(|l| l.contains("error") && l.contains("disabled")).count();
    let enable = async {
        wait_until("it has knocked again", async || refusals() >= 3).await.unwrap();
        pooled.command("ENABLE").await;
        std::future::pending().await
    };

    let ran = tokio::select! { ran = transact(db.with(), PAY) => ran, never = enable => never };

    ran.is(End::Ok, 1);
    assert!(refusals() >= 3, "{}", log());
    assert_eq!(pooled.payments().await, 1);
}

async fn a_transaction_prepares_a_lost_statement_again<D: Pool>() {
    let pooled = Pooled::start(&[("default_pool_size", "1")]).await;
    let db = pooled.db::<D>();
    let pay = || db.transaction(async |tx| D::number(tx, PAY_PREPARED).await.map(|_| tx.attempt()));
    assert_eq!(pay().await.unwrap(), 1);

    pooled.reconnect().await;

    assert_eq!((pay().await.unwrap(), pooled.payments().await), (2, 2));
}

/// Not for sqlx, which does so by itself outside a transaction.
async fn a_read_prepares_a_lost_statement_again<D: Pool>() {
    let pooled = Pooled::start(&[("default_pool_size", "1")]).await;
    let (db, runs) = (pooled.db::<D>(), AtomicU32::new(0));
    let read = || {
        db.read(async |conn| {
            runs.fetch_add(1, SeqCst);
            D::number_on(conn, "SELECT 7::bigint").await
        })
    };
    assert_eq!((read().await.unwrap(), runs.swap(0, SeqCst)), (7, 1));

    pooled.reconnect().await;

    assert_eq!((read().await.unwrap(), runs.load(SeqCst)), (7, 2));
}

async fn a_statement_that_is_lost_again_names_the_remedy<D: Pool>() {
    // PgBouncer then drops a statement as soon as it is prepared outside a transaction.
    let pooled = Pooled::start(&[("server_reset_query_always", "1")]).await;
    let (db, runs) = (pooled.db::<D>(), AtomicU32::new(0));

    let read = db.read(async |conn| {
        runs.fetch_add(1, SeqCst);
        D::number_on(conn, "SELECT 7::bigint").await
    });
    let read = read.await.unwrap_err();
    let paid = transact(db.with(), &format!("{PAY}; EXECUTE never_prepared")).await;

    assert_eq!((runs.load(SeqCst), paid.runs, pooled.payments().await), (2, 2, 0), "{read:?}");
    for failure in [read.failure().unwrap(), paid.failure()] {
        assert_eq!((failure.sqlstate(), failure.outcome()), (Some("26000"), Outcome::NotCommitted));
        mentions(failure, "max_prepared_statements");
    }
}
