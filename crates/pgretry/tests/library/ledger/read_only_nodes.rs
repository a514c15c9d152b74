//! A program that calls `install` as it starts, on a node that takes no writes.

use pgretry_testkit::{Fixture, Pool, Sqlx};

#[tokio::test]
async fn install_does_without_the_upgrade_of_tables_that_exist() {
    let fixture = Fixture::with_passwords().await;
    fixture.install().await;
    fixture.sql("DROP FUNCTION mark_token").await;
    let url = fixture.url.replace("options=", "options=-cdefault_transaction_read_only%3Don%20");
    fixture.on(Sqlx::open(&url, 1)).build().unwrap().install().await.unwrap();
}
