//! Stand-ins for servers that speak PostgreSQL's protocol. Each is a database of its own in a
//! [`Cluster`], behind a relay.

mod cockroach;
mod pgd;
mod without_xids;
mod yugabyte;

use std::sync::atomic::{AtomicU32, Ordering};

pub use cockroach::Cockroach;
pub use pgd::{Pgd, StatusAnswer};
pub use yugabyte::Yugabyte;

use crate::error::{Context, Result};
use crate::{Cluster, connect};

/// Creates a database, runs `sql` in it and gives its name.
async fn install(cluster: &Cluster, kind: &str, sql: &str) -> Result<String> {
    static CREATED: AtomicU32 = AtomicU32::new(0);
    let name = format!("{kind}_standin_{}", CREATED.fetch_add(1, Ordering::Relaxed));
    let client = connect(&cluster.create_database(&name).await?).await?;
    client.batch_execute(sql).await.context(format_args!("cannot set up the {kind} stand-in"))?;
    Ok(name)
}
