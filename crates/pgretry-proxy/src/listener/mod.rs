//! Accepting clients, and serving each from its first byte to its last.

mod client;
mod login;
mod monitor;
mod proxy;
mod threads;

pub use monitor::Monitor;
pub use proxy::Proxy;
