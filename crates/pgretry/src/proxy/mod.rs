//! The proxy's I/O. It serves `pgretry proxy`, and has no stable API.
//!
//! `pgretry_session::Session` makes every decision. This module moves its bytes, and meets its needs
//! with the library's own nodes, tables and witnesses.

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
