//! The proxy's I/O, behind `pgretry proxy`. Internal to pgretry, with no stable API.
//!
//! `pgretry-session` follows the protocol and decides what to replay. This crate moves its bytes,
//! and carries out its requests with the nodes, tables and witnesses of `pgretry-cluster`.

mod admission;
mod alarm;
mod answers;
mod client;
mod config;
mod connector;
mod credential;
mod dial;
mod door;
mod evidence;
mod key_report;
mod listener;
mod observer;
mod peer;
mod pump;
mod replay_turn;
mod role_switches;
mod routines;
mod scram;
mod shared;
mod sockets;
mod stream;
mod survey;
mod tally;
mod tenant;
mod threads;
mod tickets;
mod upstream;
mod users;

pub use config::{Access, Config, Node};
pub use listener::{Monitor, Proxy};
pub use pgretry_session::Keep;
pub use survey::{Survey, survey};
pub use tally::Tally;
pub use tickets::{Settled, Standing};
pub use users::Users;
