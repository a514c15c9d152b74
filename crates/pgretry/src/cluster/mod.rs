//! Which node to use, and whether to try now.

pub(crate) mod activity;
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

pub(crate) use admin_conn::AdminConn;
pub(crate) use lease::{CLIENT_CHECK, Lease, State, Stopping};
pub(crate) use node_info::{NodeInfo, accepts_writes};
pub(crate) use route::Route;
pub(crate) use routes::{Certainty, Routes};
pub(crate) use settler::{Awaited, Case, SettlerOwner};
pub(crate) use single_flight::SingleFlight;
pub(crate) use state::Cluster;
#[cfg(feature = "proxy")]
pub(crate) use turns::Turns;
