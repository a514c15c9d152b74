use pgretry_lab::{PgBouncer, connect};

use crate::support::{Bench, Outcome, code};

#[tokio::test]
async fn it_pools_by_transaction_and_comes_back_after_a_kill() -> Outcome {
    let bench = Bench::new().await?;
    let pooler = PgBouncer::start_with(&bench.relay.url(), &[("default_pool_size", "1")]).await?;
    let (first, second) = (connect(&pooler.url()).await?, connect(&pooler.url()).await?);
    first.batch_execute("INSERT INTO payment VALUES (1)").await?;
    second.batch_execute("BEGIN; INSERT INTO payment VALUES (2)").await?;
    assert_eq!(bench.relay.connections(), 1);

    pooler.kill().await?;
    assert_eq!(code(second.batch_execute("COMMIT").await), "closed");
    assert!(connect(&pooler.url()).await.is_err());
    pooler.restart().await?;
    connect(&pooler.url()).await?.batch_execute("INSERT INTO payment VALUES (3)").await?;
    assert_eq!(bench.rows().await, [1, 3]);
    Ok(())
}
