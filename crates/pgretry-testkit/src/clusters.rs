//! The servers that the tests of one binary share. No test may crash or configure them.

use pgretry_lab::Cluster;
use tokio::sync::OnceCell;

/// A throwaway server that trusts every login, whatever `PGRETRY_TEST_URL` says.
pub async fn shared_cluster() -> &'static Cluster {
    static CLUSTER: OnceCell<Cluster> = OnceCell::const_new();
    CLUSTER.get_or_init(async || Cluster::start().await.unwrap()).await
}

/// One that asks every role but `postgres` for its password.
pub(super) async fn cluster_with_passwords() -> &'static Cluster {
    static CLUSTER: OnceCell<Cluster> = OnceCell::const_new();
    let start = async || {
        let builder = Cluster::builder()
            .hba("host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 md5")
            .setting("password_encryption", "md5")
            .setting("deadlock_timeout", "50ms")
            .setting("max_connections", "900");
        builder.start().await.unwrap()
    };
    CLUSTER.get_or_init(start).await
}
