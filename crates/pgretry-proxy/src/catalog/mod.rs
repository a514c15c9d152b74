//! What a database's catalog says of its routines, and of what runs them.

mod query;
mod reach;
mod role_switches;
mod routines;
mod scan;

pub use query::CatalogQuery;
pub(crate) use reach::ReachCache;
pub(crate) use role_switches::HiddenRoleSwitches;
pub(crate) use routines::Routines;
pub use scan::{RoutineScan, scan_routines};
