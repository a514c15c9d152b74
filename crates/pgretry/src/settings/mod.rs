//! What the application asked for, of a cluster and of one call.

mod choices;
mod isolation;
mod locals;
mod names;
mod spec;

pub use choices::Witness;
pub(crate) use choices::{Choices, check_scope_name};
pub use isolation::Isolation;
pub(crate) use locals::{Locals, Value};
pub(crate) use names::intern;
pub(crate) use spec::{Settings, Spec, Verb};
