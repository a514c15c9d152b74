//! What a database's catalog says of its routines, and of what runs them.

mod query;
mod reach;
mod routines;
mod scan;

pub use query::CatalogQuery;
pub(crate) use reach::ReachCache;
pub use scan::{RoutineScan, scan_routines};
