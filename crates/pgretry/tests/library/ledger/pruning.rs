//! Pruning takes work in proportion to the rows, even while an old snapshot keeps them visible.

use pgretry_lab::wait_until;
use pgretry_testkit::{TokioPostgres, for_each_case};

const ROWS: i64 = 30_000;

#[tokio::test]
async fn each_expired_row_is_read_a_few_times_at_most() {
    let ledger = ("commit_ledger", "EXPIRES, md5(i::text)::uuid, true");
    let keys = ("idempotency_keys", "i, '', NULL, md5(i::text)::uuid, i % 48, EXPIRES, 'null'");
    // Spread over many seconds, and all in one.
    let cases = [ledger, keys].into_iter().flat_map(|table| [(table, "i / 50"), (table, "1")]);
    for_each_case(cases, async |fixture, ((table, row), expires)| {
        fixture.install().await;
        let row = row.replace("EXPIRES", expires);
        fixture.sql(&format!(
            "ALTER TABLE {table} SET (autovacuum_enabled = off);
             INSERT INTO {table} SELECT {row} FROM generate_series(1, {ROWS}) i; ANALYZE {table}"
        ))
        .await;
        let _snapshot =
            fixture.holding("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1").await;

        let db = fixture.cold::<TokioPostgres>(1);
        assert_eq!(db.prune().await.unwrap(), ROWS as u64);
        // A backend reports its counts at the latest when it ends.
        fixture.relay.cut_all();
        let of_table = format!("WHERE relid = '{table}'::regclass");
        let deleted = format!("SELECT n_tup_del FROM pg_stat_user_tables {of_table}");
        wait_until(&deleted, async || fixture.number(&deleted).await == ROWS).await.unwrap();

        // A scan of the table does not count the dead rows that it steps over. Making each index
        // took one scan, of no rows.
        let read = format!(
            "SELECT (seq_scan * {ROWS} + (SELECT sum(idx_tup_read - {ROWS}) FROM pg_stat_user_indexes \
             {of_table}))::bigint FROM pg_stat_user_tables {of_table}"
        );
        let read = fixture.number(&read).await;
        assert!((ROWS..=5 * ROWS).contains(&read), "{table}, at {expires}: {read} rows read");
    })
    .await;
}
