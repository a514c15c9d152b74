//! The messages of PostgreSQL's protocol, version 3.

pub(crate) mod frame;
pub(crate) mod reply;
pub(crate) mod request;
pub(crate) mod startup;
pub(crate) mod tag;
