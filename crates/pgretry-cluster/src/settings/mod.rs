//! What the application asked for, of a cluster and of one call.

mod choices;
mod isolation;
mod locals;
mod names;
mod spec;

pub use choices::{Choices, Witness, check_scope_name};
pub use isolation::Isolation;
pub(crate) use locals::{Locals, Value};
pub use names::intern;
pub use spec::{Settings, Spec, Verb};
