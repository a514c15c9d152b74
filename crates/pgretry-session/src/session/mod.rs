//! One client's session, as a state machine: bytes and time go in, bytes and needs come out.
//!
//! The session works through one transaction at a time. It records the client's requests in a
//! `log`, and what it has passed back in an `outbox`. A replay rewinds the log and runs the same
//! code again, while the outbox compares instead of sending.
//!
//! `state` holds the data. `requests` and `commit` forward, `replies` reads the server, `recovery`
//! acts on a failure, `keeping` keeps generated keys in a replay, `verdict` answers in the server's
//! place, and `machine` is the face that a driver sees.

mod by_name;
mod commit;
pub(crate) mod host;
mod keeping;
mod link;
mod log;
mod machine;
mod outbox;
mod parameters;
mod prepared;
pub(crate) mod reason;
mod recovery;
mod replies;
mod requests;
mod restorable;
mod restore;
mod settings;
mod shown;
mod stand;
pub(crate) mod state;
mod text;
mod verdict;
mod work;
