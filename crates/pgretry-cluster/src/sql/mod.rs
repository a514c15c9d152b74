//! The little that pgretry needs of any connection: send text, read a row, see an error.

mod begin;
mod connection;
mod durability;
mod guard;
mod locals;
mod prelude;
mod search_path;
mod text;

pub use begin::Begin;
pub use connection::{ConnectionSource, DbConnection, Sql, StepFuture, Usage};
pub(crate) use durability::Durability;
pub(crate) use guard::Guard;
pub use guard::{GUARD, TRANSACTION_ENDED};
pub use locals::{add_locals, blame_locals};
pub use prelude::Prelude;
pub use search_path::secured;
pub(crate) use search_path::{CLOCK, EQ, LT, NE, SECURE_PATH};
pub use text::{host_and_port, json, literal};
