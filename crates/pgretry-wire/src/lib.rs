//! PostgreSQL's protocol without I/O: an SQL lexer, messages, and the proxy's [`Session`].
//!
//! This crate is internal to pgretry and has no stable API. Depend on `pgretry` instead.
//!
//! SQL is read as bytes, in time linear and memory constant in its length. The bytes must be in an
//! encoding that a server can have, such as UTF-8, in which a byte below 128 is always ASCII.

mod generated;
mod protocol;
mod session;
mod sql;

pub use generated::refusal::KeyRefusal;
pub use protocol::frame::{Frame, Framer, Malformed, Piece, Sender};
pub use protocol::reply::{Severity, first_column, own_error, read_error, write_error};
pub use protocol::request::text_request;
pub use protocol::startup::{Opening, Startup};
pub use session::host::{CommitPlan, Event, Host, Keep, Need, Options, Server, Terms};
pub use session::reason::Reason;
pub use session::state::Session;
pub use sql::effects::{changes_schema, commits_inside, copies};
pub use sql::expressions::any_expression_matches_sql;
pub use sql::lexer::{Lexer, Strings};
pub use sql::routines::traits_of_source;
pub use sql::shape::shape;
pub use sql::statements::{Ending, Statement, Statements};
pub use sql::token::{Kind, Token};
pub use sql::traits::Traits;
