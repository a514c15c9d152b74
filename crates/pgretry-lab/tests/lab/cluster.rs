use pgretry_lab::{Cluster, Replication, connect, wait_until};

use crate::support::{Outcome, TABLE, code, ids, shared, text};

#[tokio::test]
async fn a_crash_keeps_commits_and_loses_wal_that_was_not_written() -> Outcome {
    let cluster = Cluster::builder().setting("wal_writer_delay", "10s").start().await?;
    cluster.connect().await?.batch_execute(TABLE).await?;
    // The WAL writer may happen to save the lazy commit, but not every time.
    for round in 1..=10 {
        let client = connect(&cluster.url()).await?;
        client.batch_execute(&format!("INSERT INTO payment VALUES ({round})")).await?;
        let lazy = format!("SET synchronous_commit = off; INSERT INTO payment VALUES (-{round})");
        client.batch_execute(&lazy).await?;
        cluster.crash().await?;
        assert!(connect(&cluster.url()).await.is_err());
        cluster.restart().await?;
        let rows = ids(&connect(&cluster.url()).await?).await;
        assert!(rows.contains(&round) && cluster.log().contains("automatic recovery in progress"));
        if !rows.contains(&-round) {
            return Ok(());
        }
    }
    Err("no crash lost anything".into())
}

#[tokio::test]
async fn the_postmaster_survives_a_backends_crash_and_not_a_stop() -> Outcome {
    let cluster = Cluster::start().await?;
    let client = cluster.connect().await?;
    let started = text(&client, "pg_postmaster_start_time()").await?;
    client.batch_execute(TABLE).await?;
    client.batch_execute("BEGIN; INSERT INTO payment VALUES (1)").await?;
    cluster.crash_backend().await?;
    assert_ne!(code(client.batch_execute("COMMIT").await), "ok");
    let client = cluster.connect().await?;
    assert_eq!(text(&client, "pg_postmaster_start_time()").await?, started);
    assert_eq!(ids(&client).await, []);
    assert!(cluster.log().contains("automatic recovery in progress"));

    cluster.stop().await?;
    assert!(cluster.connect().await.is_err());
    cluster.restart().await?;
    assert_ne!(text(&cluster.connect().await?, "pg_postmaster_start_time()").await?, started);
    Ok(())
}

#[tokio::test]
async fn commits_wait_for_a_synchronous_standby_and_survive_its_promotion() -> Outcome {
    let primary = Cluster::start().await?;
    let standby = primary.standby(Replication::Synchronous).await?;
    let (client, watcher) = (primary.connect().await?, primary.connect().await?);
    standby.stop().await?;
    let commit = tokio::spawn(async move {
        client.batch_execute(&format!("{TABLE}; INSERT INTO payment VALUES (1)")).await
    });
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    wait_until("the commit waits", async || text(&watcher, waiting).await.unwrap() == "1").await?;
    standby.restart().await?;
    commit.await??;

    primary.crash().await?;
    standby.promote().await?;
    let client = connect(&standby.url()).await?;
    client.batch_execute("INSERT INTO payment VALUES (2)").await?;
    assert_eq!(ids(&client).await, [1, 2]);
    Ok(())
}

#[tokio::test]
async fn an_asynchronous_standby_can_lose_a_commit() -> Outcome {
    let primary = Cluster::start().await?;
    let client = primary.connect().await?;
    client.batch_execute(TABLE).await?;
    let standby = primary.standby(Replication::Asynchronous).await?;
    let insert = "INSERT INTO payment VALUES (1)";
    assert_eq!(code(standby.connect().await?.batch_execute(insert).await), "25006");
    standby.stop().await?;
    client.batch_execute(insert).await?;
    primary.crash().await?;
    standby.restart().await?;
    standby.promote().await?;
    assert_eq!(ids(&standby.connect().await?).await, []);
    Ok(())
}

#[tokio::test]
async fn a_server_that_cannot_start_says_why() {
    let error = Cluster::builder().setting("no_such_setting", "it's").start().await.unwrap_err();
    assert!(error.to_string().contains(r#"parameter "no_such_setting""#), "{error}");
}

#[tokio::test]
async fn a_database_name_stays_text() -> Outcome {
    let name = "Zoë's \"db\"/?; --";
    let client = connect(&shared().await.create_database(name).await?).await?;
    assert_eq!(text(&client, "current_database()").await?, name);
    Ok(())
}
