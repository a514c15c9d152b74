//! What the application asked for, of a cluster and of one call.

mod cluster;
#[warn(missing_docs, missing_debug_implementations)]
mod isolation;
mod locals;
mod names;
mod reloadable;
mod spec;

pub use cluster::{ClusterConfig, Witness, check_scope_name};
pub use isolation::Isolation;
pub(crate) use locals::{LocalValue, Locals};
pub use names::intern;
pub use reloadable::Reloadable;
pub use spec::{CallSettings, Spec, Verb};
