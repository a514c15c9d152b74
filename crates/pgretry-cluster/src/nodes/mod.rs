//! Which node to use, and whether to try now.

pub mod activity;
mod admin_conn;
mod lease;
mod node_info;
mod outages;
mod own_connections;
mod pgd;
mod route;
mod routes;
mod settler;
mod single_flight;
mod state;
mod timer;
mod turns;

pub use admin_conn::AdminConn;
pub use lease::{CLIENT_CHECK, Lease, LeaseState, Stopping};
pub use node_info::{NodeInfo, accepts_writes};
pub use route::Route;
pub use routes::Certainty;
pub(crate) use routes::Routes;
pub use settler::SettlerOwner;
pub(crate) use settler::{AwaitedFinding, PendingTicket};
pub(crate) use single_flight::SingleFlight;
pub use state::Cluster;
pub use turns::Turns;
