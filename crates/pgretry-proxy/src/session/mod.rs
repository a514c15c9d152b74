//! What one session needs of the process: connections, witnesses, turns and time.

mod connector;
mod context;
pub(crate) mod evidence;
mod replay_turn;
mod timer;

pub(crate) use connector::{Connected, Connector};
pub(crate) use context::SessionContext;
pub(crate) use evidence::Evidence;
pub(crate) use timer::Timer;
