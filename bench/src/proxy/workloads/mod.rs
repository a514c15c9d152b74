//! Other work than pgbench's, through the proxy beside a direct connection, each at two sizes.

pub mod bulk;
pub mod fsync;
pub mod logins;
pub mod orms;
mod pair;
