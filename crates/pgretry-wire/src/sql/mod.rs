//! SQL text: its tokens, its statements, and what can be told from them.

mod bytes;
pub(crate) mod calls;
pub(crate) mod effects;
pub(crate) mod expressions;
pub(crate) mod insert;
pub(crate) mod intent;
pub(crate) mod lexer;
pub(crate) mod nextval;
mod number;
mod quoted;
pub(crate) mod routines;
pub(crate) mod setting;
pub(crate) mod shape;
pub(crate) mod statements;
pub(crate) mod token;
pub(crate) mod traits;
