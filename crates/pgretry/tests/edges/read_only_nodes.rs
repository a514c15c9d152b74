//! A program that calls `install` as it starts, on a node that takes no writes.

use crate::common::*;
use crate::support::{Pool, Sqlx};

#[tokio::test]
async fn install_does_without_the_upgrade_of_tables_that_exist() {
    let rig = rig().await;
    rig.install().await;
    rig.sql("DROP FUNCTION mark_token").await;
    let url = rig.url.replace("options=", "options=-cdefault_transaction_read_only%3Don%20");
    rig.on(Sqlx::open(&url, 1)).build().unwrap().install().await.unwrap();
}
