//! Short queries on a connection that passes by pgretry. Any error fails the test.

use pgretry_lab::wait_until;
use tokio_postgres::Client;

pub async fn connect_to(url: &str) -> Client {
    pgretry_lab::connect(url).await.unwrap()
}

#[expect(async_fn_in_trait, reason = "there is one implementation, whose futures are Send")]
pub trait Queries {
    async fn run(&self, sql: &str);
    /// The query must give one `bigint`.
    async fn number(&self, sql: &str) -> i64;
    /// The query's one value as text, which is empty for NULL or no row.
    async fn text(&self, query: &str) -> String;
    /// `rows` is what follows FROM.
    async fn count(&self, rows: &str) -> u64;
    async fn major_version(&self) -> i64;
    /// Ends the backends whose `pid` is in `rows`, and waits until they have gone.
    async fn terminate(&self, rows: &str);
}

impl Queries for Client {
    async fn run(&self, sql: &str) {
        self.batch_execute(sql).await.unwrap();
    }

    async fn number(&self, sql: &str) -> i64 {
        self.query_one(sql, &[]).await.unwrap().get(0)
    }

    async fn text(&self, query: &str) -> String {
        let sql = format!("SELECT coalesce(({query})::text, '')");
        self.query_typed_one(&sql, &[]).await.unwrap().get(0)
    }

    async fn count(&self, rows: &str) -> u64 {
        self.text(&format!("SELECT count(*) FROM {rows}")).await.parse().unwrap()
    }

    async fn major_version(&self) -> i64 {
        self.number("SELECT current_setting('server_version_num')::bigint / 10000").await
    }

    async fn terminate(&self, rows: &str) {
        let pids = self.text(&format!("SELECT array_agg(pid) FROM {rows}")).await;
        let backends = format!("pg_stat_activity WHERE pid = ANY ('{pids}')");
        self.run(&format!("SELECT pg_terminate_backend(pid) FROM {backends}")).await;
        wait_until("they have gone", async || self.count(&backends).await == 0).await.unwrap();
    }
}
