//! One call, from its first attempt to its outcome.

mod crashes;
mod machine;
mod messages;

pub use crashes::Crashes;
pub use machine::Call;
pub use messages::{Attempt, AttemptFailure, Effect, Ending, Phase, Plan, Step, Stop};
