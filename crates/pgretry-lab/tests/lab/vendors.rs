//! The stand-ins for YugabyteDB and CockroachDB.

use pgretry_lab::{Cockroach, Fault, Point, Yugabyte, connect};

use crate::support::{Outcome, shared, text};

const XID_CALLS: [&str; 6] = [
    "txid_current()",
    "pg_catalog.txid_current_if_assigned()",
    "txid_status(3)",
    "pg_catalog.pg_current_xact_id()",
    "pg_current_xact_id_if_assigned()",
    "pg_xact_status('3')",
];

#[tokio::test]
async fn yugabyte_names_itself_and_counts_the_xid_calls_that_it_refuses() -> Outcome {
    let yugabyte = Yugabyte::start(shared().await).await?;
    let client = connect(&yugabyte.url()).await?;
    assert!(text(&client, "version()").await?.contains("-YB-"));
    assert!(text(&client, "pg_catalog.version()").await?.contains("-YB-"));
    assert!(!text(&shared().await.connect().await?, "version()").await?.contains("-YB-"));
    assert_eq!(yugabyte.xid_calls()?, 0);
    client.batch_execute("SET default_transaction_read_only = on").await?;
    for call in XID_CALLS {
        let error = text(&client, call).await.unwrap_err();
        assert_eq!(error.as_db_error().unwrap().message(), "Yugabyte does not support xid");
    }
    assert_eq!(yugabyte.xid_calls()?, 6);

    for sent in Yugabyte::errors() {
        yugabyte.relay().inject(Point::Any, Fault::Error(sent.clone()));
        let error = client.batch_execute("SELECT 1").await.unwrap_err();
        let got = error.as_db_error().unwrap();
        assert_eq!((got.code().code(), got.message()), (sent.code(), sent.message()));
    }
    Ok(())
}

#[tokio::test]
async fn cockroach_names_itself_and_knows_no_xid_function() -> Outcome {
    let cockroach = Cockroach::start(shared().await).await?;
    let client = connect(&cockroach.url()).await?;
    assert!(text(&client, "pg_catalog.version()").await?.starts_with("CockroachDB"));
    let error = text(&client, "txid_current()").await.unwrap_err();
    assert_eq!(error.as_db_error().unwrap().message(), "unknown function: txid_current()");
    assert_eq!(cockroach.xid_calls()?, 1);
    Ok(())
}
