//! Which node to use, and whether to try now.

pub mod activity;
mod admin_conn;
mod changes;
mod lease;
mod look;
mod node_info;
mod outages;
mod own_connections;
mod pgd;
mod room;
mod route;
mod routes;
mod search;
mod settler;
mod single_flight;
mod state;
mod timer;
mod topology;
mod turns;
mod watch;
mod watcher;

pub use admin_conn::AdminConn;
pub use changes::{Changes, Sleeper};
pub use lease::{CLIENT_CHECK, Lease, LeaseState, Stopping};
pub use look::Look;
pub use node_info::NodeInfo;
pub use route::Route;
pub use routes::Certainty;
pub(crate) use routes::Routes;
pub use settler::SettlerOwner;
pub(crate) use settler::{AwaitedFinding, PendingTicket};
pub(crate) use single_flight::SingleFlight;
pub use state::Cluster;
pub use topology::DatabaseView;
pub use turns::Turns;
