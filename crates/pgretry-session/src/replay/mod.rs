//! What makes a replay possible: the transaction's requests, and a digest of its replies.
//!
//! A replay rewinds both and runs the usual forwarding code again, while the [`ReplyBuffer`] compares
//! instead of sending.

mod reply_buffer;
mod request_log;

pub(crate) use reply_buffer::{Differs, ReplyBuffer};
pub(crate) use request_log::RequestLog;
