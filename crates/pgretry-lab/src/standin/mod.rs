//! Stand-ins for servers that speak PostgreSQL's protocol. Each is a database of its own in a
//! [`Cluster`](crate::Cluster), most of them behind a relay.

mod citus;
mod cockroach;
mod install;
mod pgd;
mod without_xids;
mod yugabyte;

pub use citus::Citus;
pub use cockroach::Cockroach;
pub use pgd::{Pgd, StatusAnswer};
pub use yugabyte::Yugabyte;
