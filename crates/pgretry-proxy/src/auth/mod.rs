//! A client's side of the login.

mod access;
mod handshake;
mod scram;
mod users;

pub use access::Access;
pub(crate) use handshake::{ClientHandshake, FinalError, auth_message};
pub use users::Users;
