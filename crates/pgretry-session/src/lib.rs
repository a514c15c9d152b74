//! PostgreSQL's protocol without I/O: messages, and the proxy's [`Session`].
//!
//! This crate is internal to pgretry and has no stable API. Depend on `pgretry` instead.

mod generated;
mod protocol;
mod session;

pub use generated::refusal::KeyRefusal;
pub use protocol::frame::{Frame, Framer, Malformed, Piece, Sender};
pub use protocol::reply::{Severity, first_column, own_error, read_error, write_error};
pub use protocol::request::text_request;
pub use protocol::startup::{Opening, Startup};
pub use session::host::{CommitPlan, Event, Host, Keep, Need, Options, Server, Terms};
pub use session::reason::Reason;
pub use session::state::Session;
