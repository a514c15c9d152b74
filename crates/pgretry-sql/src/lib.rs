//! SQL text: its tokens, its statements, and what can be told from them.
//!
//! This crate is internal to pgretry and has no stable API. Depend on `pgretry` instead.
//!
//! SQL is read as bytes, in time linear and memory constant in its length. The bytes must be in an
//! encoding that a server can have, such as UTF-8, in which a byte below 128 is always ASCII.

mod bytes;
mod calls;
mod classify;
mod control;
mod effects;
mod expressions;
mod insert;
mod lexer;
mod names;
mod nextval;
mod number;
mod partial_commit;
mod quoted;
mod reach;
mod routines;
mod setting;
mod shape;
mod statements;
mod token;

pub use calls::FunctionCall;
pub use classify::{Edit, StatementInfo};
pub use control::Control;
pub use effects::Effects;
pub use expressions::{FIRST_USER_OID, any_expression_matches_sql};
pub use insert::{Insert, MAX_COLUMNS, Supplied};
pub use lexer::{Lexer, Strings};
pub use names::{Mentions, NameHasher, NameId, NameMap, Usage, names_in_sql};
pub use nextval::Nextval;
pub use partial_commit::{changes_schema, commits_inside, commits_inside_on, copies};
pub use reach::{Access, Reach, ReachBuilder};
pub use routines::effects_of_source;
pub use setting::Setting;
pub use shape::shape;
pub use statements::{Statement, Statements, Terminator};
pub use token::{Kind, Token};
