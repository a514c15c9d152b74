//! A statement's own connection to another server fails. That is no outage of ours.

use pgretry::Witness;
use pgretry_lab::Cluster;
use pgretry_testkit::{
    BlockingDiesel, DieselBb8, End, FAIL_FUNCTION, Fixture, PAY, Pool, Sqlx, TokioPostgres, VERBS,
    fast, run, transact,
};

/// Both foreign servers are this one. One lacks the database, and the other ends its session.
fn foreign_table(cluster: &Cluster) -> String {
    let (host, port) = (cluster.addr().ip(), cluster.addr().port());
    format!(
        "CREATE EXTENSION postgres_fdw; CREATE EXTENSION dblink;
         CREATE SERVER gone FOREIGN DATA WRAPPER postgres_fdw
         OPTIONS (host '{host}', port '{port}', dbname 'gone');
         CREATE USER MAPPING FOR CURRENT_USER SERVER gone;
         CREATE FOREIGN TABLE remote (n int) SERVER gone;
         CREATE SERVER here FOREIGN DATA WRAPPER postgres_fdw
         OPTIONS (host '{host}', port '{port}', dbname 'postgres');
         CREATE USER MAPPING FOR CURRENT_USER SERVER here;
         CREATE VIEW public.dies AS SELECT pg_terminate_backend(pg_backend_pid()) AS n FROM pg_sleep(0);
         CREATE FOREIGN TABLE dying (n bool) SERVER here OPTIONS (schema_name 'public', table_name 'dies')"
    )
}

async fn is_returned_at_once<D: Pool>(fixture: &Fixture) {
    let db = fixture.db_with::<D>(Witness::Auto, fast()).await;
    for sql in [
        "TABLE remote",
        "SELECT dblink_exec('gone', 'SELECT')",
        "SELECT fail('08006')",
        "SELECT fail('53300')",
        "TABLE dying",
    ] {
        for verb in VERBS {
            // Diesel hides what would tell an error of class 08 from a gateway's.
            let ran = run(db.with(), verb, sql).await;
            let most = if D::NAME.contains("diesel") && !sql.contains("53300") { 2 } else { 1 };
            assert!(ran.end == End::Own && ran.runs <= most, "{sql}: {ran:?}");
        }
    }
    // So many transient errors would have opened the breaker.
    transact(db.with(), PAY).await.is(End::Ok, 1);
}

#[tokio::test]
async fn a_statements_own_connection_error_is_returned_at_once() {
    let cluster = Cluster::start().await.unwrap();
    let fixture = Fixture::at(&cluster.url()).await;
    fixture.sql(&format!("{}; {FAIL_FUNCTION}", foreign_table(&cluster))).await;

    is_returned_at_once::<Sqlx>(&fixture).await;
    is_returned_at_once::<TokioPostgres>(&fixture).await;
    is_returned_at_once::<DieselBb8>(&fixture).await;
    is_returned_at_once::<BlockingDiesel>(&fixture).await;
    assert_eq!(fixture.payments().await, 4);
}
